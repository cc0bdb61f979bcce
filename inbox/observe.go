package inbox

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5/pgxpool"
	"go.opentelemetry.io/otel/metric"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/instrument"
	"github.com/parcelflow/waybill/internal/schema"
)

// Observe exports each consumer's replicas, pauses, backlog and calls as gauges. They
// are read from the database at each collection, so they stay true when no
// consumer runs. A nil provider means the global one.
func Observe(pool *pgxpool.Pool, schemaName string, provider metric.MeterProvider) (stop func() error, err error) {
	if pool == nil {
		return nil, errors.New("inbox: the pool is nil")
	}
	s, err := schema.New(schemaName)
	if err != nil {
		return nil, err
	}
	meter := instrument.NewMeter(provider, "inbox")
	replicas := meter.Count("replicas", "{replica}", "Running replicas of a consumer.")
	pauses := meter.Count("pauses", "{pause}", "Pauses in force, of the whole consumer or of single tenants.")
	backlog := meter.Count("backlog", "{event}", "Healthy events that a consumer has set aside, up to 100,000.")
	backlogAge := meter.Gauge("backlog.age", "s", "How long the oldest event has been in a consumer's backlog.")
	calls := meter.Count("calls", "{call}", "Outside calls that are running.")
	return meter.Observe(func(ctx context.Context, observer metric.Observer) error {
		statuses, err := readStatus(ctx, pool, s, deadletter.AllTenants)
		for _, status := range statuses {
			labels := metric.WithAttributes(instrument.Schema.String(s.Name()), instrument.Consumer.String(status.Consumer))
			paused := int64(len(status.PausedTenants))
			if status.Paused {
				paused++
			}
			observer.ObserveInt64(replicas, int64(status.Replicas), labels)
			observer.ObserveInt64(pauses, paused, labels)
			observer.ObserveInt64(backlog, status.Backlog, labels)
			observer.ObserveFloat64(backlogAge, status.BacklogAge.Seconds(), labels)
			observer.ObserveInt64(calls, int64(status.Calls), labels)
		}
		return err
	})
}
