package envelope_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
)

const uuidHeader = "_watermill_message_uuid"

func watermillMessage() bus.Message {
	return bus.Message{Topic: "orders", Origin: "orders/3/41", Body: []byte(`{}`), Headers: map[string]string{
		uuidHeader: "u-1", "name": "shop.OrderAccepted", "correlation_id": "cart-9",
		"tenant_id": "tn-a", "aggregate_id": "ord-701", "traceparent": traceParent,
	}}
}

func TestWatermillReadsWhatAWatermillServiceWrites(t *testing.T) {
	t.Parallel()
	want := envelope.Event{
		Data:    []byte(`{}`),
		EventID: "u-1", EventType: "shop.OrderAccepted", EventVersion: 1, Source: "watermill", Topic: "orders",
		TenantID: "tn-a", AggregateID: "ord-701", CorrelationID: "cart-9", TraceID: traceID, TraceParent: traceParent,
	}
	codec, message := envelope.Watermill{}, watermillMessage()
	requireSame(t, want, decode(t, codec, message))
	requireSame(t, want, decode(t, codec, renamed(message, strings.ToUpper)))

	adapted := withHeaders(message, map[string]string{uuidHeader: ""})
	adapted.Origin = "u-1"
	requireSame(t, want, decode(t, envelope.Watermill{ThroughAdapter: true}, adapted))

	want.Source, want.Metadata = "shop", map[string]string{"Actor": "zoe"}
	codec = envelope.Watermill{Source: "shop", DefaultType: "shop.OrderAccepted", TenantKey: "Org", AggregateKey: "order"}
	requireSame(t, want, decode(t, codec, withHeaders(message, map[string]string{
		"name": "", "tenant_id": "", "aggregate_id": "", "org": "tn-a", "order": "ord-701", "Actor": "zoe", "trace-bin": "\x00\xff",
	})))
}

func TestWatermillNamesWhatIsMissingOrInDoubt(t *testing.T) {
	t.Parallel()
	codec := envelope.Watermill{}
	ours := encode(t, codec, plain())
	for _, test := range []struct {
		field, tenant string
		message       bus.Message
	}{
		// An offset in place of the UUID would make a resent message a new event.
		{uuidHeader, "tn-a", withHeaders(watermillMessage(), map[string]string{uuidHeader: ""})},
		{"name", "tn-a", withHeaders(watermillMessage(), map[string]string{"name": ""})},
		{"tenantid", envelope.UnreadableTenant, withHeaders(watermillMessage(), map[string]string{"Tenant_ID": "tn-b"})},
		{"tenantid", envelope.UnreadableTenant, withHeaders(ours, map[string]string{"tenant_id": "tn-b"})},
		{"type", "tn-a", withHeaders(ours, map[string]string{"name": "Other"})},
	} {
		event, err := codec.Decode(test.message)
		requireField(t, err, test.field)
		assert.Equal(t, test.tenant, event.TenantID)
		assert.Equal(t, "ord-701", event.AggregateID)
	}
}

func TestWatermillAndCloudEventsReadEachOther(t *testing.T) {
	t.Parallel()
	watermill := envelope.Watermill{Source: "not used"}
	requireSame(t, full(), decode(t, binary, encode(t, watermill, full())))
	requireSame(t, full(), decode(t, watermill, encode(t, binary, full())))
	requireSame(t, full(), decode(t, watermill, encode(t, structured, full())))
}

func TestWatermillGivesAMarkerItsOwnMessageID(t *testing.T) {
	t.Parallel()
	eachCodec(t, func(t *testing.T, codec envelope.Codec) {
		assert.NotEqual(t, encode(t, codec, plain()).ID, encode(t, codec, plain().Marker()).ID)
	})
}
