package envelope_test

import (
	"bytes"
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
)

// structuredWith returns plain() in structured mode, with pairs of old and new text replaced.
func structuredWith(t *testing.T, oldNew ...string) bus.Message {
	t.Helper()
	message := encode(t, structured, plain())
	for i := 0; i < len(oldNew); i += 2 {
		require.Contains(t, string(message.Body), oldNew[i])
		message.Body = bytes.Replace(message.Body, []byte(oldNew[i]), []byte(oldNew[i+1]), 1)
	}
	return message
}

func binaryWith(t *testing.T, name, value string) bus.Message {
	t.Helper()
	return withHeaders(encode(t, binary, plain()), map[string]string{name: value})
}

func renamed(message bus.Message, rename func(string) string) bus.Message {
	headers := map[string]string{}
	for name, value := range message.Headers {
		headers[rename(name)] = value
	}
	message.Headers = headers
	return message
}

func TestOrdinaryVariationsReadAsCleanInput(t *testing.T) {
	t.Parallel()
	clean := encode(t, binary, plain())
	prefix := func(prefix string) bus.Message { return renamed(clean, strings.NewReplacer("ce_", prefix).Replace) }
	const plainData, tenant = `"data":{"orderId":"ord-701","cents":1250}`, `"tenantid":"tn-a"`
	for name, message := range map[string]bus.Message{
		"upper-case headers":  renamed(clean, strings.ToUpper),
		"HTTP prefix":         prefix("Ce-"),
		"AMQP prefix":         prefix("cloudEvents:"),
		"JMS prefix":          prefix("cloudEvents_"),
		"unknown header":      binaryWith(t, "ce_partitionkey", "\xff"),
		"repeated header":     binaryWith(t, "CE_TENANTID", "tn-a"),
		"offset":              binaryWith(t, "ce_time", "2026-03-04T10:36:07.123456+05:30"),
		"offset with no mark": binaryWith(t, "ce_time", "2026-03-03T21:06:07.123456-0800"),
		"PostgreSQL's time":   binaryWith(t, "ce_time", "2026-03-04 06:06:07.123456+01"),
		"picoseconds":         binaryWith(t, "ce_time", "2026-03-04t05:06:07.123456999999z"),
		"padded number":       binaryWith(t, "ce_aggregatesequence", " 0000007 "),
		"spelled-out default": binaryWith(t, "ce_closesstream", "False"),
		"empty metadata":      binaryWith(t, "ce_metadata", "{ }"),

		"numbers":           structuredWith(t, `"7"`, `7`, `"2"`, `2.0`, `"1.0"`, `1.0`),
		"member case":       structuredWith(t, `"tenantid"`, `"tenantId"`, `"data"`, `"Data"`),
		"escapes":           structuredWith(t, tenant, `"\u0074enantid":"tn\u002da"`),
		"byte-order mark":   structuredWith(t, `{`, bom+`{`),
		"white space":       structuredWith(t, `{`, "\r\n{\r\n\t", `,`, " ,\r\n\t", `"data":`, `"data" : `, `}}`, "}\r\n}\r\n"),
		"unknown members":   structuredWith(t, `{`, `{"x":{"tenantid":"b","y":["}",1]},"":null,`),
		"nulls":             structuredWith(t, `{`, `{"tenantid":null,"metadata":null,"data":null,"data_base64":null,`),
		"repeated member":   structuredWith(t, `{`, `{`+tenant+`,`+plainData+`,`),
		"Base64":            structuredWith(t, plainData, `"data_base64":"eyJvcmRlcklkIjoib3JkLTcwMSIsImNlbnRzIjoxMjUwfQ=="`),
		"unpadded Base64":   structuredWith(t, plainData, `"data_base64":"eyJvcmRlcklkIjoib3JkLTcw\r\nMSIsImNlbnRzIjoxMjUwfQ"`),
		"no content type":   withHeaders(structuredWith(t), map[string]string{"content-type": ""}),
		"JSON content type": withHeaders(structuredWith(t), map[string]string{"content-type": "application/json"}),
		"charset":           withHeaders(structuredWith(t), map[string]string{"content-type": "Application/CloudEvents+JSON; charset=UTF-8"}),
		"tenant in header":  withHeaders(structuredWith(t, tenant+",", ""), map[string]string{"ce_tenantid": "tn-a", "ce_id": plain().EventID}),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			requireSame(t, plain(), decode(t, binary, message))
		})
	}
}

func TestAByteOrderMarkInTheDataChangesNothing(t *testing.T) {
	t.Parallel()
	message := encode(t, binary, plain())
	message.Body = append([]byte(bom), message.Body...)
	event := decode(t, binary, message)
	assert.Equal(t, plain().Digest(), event.Digest())
	handled, err := orderAccepted.Decode(event)
	require.NoError(t, err)
	assert.Equal(t, order{OrderID: "ord-701", Cents: 1250}, handled.Data)
}

func TestALeapSecondIsTheSecondBefore(t *testing.T) {
	t.Parallel()
	event := decode(t, binary, binaryWith(t, "ce_time", "2016-12-31T23:59:60Z"))
	assert.Equal(t, time.Date(2016, 12, 31, 23, 59, 59, 0, time.UTC), event.OccurredAt)
}

