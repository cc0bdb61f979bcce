package envelope_test

import (
	"sort"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"go.opentelemetry.io/otel/trace"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
)

const otherTraceParent = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"

// traceOf returns the trace ID, parent and state.
func traceOf(e envelope.Event) []string { return []string{e.TraceID, e.TraceParent, e.TraceState} }

func TestAHandlerJoinsTheTraceOfAPlainTraceparentHeader(t *testing.T) {
	t.Parallel()
	eachCodec(t, func(t *testing.T, codec envelope.Codec) {
		event := decode(t, codec, withHeaders(encode(t, codec, plain()), map[string]string{"Traceparent": traceParent, "tracestate": "a=b"}))
		assert.Equal(t, []string{traceID, traceParent, "a=b"}, traceOf(event))
		assert.Equal(t, traceID, trace.SpanContextFromContext(envelope.WithCause(t.Context(), event.Header)).TraceID().String())
		assert.Equal(t, plain().Digest(), event.Digest())
	})
}

func TestAnEventsOwnTraceGoesBeforeAPlainHeader(t *testing.T) {
	t.Parallel()
	eachCodec(t, func(t *testing.T, codec envelope.Codec) {
		message := withHeaders(encode(t, codec, full()), map[string]string{"traceparent": otherTraceParent, "tracestate": "other=b"})
		requireSame(t, full(), decode(t, codec, message))
	})
}

func TestABadPlainTraceHeaderSpoilsNoEvent(t *testing.T) {
	t.Parallel()
	for _, message := range []bus.Message{encode(t, binary, plain()), watermillMessage()} {
		for _, bad := range []string{"\xff\x00", strings.Repeat("a", 9<<10), bus.JoinHeader(traceParent, otherTraceParent)} {
			event := decode(t, envelope.Watermill{}, withHeaders(message, map[string]string{"traceparent": bad, "tracestate": "a=b"}))
			assert.Equal(t, []string{"", "", ""}, traceOf(event))
			event = decode(t, envelope.Watermill{}, withHeaders(message, map[string]string{"traceparent": traceParent, "tracestate": bad}))
			assert.Equal(t, []string{traceID, traceParent, ""}, traceOf(event))
		}
	}
}

func TestATraceThatIsAddedOnTheWayMakesNoEventTooLarge(t *testing.T) {
	t.Parallel()
	tightest := 1 + sort.Search(1<<20, func(limit int) bool { return plain().Validate(limit+1) == nil })
	assert.NoError(t, decode(t, binary, binaryWith(t, "traceparent", traceParent)).Validate(tightest))
}

func TestAWholeTraceparentAsTraceIDGivesTheTracesID(t *testing.T) {
	t.Parallel()
	for _, members := range []string{`"traceid":"` + traceParent + `","traceparent":"` + traceParent + `"`, `"traceid":"` + traceParent + `"`} {
		event := decode(t, binary, structuredWith(t, `{`, `{`+members+`,"tracestate":"",`))
		assert.Equal(t, []string{traceID, traceParent, ""}, traceOf(event))
	}
	const tracingIsOff = "00-00000000000000000000000000000000-0000000000000000-00"
	assert.Empty(t, decode(t, binary, binaryWith(t, "ce_traceid", tracingIsOff)).TraceID)

	draft := orderAccepted.New(orderKey, order{})
	draft.TraceID = traceParent
	assert.Equal(t, traceID, seal(t, t.Context(), draft).TraceID)
}
