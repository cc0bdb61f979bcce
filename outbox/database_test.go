package outbox_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

const latin1 = `ENCODING 'LATIN1' LOCALE 'C'`

func clientEncoding(name string) func(*pgxpool.Config) {
	return func(c *pgxpool.Config) { c.ConnConfig.RuntimeParams["client_encoding"] = name }
}

func TestNewDatabaseInAnotherEncodingIsRefusedByName(t *testing.T) {
	t.Parallel()
	dsn := pgtest.Database(t, latin1)
	for _, encoding := range []string{"LATIN1", "UTF8"} {
		pool := pgtest.Connect(t, dsn, clientEncoding(encoding))
		require.ErrorContains(t, outbox.Migrate(t.Context(), pool, ""), "the database has the encoding LATIN1")
		assert.Zero(t, pgtest.Value[int](t, pool, `SELECT count(*) FROM pg_namespace WHERE nspname = 'waybill'`))
	}
}

func inLatin1(t *testing.T, test func(*testing.T, *fixture)) {
	t.Helper()
	t.Parallel()
	for _, encoding := range []string{"LATIN1", "UTF8"} {
		t.Run("the client speaks "+encoding, func(t *testing.T) {
			t.Parallel()
			f := released(t, pgtest.Database(t, latin1), clientEncoding(encoding))
			require.NoError(t, f.migrate())
			test(t, f)
		})
	}
}

func TestErasureFindsAnUmlautInLatin1(t *testing.T) {
	inLatin1(t, func(t *testing.T, f *fixture) {
		f.append(note("müller", "m1"), note("meier", "m2"))
		f.drain()
		assert.Equal(t, "müller", f.events("orders")[0].AggregateID)
		assert.Len(t, collect(t, f.admin.Publications(t.Context(), "ops", envelope.Key{Tenant: "tn-a", Aggregate: "müller"})), 1)
		_, err := f.registry.Erase(t.Context(), ops, deadletter.Erasure{Tenant: "tn-a", Aggregate: "müller"})
		require.NoError(t, err)
		assert.Equal(t, []string{"m1"}, f.texts(`SELECT event_id FROM waybill.events WHERE erased AND data = ''`))
	})
}

func TestBrokersTextThatLatin1LacksHoldsUpNothing(t *testing.T) {
	inLatin1(t, func(t *testing.T, f *fixture) {
		f.append(note("a", "a1"), note("b", "b1"))
		publisher := publisherFunc(func(_ context.Context, messages []bus.Message) (results []bus.Result) {
			for _, m := range messages {
				result := bus.Result{BrokerMessageID: "€1"}
				if m.Headers["ce_id"] == "a1" {
					result.Err = fmt.Errorf("%w: it costs 5 €\x00", bus.ErrRejected)
				}
				results = append(results, result)
			}
			return results
		})
		relay := f.relayOn(f.pool, publisher, outbox.RelayConfig{})
		require.NoError(t, relay.Drain(t.Context()))
		f.replay("a1")
		require.NoError(t, relay.Drain(t.Context()))
		assert.Equal(t, []string{"a1 quarantined PUBLISH_REJECTED"}, f.letters())
		assert.Equal(t, 2, f.count(`waybill.parked, jsonb_array_elements(history) AS try WHERE try->>'error' LIKE '%it costs 5%'`))
		assert.Equal(t, outbox.Published, f.publication("b1").State)
	})
}

func TestAppendOfTextThatLatin1LacksNamesTheCause(t *testing.T) {
	t.Parallel()
	f := released(t, pgtest.Database(t, latin1), clientEncoding("UTF8"))
	require.NoError(t, f.migrate())
	_, err := f.try(note("€", ""))
	require.ErrorContains(t, err, "LATIN1")
	assert.Zero(t, f.count(`waybill.events`))
}

func TestLostRowsNeverLookHealthyAndMigratePutsThemBack(t *testing.T) {
	t.Parallel()
	for _, tables := range []string{"waybill.checkpoint", "waybill.lease", "waybill.migrations", "waybill.checkpoint, waybill.lease, waybill.migrations"} {
		t.Run(tables, func(t *testing.T) {
			f, ctx := setUp(t), t.Context()
			f.append(note("a", "a1"), note("b", "b1"))
			slow := f.begin(note("c", "c1"))
			f.append(note("a", "a2"))
			f.failing(bus.ErrRejected, "b1")
			f.drain()
			require.NoError(t, slow.Commit(ctx))
			f.exec(`TRUNCATE ` + tables)
			f.append(note("a", "a3"))

			relay := f.relay(outbox.RelayConfig{})
			_, statusErr := f.admin.Status(ctx, "ops", "")
			for i, err := range []error{relay.Ready(ctx), relay.Run(ctx), relay.Drain(ctx), statusErr} {
				if tables != "waybill.migrations" || i < 3 { // the status is still true then, and shows the backlog
					require.ErrorIs(t, err, outbox.ErrNotMigrated, i)
					require.ErrorContains(t, err, "outbox.Migrate", i)
				}
			}
			require.NoError(t, f.migrate())
			f.drain()
			assert.Equal(t, "a1 a2 c1 a3", f.published())
			assert.Equal(t, []string{"b1 quarantined PUBLISH_REJECTED"}, f.letters())
		})
	}
}

func TestRunningRelayEndsWhenItsLeaseRowIsLost(t *testing.T) {
	f, ended := setUp(t), make(chan error, 1)
	go func() { ended <- f.relay(outbox.RelayConfig{}).Run(t.Context()) }()
	pgtest.Eventually(t, func() bool { return f.status().RelayLive })
	f.exec(`DELETE FROM waybill.lease`)
	assert.ErrorIs(t, await(t, ended), outbox.ErrNotMigrated)
}

func TestEmptyTablesOfTheFirstVersionAreUpgraded(t *testing.T) {
	t.Parallel()
	f := released(t, pgtest.Database(t))
	f.exec(`TRUNCATE waybill.checkpoint, waybill.lease, waybill.migrations`)
	require.NoError(t, f.migrate())
	f.append(note("a", "a1"))
	f.drain()
	assert.Equal(t, "a1", f.published())
	f.requireIDsByTenant()
}
