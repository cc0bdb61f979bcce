package inbox

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgtype"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/parcelflow/waybill/internal/instrument"
	"github.com/parcelflow/waybill/internal/parked"
)

type telemetry struct {
	consumer, schema attribute.KeyValue
	tracer           trace.Tracer
	events           metric.Int64Counter
	lag              metric.Float64Histogram

	// What the next heartbeat reports. lastLag is in microseconds, plus one so that 0 means none.
	duplicates, lastLag atomic.Int64
}

func newTelemetry(config Config) (*telemetry, error) {
	meter := instrument.NewMeter(config.MeterProvider, "inbox")
	t := &telemetry{
		consumer: instrument.Consumer.String(config.Name),
		schema:   instrument.Schema.String(cmp.Or(config.Schema, DefaultSchema)),
		tracer:   instrument.Tracer(config.TracerProvider, "inbox"),
		events:   meter.Counter("events", "{event}", "Deliveries and retries, by result and cause."),
		lag:      meter.Seconds("lag", "Time from an event's append to its effect."),
	}
	return t, meter.Err
}

var consumerSpan = []trace.SpanStartOption{trace.WithSpanKind(trace.SpanKindConsumer)}

func (t *telemetry) startSpan(ctx context.Context, d *delivery) (context.Context, trace.Span) {
	ctx, span := t.tracer.Start(ctx, "process", consumerSpan...)
	if span.IsRecording() {
		instrument.Describe(span, "process", &d.event.Header)
		span.SetAttributes(t.consumer)
	}
	return ctx, span
}

func markFailed(span trace.Span, err error) {
	class, _ := classOf(err)
	name := [...]string{unknown: "unknown", transient: "transient", permanent: "permanent", rejection: "rejected", undecodable: "malformed"}[class]
	instrument.MarkFailed(span, name)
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
				t.lag.Record(ctx, lag.Seconds(), metric.WithAttributes(t.schema, t.consumer))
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
		t.events.Add(ctx, int64(n), metric.WithAttributes(t.schema, t.consumer,
			instrument.Result.String(string(outcome.Result)), instrument.Cause.String(string(outcome.Cause))))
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
