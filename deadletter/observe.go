package deadletter

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"go.opentelemetry.io/otel/metric"

	"github.com/parcelflow/waybill/internal/instrument"
	"github.com/parcelflow/waybill/internal/schema"
)

// Observe reports the open letters in a schema as OpenTelemetry gauges, until
// stop is called. They are read from the database at each collection, so they
// stay true while no relay or consumer runs. An empty schema name means
// "waybill", and a nil provider the global one.
//
//   - waybill.deadletter.open counts them by owner, state and cause.
//   - waybill.deadletter.open.age is the seconds since the oldest of each was parked.
//   - waybill.deadletter.quarantined counts all dead letters. It is reported
//     even when it is 0, so its absence means that the database was not read.
func Observe(pool *pgxpool.Pool, schemaName string, provider metric.MeterProvider) (stop func() error, err error) {
	if pool == nil {
		return nil, errors.New("the pool is nil: pass one from pgxpool.New")
	}
	s, err := schema.New(schemaName)
	if err != nil {
		return nil, err
	}
	meter := instrument.NewMeter(provider, "deadletter")
	return meter.Observe(gauges{
		store:       store{pool, s},
		open:        meter.Count("open", "{event}", "Parked events that are waiting, retrying or quarantined."),
		age:         meter.Gauge("open.age", "s", "Time since the oldest open event was parked."),
		quarantined: meter.Count("quarantined", "{event}", "Dead letters of all owners and causes."),
	}.observe)
}

type gauges struct {
	store
	open, quarantined metric.Int64Observable
	age               metric.Float64Observable
}

func (g gauges) observe(ctx context.Context, observer metric.Observer) error {
	type series struct {
		State        State
		Cause, Owner string
		Count        int64
		Age          time.Duration
	}
	all, err := query(ctx, g.store, pgx.RowToStructByPos[series], `
		SELECT p.state, p.cause, p.owner, count(*), clock_timestamp() - min(p.parked_at)
		FROM waybill.parked p
		WHERE `+operators+` AND p.state IN ('quarantined', 'retrying', 'waiting')
		GROUP BY p.state, p.cause, p.owner`, pgx.NamedArgs{})
	if err != nil {
		return err
	}
	inSchema := instrument.Schema.String(g.schema.Name())
	var quarantined int64
	for _, s := range all {
		labels := metric.WithAttributes(inSchema,
			instrument.Owner.String(s.Owner), instrument.State.String(string(s.State)), instrument.Cause.String(s.Cause))
		observer.ObserveInt64(g.open, s.Count, labels)
		observer.ObserveFloat64(g.age, s.Age.Seconds(), labels)
		if s.State == Quarantined {
			quarantined += s.Count
		}
	}
	observer.ObserveInt64(g.quarantined, quarantined, metric.WithAttributes(inSchema))
	return nil
}
