// Package observe has a consumer's spans, metrics and log lines. Error text can
// quote personal data, so a handler's stays in its letter, where erasure reaches it.
package observe

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/parcelflow/waybill/inbox/internal/decide"
	"github.com/parcelflow/waybill/inbox/internal/work"
	"github.com/parcelflow/waybill/internal/instrument"
	"github.com/parcelflow/waybill/internal/parked"
)

// Config names the consumer, and says where its signals go.
type Config struct {
	Consumer, Schema string
	Logger           *slog.Logger
	TracerProvider   trace.TracerProvider
	MeterProvider    metric.MeterProvider
}

// Observer is safe for concurrent use.
type Observer struct {
	consumer, schema attribute.KeyValue
	logger           *slog.Logger
	tracer           trace.Tracer
	events           metric.Int64Counter
	lag              metric.Float64Histogram

	// These wait for the next heartbeat. lastLag has 1 added, so that 0 means none.
	duplicates, lastLag atomic.Int64
}

// New makes the instruments.
func New(config Config) (*Observer, error) {
	meter := instrument.NewMeter(config.MeterProvider, "inbox")
	o := &Observer{
		consumer: instrument.Consumer.String(config.Consumer), schema: instrument.Schema.String(config.Schema),
		logger: config.Logger, tracer: instrument.Tracer(config.TracerProvider, "inbox"),
		events: meter.Counter("events", "{event}", "Deliveries and retries, by result and cause."),
		lag:    meter.Seconds("lag", "Time from an event's append to its effect."),
	}
	return o, meter.Err
}

var consumerSpan = []trace.SpanStartOption{trace.WithSpanKind(trace.SpanKindConsumer)}

// Trace runs a handler in its span.
func (o *Observer) Trace(ctx context.Context, e *work.Event, handler func(context.Context) error) error {
	ctx, span := o.tracer.Start(ctx, "process", consumerSpan...)
	defer span.End()
	if span.IsRecording() {
		instrument.Describe(span, "process", &e.Header)
		span.SetAttributes(o.consumer)
	}
	err := handler(ctx)
	if err != nil {
		class, _ := work.ClassOf(err)
		instrument.MarkFailed(span, string(class))
	}
	return err
}

// Settled counts an event's outcome.
func (o *Observer) Settled(ctx context.Context, e *work.Event) {
	o.count(ctx, e.Outcome)
	if e.Outcome.Result != work.Applied {
		return
	}
	var lag time.Duration
	if appended := parked.AppendedAt(&e.Header); appended.Valid {
		lag = max(time.Since(appended.Time), 0)
	}
	o.lastLag.Store(int64(lag) + 1)
	if o.lag.Enabled(ctx) {
		o.lag.Record(ctx, lag.Seconds(), metric.WithAttributes(o.schema, o.consumer))
	}
}

// Recorded is Settled for a step, which may have brought nothing new.
func (o *Observer) Recorded(ctx context.Context, step *decide.Step) {
	switch {
	case step.Verdict.LeaveAlone && step.Row == nil:
		o.count(ctx, work.Outcome{Result: work.Duplicate})
	case step.Row == nil || step.IsNews:
		o.Settled(ctx, step.Event)
	}
	if step.IsNews {
		o.announce(ctx, step)
	}
}

func (o *Observer) count(ctx context.Context, outcome work.Outcome) {
	if outcome.Result == work.Duplicate {
		o.duplicates.Add(1)
	}
	if o.events.Enabled(ctx) {
		o.events.Add(ctx, 1, metric.WithAttributes(o.schema, o.consumer,
			instrument.Result.String(string(outcome.Result)), instrument.Cause.String(string(outcome.Cause))))
	}
}

// TakeCounts returns what has happened since the last call. The lag is that of
// the event applied last, or negative if none was.
func (o *Observer) TakeCounts() (duplicates int64, lag time.Duration) {
	return o.duplicates.Swap(0), time.Duration(o.lastLag.Swap(0) - 1)
}

// Duplicates counts deliveries that were copies of events in hand.
func (o *Observer) Duplicates(ctx context.Context, n int) {
	for range n {
		o.count(ctx, work.Outcome{Result: work.Duplicate})
	}
}

// KeepDuplicates takes back a count that could not be reported.
func (o *Observer) KeepDuplicates(n int64) { o.duplicates.Add(n) }
