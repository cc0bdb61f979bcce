package inbox

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgtype"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/parcelflow/waybill/internal/parked"
)

const instrumentationName = "github.com/parcelflow/waybill/inbox"

const consumerKey = attribute.Key("messaging.consumer.group.name")

type telemetry struct {
	consumer attribute.KeyValue
	tracer   trace.Tracer
	events   metric.Int64Counter
	lag      metric.Float64Histogram

	// What the next heartbeat reports. lastLag is in microseconds, plus one so that 0 means none.
	duplicates, lastLag atomic.Int64
}

func newTelemetry(config Config) (*telemetry, error) {
	if config.TracerProvider == nil {
		config.TracerProvider = otel.GetTracerProvider()
	}
	if config.MeterProvider == nil {
		config.MeterProvider = otel.GetMeterProvider()
	}
	meter := config.MeterProvider.Meter(instrumentationName)
	events, eventsErr := meter.Int64Counter("waybill.inbox.events", metric.WithUnit("{event}"),
		metric.WithDescription("Deliveries and retries, by result and cause."))
	lag, lagErr := meter.Float64Histogram("waybill.inbox.lag", metric.WithUnit("s"),
		metric.WithDescription("Time from an event's append to its effect."),
		metric.WithExplicitBucketBoundaries(0.005, 0.025, 0.1, 0.5, 1, 5, 30, 60, 300, 1800, 3600))
	return &telemetry{
		consumer: consumerKey.String(config.Name),
		tracer:   config.TracerProvider.Tracer(instrumentationName), events: events, lag: lag,
	}, errors.Join(eventsErr, lagErr)
}

var consumerSpan = []trace.SpanStartOption{trace.WithSpanKind(trace.SpanKindConsumer)}

func (t *telemetry) startSpan(ctx context.Context, d *delivery) (context.Context, trace.Span) {
	ctx, span := t.tracer.Start(ctx, "process "+d.event.Topic, consumerSpan...)
	if span.IsRecording() {
		span.SetAttributes(t.consumer,
			attribute.String("messaging.system", "waybill"),
			attribute.String("messaging.operation.name", "process"),
			attribute.String("messaging.operation.type", "process"),
			attribute.String("messaging.destination.name", d.event.Topic),
			attribute.String("messaging.message.id", d.event.EventID),
			attribute.String("waybill.event.type", d.event.EventType),
			attribute.String("waybill.tenant", d.event.TenantID),
			attribute.Int64("waybill.sequence", d.event.AggregateSequence))
	}
	return ctx, span
}

// markFailed leaves the error's text out, since it can quote personal data.
func markFailed(span trace.Span, err error) {
	class, _ := classOf(err)
	name := [...]string{unknown: "unknown", transient: "transient", permanent: "permanent", rejection: "rejected", undecodable: "malformed"}[class]
	span.SetAttributes(attribute.String("error.type", name))
	span.SetStatus(codes.Error, name)
}

// record counts a committed group.
func (t *telemetry) record(ctx context.Context, steps []step) {
	now, applied, wantsLag := time.Now(), 0, t.lag.Enabled(ctx)
	for i := range steps {
		s := &steps[i]
		switch {
		case s.verdict.leaveAlone && s.row == nil:
			t.count(ctx, Outcome{Result: Duplicate}, 1)
		case s.outcome.Result == Applied:
			applied++
			var lag time.Duration
			if appended := parked.AppendedAt(&s.event.Header); appended.Valid {
				lag = max(now.Sub(appended.Time), 0)
			}
			t.lastLag.Store(lag.Microseconds() + 1)
			if wantsLag {
				t.lag.Record(ctx, lag.Seconds(), metric.WithAttributes(t.consumer))
			}
		case s.outcome.Result != "" && (s.row == nil || s.isNews):
			t.count(ctx, s.outcome, 1)
		}
	}
	if applied > 0 {
		t.count(ctx, Outcome{Result: Applied}, applied)
	}
}

func (t *telemetry) count(ctx context.Context, outcome Outcome, n int) {
	if outcome.Result == Duplicate {
		t.duplicates.Add(int64(n))
	}
	if t.events.Enabled(ctx) {
		t.events.Add(ctx, int64(n), metric.WithAttributes(t.consumer,
			attribute.String("result", string(outcome.Result)), attribute.String("cause", string(outcome.Cause))))
	}
}

type report struct {
	duplicates int64
	// lag is null if nothing was applied.
	lag pgtype.Interval
}

func (t *telemetry) unreported() report {
	lag := t.lastLag.Swap(0)
	return report{duplicates: t.duplicates.Swap(0), lag: pgtype.Interval{Microseconds: lag - 1, Valid: lag != 0}}
}
