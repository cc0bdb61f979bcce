package watermill_test

import (
	"errors"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/bustest"
	"github.com/parcelflow/waybill/internal/integration/servers"
	"github.com/parcelflow/waybill/internal/integration/wiring"
	"github.com/parcelflow/waybill/internal/pgtest"
)

// The default payload column takes only JSON.
var sqlSchema = sql.DefaultPostgreSQLSchema{GeneratePayloadType: func(string) string { return "BYTEA" }}

func sqlSubscriber(pool *pgxpool.Pool, group string) (*sql.Subscriber, error) {
	return sql.NewSubscriber(sql.BeginnerFromPgx(pool), sql.SubscriberConfig{
		ConsumerGroup:  group,
		SchemaAdapter:  sqlSchema,
		OffsetsAdapter: sql.DefaultPostgreSQLOffsetsAdapter{},
		PollInterval:   50 * time.Millisecond,
	}, nil)
}

func adaptSQL(t *testing.T, pool *pgxpool.Pool) (bus.Publisher, bus.Subscriber) {
	t.Helper()
	publisher, err := sql.NewPublisher(sql.BeginnerFromPgx(pool), sql.PublisherConfig{SchemaAdapter: sqlSchema}, nil)
	require.NoError(t, err)
	return adaptPublisher(t, publisher), adaptSubscriber(t, func(group string) (message.Subscriber, error) { return sqlSubscriber(pool, group) })
}

func TestSQL(t *testing.T) {
	t.Parallel()
	// A server of its own, since any open write transaction on it stalls watermill-sql.
	dsn := servers.Postgres(t, nil)
	bustest.Run(t, func(t *testing.T) bustest.Broker {
		proxied, interrupt := wiring.Proxy(t, dsn)
		pool := pgtest.Connect(t, proxied)
		publisher, subscriber := adaptSQL(t, pool)
		return bustest.Broker{
			Publisher:  publisher,
			Subscriber: subscriber,
			CreateTopic: func(topic string, _ []string) error {
				creator, err := sqlSubscriber(pool, "")
				require.NoError(t, err)
				return errors.Join(creator.SubscribeInitialize(topic), creator.Close())
			},
			Interrupt: interrupt,
			WrongLogin: func() (bus.Publisher, bus.Subscriber, error) {
				pool, err := pgxpool.New(t.Context(), wiring.WithWrongPassword(t, dsn))
				require.NoError(t, err)
				t.Cleanup(pool.Close)
				publisher, subscriber := adaptSQL(t, pool)
				return publisher, subscriber, nil
			},
			MaxMessageBytes: wiring.MaxMessageBytes,
		}
	})
}
