package envelope

import (
	"cmp"
	"context"
	"maps"
	"time"
	"uuid"

	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
)

// Draft is an event that has not been appended yet. Make one with
// [Definition.New]. All its fields are optional.
type Draft struct {
	// EventID must be unique within its tenant and source. The default is a new
	// UUIDv7. Give one to make an append safe to repeat when its commit got no answer.
	EventID string
	// ExpectedSequence is the number that the event must get, or the append
	// fails. The default, 0, takes the next one.
	ExpectedSequence int64
	// Unsequenced gives the event no number. It takes no lock, waits for no
	// other event, and is applied once but in no promised order.
	Unsequenced bool
	// ClosesStream makes this the stream's last event. Later appends are
	// refused, and consumers forget the stream after their retention window.
	ClosesStream bool
	// OccurredAt defaults to now.
	OccurredAt time.Time
	// TraceID defaults to the trace of the context's span, if it has one.
	TraceID string
	// CorrelationID and CausationID default, inside a handler, to the
	// correlation and the ID of the event that is being handled.
	CorrelationID string
	CausationID   string
	Metadata      map[string]string

	key    Key
	topic  string
	encode func(Header) (Event, error)
}

// CloseStream returns a marker that closes a stream with nothing more to say.
func CloseStream(topic string, key Key) Draft {
	return Draft{ClosesStream: true, key: key, topic: topic, encode: func(h Header) (Event, error) {
		h.EventType, h.EventVersion = MarkerType, 1
		return Event{Header: h}, nil
	}}
}

// Seal fills in the draft's defaults and encodes its data. A writer calls it,
// then [Event.Validate]. The result's sequence is the expected one, if any.
func (d Draft) Seal(ctx context.Context, source, defaultTenant string) (Event, error) {
	switch {
	case d.encode == nil:
		return Event{}, invalid("eventType", "the draft is empty: make it with Definition.New")
	case d.Unsequenced && (d.ExpectedSequence != 0 || d.ClosesStream):
		return Event{}, invalid("aggregateSequence", "an unsequenced event cannot expect a sequence or close a stream")
	}
	h := Header{
		EventID: d.EventID, Source: source, Topic: d.topic,
		TenantID: cmp.Or(d.key.Tenant, defaultTenant), AggregateID: d.key.Aggregate,
		AggregateSequence: d.ExpectedSequence, ClosesStream: d.ClosesStream,
		OccurredAt: instant(d.OccurredAt), TraceID: bareTraceID(d.TraceID),
		CorrelationID: d.CorrelationID, CausationID: d.CausationID, Metadata: maps.Clone(d.Metadata),
	}
	if h.EventID == "" {
		h.EventID = uuid.NewV7().String()
	}
	if h.OccurredAt.IsZero() {
		h.OccurredAt = instant(time.Now())
	}
	h.inherit(ctx)
	return d.encode(h)
}

type causeKey struct{}

// WithCause returns a context in which appended events record cause as their
// cause, and carry on its correlation and trace. A handler's context is one.
func WithCause(ctx context.Context, cause Header) context.Context {
	if cause.TraceParent != "" && trace.SpanContextFromContext(ctx).TraceID().String() != traceIDOf(cause.TraceParent) {
		ctx = propagation.TraceContext{}.Extract(ctx, propagation.MapCarrier{
			"traceparent": cause.TraceParent, "tracestate": cause.TraceState,
		})
	}
	return context.WithValue(ctx, causeKey{}, &cause)
}

func (h *Header) inherit(ctx context.Context) {
	if cause, ok := ctx.Value(causeKey{}).(*Header); ok {
		h.CausationID = cmp.Or(h.CausationID, cause.EventID)
		h.CorrelationID = cmp.Or(h.CorrelationID, cause.CorrelationID, cause.EventID)
		h.TraceID = cmp.Or(h.TraceID, cause.TraceID)
	}
	if trace.SpanContextFromContext(ctx).IsValid() {
		carrier := propagation.MapCarrier{}
		propagation.TraceContext{}.Inject(ctx, carrier)
		h.TraceParent, h.TraceState = carrier["traceparent"], carrier["tracestate"]
		h.TraceID = cmp.Or(h.TraceID, traceIDOf(h.TraceParent))
		if len(h.TraceState) > maxTraceStateBytes {
			h.TraceState = "" // it came from a caller, and must not fail the business change
		}
	}
}
