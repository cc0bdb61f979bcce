package envelope_test

import (
	"math"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/envelope"
)

func TestF17_BadIdentifiersAreRefusedAtBothEnds(t *testing.T) {
	t.Parallel()
	for _, bad := range []string{"a\x00b", "a\xffb", "a\nb", "a\x7f", "a\u0085", strings.Repeat("é", 128), strings.Repeat("x", 10_000)} {
		event := full()
		for name, field := range map[string]*string{
			"eventId": &event.EventID, "eventType": &event.EventType, "source": &event.Source, "topic": &event.Topic,
			"tenantId": &event.TenantID, "aggregateId": &event.AggregateID, "traceId": &event.TraceID,
			"traceParent": &event.TraceParent, "correlationId": &event.CorrelationID, "causationId": &event.CausationID,
			"contentType": &event.ContentType,
		} {
			*field = strings.Repeat("é", 127) + "x"
			require.NoError(t, event.Validate(0), "255 bytes in %s", name)

			*field = bad
			err := event.Validate(0)
			requireField(t, err, name)
			assert.NotContains(t, err.Error(), bad)
			requireField(t, decode(t, binary, encode(t, binary, event)).Validate(0), name)
			*field = "fine"
		}
	}
}

func TestValidateNamesTheField(t *testing.T) {
	t.Parallel()
	type header = envelope.Header
	for _, test := range []struct {
		field string
		spoil func(*header)
	}{
		{"eventId", func(h *header) { h.EventID = "" }},
		{"aggregateId", func(h *header) { h.AggregateID = "" }},
		{"tenantId", func(h *header) { h.TenantID = "" }},
		{"tenantId", func(h *header) { h.TenantID = "*" }},
		{"tenantId", func(h *header) { h.TenantID = envelope.UnreadableTenant }},
		{"eventVersion", func(h *header) { h.EventVersion = 0 }},
		{"aggregateSequence", func(h *header) { h.AggregateSequence = -1 }},
		{"aggregateSequence", func(h *header) { h.AggregateSequence = math.MaxInt64 }},
		{"occurredAt", func(h *header) { h.OccurredAt = time.Date(10000, 1, 1, 0, 0, 0, 0, time.UTC) }},
		{"appendedAt", func(h *header) { h.AppendedAt = time.Date(0, 1, 1, 0, 0, 0, 0, time.UTC) }},
		{"traceState", func(h *header) { h.TraceState = strings.Repeat("a", 9000) }},
		{"metadata key", func(h *header) { h.Metadata[""] = "a" }},
		{"metadata.a", func(h *header) { h.Metadata["a"] = "\x00" }},
		{"metadata.a", func(h *header) { h.Metadata["a"] = "\xff" }},
		{"data", func(h *header) { h.Metadata["a"] = strings.Repeat("a", envelope.DefaultMaxBytes) }},
	} {
		event := full()
		test.spoil(&event.Header)
		requireField(t, event.Validate(0), test.field)
	}
}

func TestTheSizeLimitCanBeChanged(t *testing.T) {
	t.Parallel()
	event := plain()
	requireField(t, event.Validate(100), "data")
	event.Data = make([]byte, envelope.DefaultMaxBytes)
	requireField(t, event.Validate(0), "data")
	assert.NoError(t, event.Validate(2*envelope.DefaultMaxBytes))
}
