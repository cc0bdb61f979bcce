package envelope_test

import (
	"encoding/json"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
)

var debezium = envelope.Debezium{}

// routed returns what Debezium 3.7.1 sent for two rows. Like the golden files, it must stay readable.
func routed(t testing.TB) (kept, erased bus.Message) {
	t.Helper()
	text, err := os.ReadFile("testdata/debezium.json")
	require.NoError(t, err)
	var rows map[string]goldenMessage
	require.NoError(t, json.Unmarshal(text, &rows))
	return rows["kept"].message(), rows["erased"].message()
}

func TestDebeziumReadsARow(t *testing.T) {
	t.Parallel()
	message, _ := routed(t)
	appendedAt, err := time.Parse(time.RFC3339, message.Headers["ce_appendedat"])
	require.NoError(t, err)
	want := envelope.Event{
		Data:    []byte(`{ "b":1, "a":123456789012345678901234567890, "b":"\u0000" }`),
		EventID: message.Headers["id"], EventType: "OrderNoted", EventVersion: 3, Source: "order-service", Topic: "orders",
		TenantID: "tn-ä", AggregateID: "007", AggregateSequence: 1, ContentType: "application/json",
		OccurredAt: time.Date(1969, 3, 3, 15, 6, 7, 123456000, time.UTC), AppendedAt: appendedAt,
		TraceID: traceID, TraceParent: traceParent, TraceState: "a=b", CorrelationID: "cart-9", CausationID: "evt-0",
		Metadata: map[string]string{"Actor": "Zoë <\"z\">\n"},
	}
	requireSame(t, want, decode(t, debezium, message))
	requireSame(t, want, decode(t, debezium, renamed(message, strings.ToUpper)))

	// A row is never in structured mode, whatever its data is.
	want.ContentType = "application/cloudevents+json"
	requireSame(t, want, decode(t, debezium, withHeaders(message, map[string]string{"content-type": want.ContentType})))
}

func TestDebeziumMakesAMarkerOfAnErasedRow(t *testing.T) {
	t.Parallel()
	_, message := routed(t)
	event := decode(t, debezium, message)
	require.NoError(t, event.Validate(0))
	assert.Equal(t, envelope.MarkerType, event.EventType)
	assert.Equal(t, envelope.Stream{Source: "order-service", Topic: "orders", Tenant: "tn-b", Aggregate: "007"}, event.Stream())
	assert.EqualValues(t, 1, event.AggregateSequence)
}

func TestDebeziumReadsARelaysMessages(t *testing.T) {
	t.Parallel()
	for _, codec := range []envelope.Codec{binary, structured, debezium} {
		requireSame(t, full(), decode(t, debezium, encode(t, codec, full())))
	}
}

func TestDebeziumNamesAWrongSetting(t *testing.T) {
	t.Parallel()
	message, _ := routed(t)
	for field, change := range map[string]map[string]string{
		"tenantid":       {"ce_tenantid": ""},
		"waybill_erased": {"waybill_erased": `{"schema":{"type":"boolean"},"payload":false}`, "ce_tenantid": ""},
	} {
		event, err := debezium.Decode(withHeaders(message, change))
		requireField(t, err, field)
		assert.ErrorContains(t, err, "connector")
		assert.Equal(t, envelope.UnreadableTenant, event.TenantID)
	}
}

func FuzzDebezium(f *testing.F) {
	kept, erased := routed(f)
	addSeed(f, kept)
	addSeed(f, erased)
	fuzzCodec(f, debezium)
}
