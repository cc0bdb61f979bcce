package envelope_test

import (
	"maps"
	"math"
	"testing"
	"time"
	"unicode"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"pgregory.net/rapid"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	traceID     = "0af7651916cd43dd8448eb211c80319c"
	traceParent = "00-" + traceID + "-b7ad6b7169203331-01"
	bom         = "\xef\xbb\xbf"
)

var (
	binary     = envelope.CloudEvents{}
	structured = envelope.CloudEvents{Structured: true}
	codecs     = map[string]envelope.Codec{
		"binary": binary, "structured": structured,
		"watermill": envelope.Watermill{}, "watermill-adapter": envelope.Watermill{ThroughAdapter: true},
	}
)

// plain is an event as most appends make it.
func plain() envelope.Event {
	return envelope.Event{
		EventID: "0195a1b2-7c3d-7e4f-8a5b-6c7d8e9f0a1b", EventType: "OrderAccepted", EventVersion: 2,
		Source: "order-service", Topic: "orders", TenantID: "tn-a", AggregateID: "ord-701", AggregateSequence: 7,
		OccurredAt:  time.Date(2026, 3, 4, 5, 6, 7, 123456000, time.UTC),
		AppendedAt:  time.Date(2026, 3, 4, 5, 6, 8, 0, time.UTC),
		ContentType: "application/json",
		Data:        []byte(`{"orderId":"ord-701","cents":1250}`),
	}
}

// full is an event with every field set.
func full() envelope.Event {
	e := plain()
	e.ClosesStream, e.TraceID, e.TraceParent, e.TraceState = true, "trace-1", traceParent, "vendor=a"
	e.CorrelationID, e.CausationID = "cart-9", "evt-0"
	e.Metadata = map[string]string{"actor": "Zoë <zoe@example.com>", "Note": "a \"b\"\n"}
	return e
}

func encode(t require.TestingT, codec envelope.Codec, event envelope.Event) bus.Message {
	message, err := codec.Encode(event)
	require.NoError(t, err)
	return message
}

func decode(t require.TestingT, codec envelope.Codec, message bus.Message) envelope.Event {
	event, err := codec.Decode(message)
	require.NoError(t, err)
	return event
}

// withHeaders returns a copy of message with headers changed. An empty value removes one.
func withHeaders(message bus.Message, changes map[string]string) bus.Message {
	message.Headers = maps.Clone(message.Headers)
	maps.Copy(message.Headers, changes)
	maps.DeleteFunc(message.Headers, func(_, value string) bool { return value == "" })
	return message
}

func requireField(t require.TestingT, err error, field string) {
	var fieldErr *envelope.FieldError
	require.ErrorAs(t, err, &fieldErr)
	require.Equal(t, field, fieldErr.Field, "%v", err)
}

// requireSame does not tell empty data from none, as nothing that carries it does.
func requireSame(t require.TestingT, want, got envelope.Event) {
	require.Equal(t, want.Header, got.Header)
	require.Equal(t, string(want.Data), string(got.Data))
}

// validEvents draws events that an append would take.
func validEvents() *rapid.Generator[envelope.Event] {
	printable := rapid.Rune().Filter(func(r rune) bool { return !unicode.IsControl(r) })
	identifier, optional := rapid.StringOfN(printable, 1, 20, 255), rapid.StringOfN(printable, 0, 20, 255)
	instant := rapid.Map(rapid.Int64Range(-62135596800e6, 253402300799e6), func(us int64) time.Time { return time.UnixMicro(us).UTC() })
	data := rapid.OneOf(rapid.SliceOf(rapid.Byte()), rapid.Map(rapid.SampledFrom([]string{
		`null`, `"text"`, `7`, `{"a":[1,{"b":"}\",:"}]}`, ` {"a": "<b>"}`, bom + `{}`, "\"\xff\"", `"\ud800"`, awkwardJSON,
	}), func(text string) []byte { return []byte(text) }))
	metadata := rapid.MapOfN(
		rapid.OneOf(identifier, rapid.SampledFrom([]string{"name", "Tenant_ID", "ce_id", "Content-Type", "_watermill_message_uuid"})),
		rapid.StringOf(rapid.Rune().Filter(func(r rune) bool { return r != 0 })), 1, 4)

	return rapid.Custom(func(t *rapid.T) envelope.Event {
		e := envelope.Event{
			Data:              data.Draw(t, "data"),
			EventVersion:      rapid.IntRange(1, math.MaxInt32).Draw(t, "version"),
			AggregateSequence: rapid.Int64Range(0, math.MaxInt64-1).Draw(t, "sequence"),
			ClosesStream:      rapid.Bool().Draw(t, "closes"),
			OccurredAt:        instant.Draw(t, "occurred"), AppendedAt: instant.Draw(t, "appended"),
			ContentType: rapid.SampledFrom([]string{"", "application/json", "application/x+JSON; a=b", "text/plain", "application/protobuf"}).Draw(t, "contentType"),
		}
		for _, field := range []*string{&e.EventID, &e.EventType, &e.Source, &e.Topic, &e.AggregateID} {
			*field = identifier.Draw(t, "identifier")
		}
		for _, field := range []*string{&e.TraceID, &e.TraceState, &e.CorrelationID, &e.CausationID} {
			*field = optional.Draw(t, "optional")
		}
		e.TenantID = identifier.Filter(func(tenant string) bool { return tenant != "*" }).Draw(t, "tenant")
		if rapid.Bool().Draw(t, "traced") {
			e.TraceID, e.TraceParent = traceID+e.TraceID, traceParent
		}
		if rapid.Bool().Draw(t, "has metadata") {
			e.Metadata = metadata.Draw(t, "metadata")
		}
		return e
	})
}

// awkwardJSON is what a jsonb column would respell or refuse.
const awkwardJSON = `{ "b":1,  "a":123456789012345678901234567890, "b":"\u0000" }`
