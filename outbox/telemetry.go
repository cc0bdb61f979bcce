package outbox

import (
	"context"
	"errors"
	"maps"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/instrument"
)

var producerSpan = []trace.SpanStartOption{trace.WithSpanKind(trace.SpanKindProducer)}

func newTracer(provider trace.TracerProvider) trace.Tracer {
	return instrument.Tracer(provider, "outbox")
}

func schemaLabel(name string) metric.MeasurementOption {
	return metric.WithAttributeSet(attribute.NewSet(instrument.Schema.String(name)))
}

func endAppendSpan(span trace.Span, events []envelope.Event, err error) {
	defer span.End()
	switch {
	case !span.IsRecording():
	case err != nil:
		instrument.MarkFailed(span, "append_failed")
	default:
		instrument.Describe(span, "create", &events[0].Header)
		if len(events) > 1 {
			span.SetAttributes(attribute.Int("messaging.batch.message_count", len(events)))
		}
	}
}

// telemetry is a relay's instruments. Their labels are the schema and a few fixed words.
type telemetry struct {
	tracer                                         trace.Tracer
	schema                                         metric.MeasurementOption
	accepted, failures, quarantines, interruptions metric.Int64Counter
	pruned                                         metric.Int64Counter
	lag, duration                                  metric.Float64Histogram
}

func newTelemetry(config RelayConfig, schemaName string) (*telemetry, error) {
	meter := instrument.NewMeter(config.MeterProvider, "outbox")
	t := &telemetry{
		tracer: newTracer(config.TracerProvider), schema: schemaLabel(schemaName),
		accepted:      meter.Counter("published", "{event}", "Messages that the broker accepted."),
		failures:      meter.Counter("publish.failures", "{event}", "Messages that the broker did not accept."),
		quarantines:   meter.Counter("quarantined", "{event}", "Events that became dead letters."),
		interruptions: meter.Counter("interruptions", "{interruption}", "Times that the relay backed off and reloaded."),
		pruned:        meter.Counter("pruned", "{event}", "Events that retention deleted."),
		lag:           meter.Seconds("publish.lag", "Time from an event's append to the broker's acceptance."),
		duration:      meter.Seconds("publish.duration", "Time that one call to the publisher took."),
	}
	return t, meter.Err
}

func errorType(err error) string {
	switch {
	case errors.Is(err, bus.ErrBrokerDown):
		return "broker_down"
	case errors.Is(err, bus.ErrRejected):
		return "rejected"
	case errors.Is(err, bus.ErrNotAttempted):
		return "not_attempted"
	}
	return "unavailable"
}

func errorLabel(errorType string) metric.MeasurementOption {
	return metric.WithAttributes(instrument.ErrorType.String(errorType))
}

// published records one call to the publisher.
func (t *telemetry) published(ctx context.Context, sent []*record, began time.Time) {
	now, measured, accepted := time.Now(), t.lag.Enabled(ctx), int64(0)
	failures := map[string]int64{}
	for _, r := range sent {
		if r.TraceParent != "" {
			t.traceSend(r, began, now)
		}
		if r.result.Err != nil {
			failures[errorType(r.result.Err)]++
			continue
		}
		accepted++
		if measured {
			t.lag.Record(ctx, max(now.Sub(r.AppendedAt), 0).Seconds(), t.schema)
		}
	}
	t.duration.Record(ctx, now.Sub(began).Seconds(), t.schema)
	t.accepted.Add(ctx, accepted, t.schema)
	for errorType, count := range failures {
		t.failures.Add(ctx, count, t.schema, errorLabel(errorType))
	}
}

// withPlainTrace adds the W3C headers, where tracing libraries look for a
// message's trace whatever its format. It leaves those that the codec wrote.
func withPlainTrace(headers map[string]string, event *envelope.Header) map[string]string {
	if event.TraceParent == "" || headers["traceparent"] != "" {
		return headers
	}
	traced := make(map[string]string, len(headers)+2) // a codec may share its map among messages
	maps.Copy(traced, headers)
	traced["traceparent"] = event.TraceParent
	if event.TraceState != "" {
		traced["tracestate"] = event.TraceState
	}
	return traced
}

// traceSend adds a span to the event's own trace. The message keeps the trace
// context of its append.
func (t *telemetry) traceSend(r *record, began, ended time.Time) {
	ctx := propagation.TraceContext{}.Extract(context.Background(),
		propagation.MapCarrier{"traceparent": r.TraceParent, "tracestate": r.TraceState})
	_, span := t.tracer.Start(ctx, "send", trace.WithSpanKind(trace.SpanKindClient), trace.WithTimestamp(began))
	if !span.IsRecording() {
		return
	}
	instrument.Describe(span, "send", &r.Header)
	if r.result.Err != nil {
		instrument.MarkFailed(span, errorType(r.result.Err))
	}
	span.End(trace.WithTimestamp(ended))
}

func (t *telemetry) quarantined(ctx context.Context) { t.quarantines.Add(ctx, 1, t.schema) }

func (t *telemetry) interrupted(ctx context.Context, err error) {
	cause := "database"
	if errors.Is(err, bus.ErrBrokerDown) {
		cause = errorType(err)
	}
	t.interruptions.Add(ctx, 1, t.schema, errorLabel(cause))
}

// Observe reports an outbox's [Status] as gauges, read from the database at
// each collection, so that they stay true when no relay is running:
// waybill.outbox.backlog, .backlog.age, .parked, .parked.age, .holes,
// .blocker.age and .relay.live. A nil provider means the global one.
func Observe(pool *pgxpool.Pool, schemaName string, provider metric.MeterProvider) (stop func() error, err error) {
	db, err := newDatabase(pool, schemaName)
	if err != nil {
		return nil, err
	}
	meter, label := instrument.NewMeter(provider, "outbox"), schemaLabel(db.schema.Name())
	var reports []func(metric.Observer, Status)
	gauge := func(name, unit, description string, value func(Status) float64) {
		g := meter.Gauge(name, unit, description)
		reports = append(reports, func(o metric.Observer, s Status) { o.ObserveFloat64(g, value(s), label) })
	}
	gauge("backlog", "{event}", "Committed events that are neither published nor parked.", func(s Status) float64 { return float64(s.Backlog) })
	gauge("backlog.age", "s", "Age of the oldest event in the backlog.", func(s Status) float64 { return s.BacklogAge().Seconds() })
	gauge("parked", "{event}", "Events that the relay has set aside.", func(s Status) float64 { return float64(s.Parked) })
	gauge("parked.age", "s", "Age of the oldest event that the relay has set aside.", func(s Status) float64 { return s.age(s.OldestParkedAt).Seconds() })
	gauge("holes", "{hole}", "Ranges of positions whose transaction is open or rolled back.", func(s Status) float64 { return float64(s.Holes) })
	gauge("blocker.age", "s", "Age of the transaction that keeps holes open.", func(s Status) float64 {
		if s.Blocker == nil {
			return 0
		}
		return s.age(s.Blocker.Since).Seconds()
	})
	gauge("relay.live", "{relay}", "1 if a relay holds the lease, else 0.", func(s Status) float64 {
		if s.RelayLive {
			return 1
		}
		return 0
	})
	return meter.Observe(func(ctx context.Context, o metric.Observer) error {
		status, err := db.status(ctx, deadletter.AllTenants)
		if err != nil {
			return err
		}
		for _, report := range reports {
			report(o, status)
		}
		return nil
	})
}
