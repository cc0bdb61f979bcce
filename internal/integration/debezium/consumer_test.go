package debezium_test

import (
	"context"
	"crypto/sha256"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/pgtest"
)

// ledger is a consumer's database, in which every handled event leaves a row.
type ledger struct{ pool *pgxpool.Pool }

func startConsumer(t *testing.T, subscriber bus.Subscriber, dsn string) ledger {
	t.Helper()
	pool := pgtest.Connect(t, dsn)
	require.NoError(t, inbox.Migrate(t.Context(), pool, inbox.DefaultSchema))
	pgtest.Exec(t, pool, `CREATE TABLE effects (n serial, event_id text, data bytea)`)

	consumer, err := inbox.NewConsumer(pool, inbox.Config{Name: "fulfillment-v1", Codec: envelope.Debezium{}})
	require.NoError(t, err)
	record := func(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[[]byte]) error {
		_, err := tx.Exec(ctx, `INSERT INTO effects (event_id, data) VALUES ($1, $2)`, e.EventID, e.Data)
		return err
	}
	inbox.Handle(consumer, noted, record)
	inbox.Handle(consumer, scanned, record)
	pgtest.Go(t, func(ctx context.Context) error { return consumer.Run(ctx, subscriber) })
	return ledger{pool}
}

// require waits for one effect of each event in log, and finds no other and no dead letter.
func (l ledger) require(t *testing.T, log []envelope.Event) {
	t.Helper()
	want := map[string][]byte{}
	for _, event := range log {
		if event.EventType != envelope.MarkerType {
			want[event.EventID] = event.Data
		}
	}
	pgtest.Eventually(t, func() bool {
		return pgtest.Value[int](t, l.pool, `SELECT count(DISTINCT event_id) FROM effects`) >= len(want)
	})
	require.Equal(t, len(want), pgtest.Value[int](t, l.pool, `SELECT count(*) FROM effects`))
	for id, data := range want {
		got := pgtest.Value[[]byte](t, l.pool, `SELECT data FROM effects WHERE event_id = $1`, id)
		require.Equal(t, sha256.Sum256(data), sha256.Sum256(got), "data of %s", id)
	}
	require.Empty(t, pgtest.Column[string](t, l.pool, `SELECT cause FROM waybill.parked`))
}
