// Package instrument has the OpenTelemetry names and habits that the outbox,
// the inbox and the dead-letter registry share.
package instrument

import (
	"errors"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/parcelflow/waybill/envelope"
)

// The labels of metrics. Each takes its values from the configuration or from
// a fixed list, and never from an event.
const (
	Schema    = attribute.Key("waybill.schema")
	Consumer  = attribute.Key("messaging.consumer.group.name")
	Owner     = attribute.Key("waybill.owner")
	State     = attribute.Key("waybill.state")
	Cause     = attribute.Key("waybill.cause")
	Result    = attribute.Key("waybill.result")
	ErrorType = attribute.Key("error.type")
)

const module = "github.com/parcelflow/waybill/"

// Tracer returns a package's tracer. A nil provider means the global one.
func Tracer(provider trace.TracerProvider, pkg string) trace.Tracer {
	if provider == nil {
		provider = otel.GetTracerProvider()
	}
	return provider.Tracer(module + pkg)
}

// Describe names a span after the messaging conventions.
func Describe(span trace.Span, operation string, h *envelope.Header) {
	span.SetName(operation + " " + h.Topic)
	span.SetAttributes(
		attribute.String("messaging.system", "waybill"),
		attribute.String("messaging.operation.name", operation),
		attribute.String("messaging.operation.type", operation),
		attribute.String("messaging.destination.name", h.Topic),
		attribute.String("messaging.message.id", h.EventID),
		attribute.String("cloudevents.event_type", h.EventType),
		attribute.String("waybill.tenant", h.TenantID),
		attribute.Int64("waybill.sequence", h.AggregateSequence))
}

// MarkFailed takes no error, since its text can quote personal data.
func MarkFailed(span trace.Span, errorType string) {
	span.SetAttributes(ErrorType.String(errorType))
	span.SetStatus(codes.Error, errorType)
}

// Meter makes a package's instruments, named waybill.PACKAGE.NAME, and collects their errors.
type Meter struct {
	Err error

	meter  metric.Meter
	prefix string
	gauges []metric.Observable
}

// NewMeter returns a package's meter. A nil provider means the global one.
func NewMeter(provider metric.MeterProvider, pkg string) *Meter {
	if provider == nil {
		provider = otel.GetMeterProvider()
	}
	return &Meter{meter: provider.Meter(module + pkg), prefix: "waybill." + pkg + "."}
}

// Counter makes a counter.
func (m *Meter) Counter(name, unit, description string) metric.Int64Counter {
	counter, err := m.meter.Int64Counter(m.prefix+name, metric.WithUnit(unit), metric.WithDescription(description))
	m.Err = errors.Join(m.Err, err)
	return counter
}

// Seconds makes a histogram of times.
func (m *Meter) Seconds(name, description string) metric.Float64Histogram {
	histogram, err := m.meter.Float64Histogram(m.prefix+name, metric.WithUnit("s"), metric.WithDescription(description),
		metric.WithExplicitBucketBoundaries(.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60, 300, 1800, 3600))
	m.Err = errors.Join(m.Err, err)
	return histogram
}

// Gauge makes a gauge for the callback of [Meter.Observe].
func (m *Meter) Gauge(name, unit, description string) metric.Float64Observable {
	gauge, err := m.meter.Float64ObservableGauge(m.prefix+name, metric.WithUnit(unit), metric.WithDescription(description))
	m.gauges, m.Err = append(m.gauges, gauge), errors.Join(m.Err, err)
	return gauge
}

// Count is [Meter.Gauge] for whole numbers.
func (m *Meter) Count(name, unit, description string) metric.Int64Observable {
	gauge, err := m.meter.Int64ObservableGauge(m.prefix+name, metric.WithUnit(unit), metric.WithDescription(description))
	m.gauges, m.Err = append(m.gauges, gauge), errors.Join(m.Err, err)
	return gauge
}

// Observe calls read at each collection, until stop is called.
func (m *Meter) Observe(read metric.Callback) (stop func() error, err error) {
	if m.Err != nil {
		return nil, m.Err
	}
	registration, err := m.meter.RegisterCallback(read, m.gauges...)
	if err != nil {
		return nil, err
	}
	return registration.Unregister, nil
}
