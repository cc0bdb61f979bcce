package inbox

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5/pgxpool"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/schema"
)

// Observe exports each consumer's running replicas and pauses as gauges. They
// are read from the database at each collection, so they stay true when no
// consumer runs. A nil provider means the global one.
func Observe(pool *pgxpool.Pool, schemaName string, provider metric.MeterProvider) (stop func() error, err error) {
	s, err := schema.New(schemaName)
	if err != nil {
		return nil, err
	}
	if provider == nil {
		provider = otel.GetMeterProvider()
	}
	meter := provider.Meter(instrumentationName)
	replicas, replicasErr := meter.Int64ObservableGauge("waybill.inbox.replicas", metric.WithUnit("{replica}"),
		metric.WithDescription("Running replicas of a consumer."))
	pauses, pausesErr := meter.Int64ObservableGauge("waybill.inbox.pauses", metric.WithUnit("{pause}"),
		metric.WithDescription("Pauses in force, of the whole consumer or of single tenants."))
	if err := errors.Join(replicasErr, pausesErr); err != nil {
		return nil, err
	}
	registration, err := meter.RegisterCallback(func(ctx context.Context, observer metric.Observer) error {
		statuses, err := readStatus(ctx, pool, s, deadletter.AllTenants)
		for _, status := range statuses {
			labels := metric.WithAttributes(attribute.String("waybill.schema", s.Name()), consumerKey.String(status.Consumer))
			paused := int64(len(status.PausedTenants))
			if status.Paused {
				paused++
			}
			observer.ObserveInt64(replicas, int64(status.Replicas), labels)
			observer.ObserveInt64(pauses, paused, labels)
		}
		return err
	}, replicas, pauses)
	if err != nil {
		return nil, err
	}
	return registration.Unregister, nil
}