func TestWhatIsAmbiguousIsNamedAndTheRestIsRead(t *testing.T) {
	t.Parallel()
	for _, test := range []struct {
		field   string
		message bus.Message
	}{
		{"type", binaryWith(t, "Ce-Type", "Other")},
		{"datacontenttype", binaryWith(t, "Content-Type", "application/cloudevents+json")},
		{"specversion", binaryWith(t, "ce_specversion", "0.3")},
		{"specversion", binaryWith(t, "ce_specversion", "")},
		{"time", binaryWith(t, "ce_time", "2026-03-04T05:06:07")},
		{"time", binaryWith(t, "ce_time", "03/04/2026")},
		{"appendedat", binaryWith(t, "ce_appendedat", "1772600767")},
		{"eventversion", binaryWith(t, "ce_eventversion", "1.5")},
		{"eventversion", binaryWith(t, "ce_eventversion", "1.000")},
		{"eventversion", binaryWith(t, "ce_eventversion", "99999999999999999999")},
		{"closesstream", binaryWith(t, "ce_closesstream", "maybe")},
		{"metadata", binaryWith(t, "ce_metadata", `{"a":"1","a":"2"}`)},
		{"metadata", binaryWith(t, "ce_metadata", `{"a":"\ud800"}`)},
		{"metadata", binaryWith(t, "ce_metadata", `["a"]`)},
		{"type", structuredWith(t, `{`, `{"TYPE":"Other",`)},
		{"data", structuredWith(t, `{`, `{"data":{},`)},
		{"data", structuredWith(t, `{`, `{"data_base64":"e30=",`)},
		{"data", structuredWith(t, `application/json`, `text/plain`, `1250}`, "\"\xff\"}")},
		{"data_base64", structuredWith(t, `"data":`, `"data_base64":"!","x":`)},
		{"data_base64", structuredWith(t, `"data":`, `"data_base64":1234,"x":`)},
		{"body", structuredWith(t, `1250}}`, `12`)},
		{"body", structuredWith(t, `}}`, `}}{}`)},
	} {
		t.Run(test.field, func(t *testing.T) {
			t.Parallel()
			event, err := binary.Decode(test.message)
			requireField(t, err, test.field)
			assert.Equal(t, plain().Stream(), event.Stream())
			assert.Equal(t, plain().EventID, event.EventID)
			assert.Equal(t, plain().AggregateSequence, event.AggregateSequence)
		})
	}
}

func TestATenantInDoubtIsNeverLeftToTheDefault(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		field   string
		message bus.Message
	}{
		"two headers":       {"tenantid", binaryWith(t, "CE_TenantID", "tn-b")},
		"one header twice":  {"tenantid", binaryWith(t, "ce_tenantid", bus.JoinHeader("tn-a", "tn-b"))},
		"two members":       {"tenantid", structuredWith(t, `{`, `{"tenantid":"tn-b",`)},
		"header and member": {"tenantid", withHeaders(structuredWith(t), map[string]string{"ce_tenantid": "tn-b"})},
		"a list":            {"tenantid", structuredWith(t, `"tn-a"`, `["tn-a"]`)},
		"an object":         {"tenantid", structuredWith(t, `"tn-a"`, `{"id":"tn-a"}`)},
		"F17 bad UTF-8":     {"tenantid", structuredWith(t, `tn-a`, "tn-\xe4")},
		"half a pair":       {"tenantid", structuredWith(t, `tn-a`, `\\ufffd\ud83d`)},
		"broken before it":  {"body", structuredWith(t, `"source":`, `"source"`)},
		"another format":    {"specversion", bus.Message{Body: []byte(`{"tenant":"tn-b"}`)}},
		"not JSON":          {"body", bus.Message{Body: []byte("\x00")}},
		"nothing":           {"body", bus.Message{}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			event, err := binary.Decode(test.message)
			requireField(t, err, test.field)
			assert.Equal(t, envelope.UnreadableTenant, event.TenantID)
			requireField(t, envelope.CheckIdentifier("tenantId", event.TenantID), "tenantId")
		})
	}
}

func TestAReplacementCharacterThatWasSentIsKept(t *testing.T) {
	t.Parallel()
	assert.Equal(t, "\uFFFD\uFFFD😀", decode(t, binary, structuredWith(t, `tn-a`, "\uFFFD"+`\uFFFD\ud83d\ude00`)).TenantID)
}

func TestAPlainCloudEventIsAnUnsequencedStreamOfItsOwn(t *testing.T) {
	t.Parallel()
	body := `{"specversion":"1.0","id":"e1","source":"/shop","type":"Ping","datacontenttype":"text/plain","data":"hi\n"}`
	requireSame(t, envelope.Event{
		Data:    []byte("hi\n"),
		EventID: "e1", EventType: "Ping", EventVersion: 1, Source: "/shop", Topic: "pings", AggregateID: "e1", ContentType: "text/plain",
	}, decode(t, binary, bus.Message{Topic: "pings", Body: []byte(body)}))
}

func TestASequenceWithoutASubjectGetsNoStream(t *testing.T) {
	t.Parallel()
	requireField(t, decode(t, binary, binaryWith(t, "ce_subject", "")).Validate(0), "aggregateId")
}

func TestACloudEventAsDataDoesNotReplaceItsCarrier(t *testing.T) {
	t.Parallel()
	carrier := plain()
	carrier.ContentType, carrier.Data = "application/cloudevents+json", structuredWith(t, "tn-a", "tn-b").Body
	requireSame(t, carrier, decode(t, binary, encode(t, binary, carrier)))
	_, err := envelope.Watermill{}.Encode(carrier)
	requireField(t, err, "contentType")
}

func TestDataAtTheNestingLimitSurvivesStructuredMode(t *testing.T) {
	t.Parallel()
	event := plain()
	event.Data = []byte(strings.Repeat("[", 10000) + strings.Repeat("]", 10000))
	require.True(t, json.Valid(event.Data))
	requireSame(t, event, decode(t, structured, encode(t, structured, event)))
}
