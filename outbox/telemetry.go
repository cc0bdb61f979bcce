package outbox

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
)

const scope = "github.com/parcelflow/waybill/outbox"

var (
	producerSpan = []trace.SpanStartOption{trace.WithSpanKind(trace.SpanKindProducer)}
	timeBuckets  = metric.WithExplicitBucketBoundaries(.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
)

func newTracer(provider trace.TracerProvider) trace.Tracer {
	if provider == nil {
		provider = otel.GetTracerProvider()
	}
	return provider.Tracer(scope)
}

func newMeter(provider metric.MeterProvider) metric.Meter {
	if provider == nil {
		provider = otel.GetMeterProvider()
	}
	return provider.Meter(scope)
}

func schemaLabel(name string) metric.MeasurementOption {
	return metric.WithAttributeSet(attribute.NewSet(attribute.String("waybill.schema", name)))
}

// describe names a span after the messaging conventions.
func describe(span trace.Span, operation string, h *envelope.Header) {
	span.SetName(operation + " " + h.Topic)
	span.SetAttributes(
		attribute.String("messaging.system", "waybill"),
		attribute.String("messaging.operation.name", operation),
		attribute.String("messaging.operation.type", operation),
		attribute.String("messaging.destination.name", h.Topic),
		attribute.String("messaging.message.id", h.EventID),
		attribute.String("cloudevents.event_type", h.EventType))
}

// markFailed leaves out the error's text, which can quote personal data.
func markFailed(span trace.Span, errorType string) {
	span.SetAttributes(attribute.String("error.type", errorType))
	span.SetStatus(codes.Error, errorType)
}

func endAppendSpan(span trace.Span, events []envelope.Event, err error) {
	defer span.End()
	switch {
	case !span.IsRecording():
	case err != nil:
		markFailed(span, "append_failed")
	default:
		describe(span, "create", &events[0].Header)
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
	meter := newMeter(config.MeterProvider)
	var problems error
	counter := func(name, unit, description string) metric.Int64Counter {
		c, err := meter.Int64Counter("waybill.outbox."+name, metric.WithUnit(unit), metric.WithDescription(description))
		problems = errors.Join(problems, err)
		return c
	}
	histogram := func(name, description string) metric.Float64Histogram {
		h, err := meter.Float64Histogram("waybill.outbox."+name, metric.WithUnit("s"), metric.WithDescription(description), timeBuckets)
		problems = errors.Join(problems, err)
		return h
	}
	t := &telemetry{
		tracer: newTracer(config.TracerProvider), schema: schemaLabel(schemaName),
		accepted:      counter("published", "{event}", "Messages that the broker accepted."),
		failures:      counter("publish.failures", "{event}", "Messages that the broker did not accept."),
		quarantines:   counter("quarantined", "{event}", "Events that became dead letters."),
		interruptions: counter("interruptions", "{interruption}", "Times that the relay backed off and reloaded."),
		pruned:        counter("pruned", "{event}", "Events that retention deleted."),
		lag:           histogram("publish.lag", "Time from an event's append to the broker's acceptance."),
		duration:      histogram("publish.duration", "Time that one call to the publisher took."),
	}
	return t, problems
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
	return metric.WithAttributes(attribute.String("error.type", errorType))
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

// traceSend adds a span to the event's own trace. The message keeps the trace
// context of its append.
func (t *telemetry) traceSend(r *record, began, ended time.Time) {
	ctx := propagation.TraceContext{}.Extract(context.Background(),
		propagation.MapCarrier{"traceparent": r.TraceParent, "tracestate": r.TraceState})
	_, span := t.tracer.Start(ctx, "send", trace.WithSpanKind(trace.SpanKindClient), trace.WithTimestamp(began))
	if !span.IsRecording() {
		return
	}
	describe(span, "send", &r.Header)
	if r.result.Err != nil {
		markFailed(span, errorType(r.result.Err))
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
	meter, label := newMeter(provider), schemaLabel(db.schema.Name())
	var gauges []metric.Observable
	var reports []func(metric.Observer, Status)
	gauge := func(name, unit, description string, value func(Status) float64) {
		g, problem := meter.Float64ObservableGauge("waybill.outbox."+name, metric.WithUnit(unit), metric.WithDescription(description))
		gauges, err = append(gauges, g), errors.Join(err, problem)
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
	if err != nil {
		return nil, err
	}
	registration, err := meter.RegisterCallback(func(ctx context.Context, o metric.Observer) error {
		status, err := db.status(ctx, deadletter.AllTenants)
		if err != nil {
			return err
		}
		for _, report := range reports {
			report(o, status)
		}
		return nil
	}, gauges...)
	if err != nil {
		return nil, err
	}
	return registration.Unregister, nil
}
