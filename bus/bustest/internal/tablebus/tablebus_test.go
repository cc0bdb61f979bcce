package tablebus_test

import (
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/bustest"
	"github.com/parcelflow/waybill/bus/bustest/internal/tablebus"
	"github.com/parcelflow/waybill/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func TestKit(t *testing.T) {
	dsn := pgtest.Database(t)
	pgtest.Exec(t, pgtest.Connect(t, dsn), tablebus.Schema)

	bustest.Run(t, func(t *testing.T) bustest.Broker {
		proxy := pgtest.NewProxy(t)
		adapter := tablebus.Bus{Pool: pgtest.Connect(t, dsn, proxy.Route)}
		return bustest.Broker{
			Publisher:       adapter,
			Subscriber:      adapter,
			MaxMessageBytes: tablebus.MaxBody,
			Interrupt: func() (resume func()) {
				proxy.Refuse()
				return proxy.Restore
			},
			WrongLogin: func() (bus.Publisher, bus.Subscriber, error) {
				refused := tablebus.Bus{Pool: pgtest.Connect(t, dsn, func(c *pgxpool.Config) { c.ConnConfig.User = "nobody" })}
				return refused, refused, nil
			},
		}
	})
}
