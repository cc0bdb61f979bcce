package outbox_test

import (
	"context"
	"flag"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

var upgradeEvents = flag.Int("upgrade-events", 10_000, "how many events the outbox has that is upgraded under load")

// released is an outbox as the first version made it. It has a database of its
// own, since an index build waits for every transaction in one.
func released(t *testing.T, dsn string, configure ...func(*pgxpool.Config)) *fixture {
	t.Helper()
	f := attach(t, pgtest.Connect(t, dsn, configure...), outbox.DefaultSchema)
	f.applyFiles("0001_waybill_deadletter.up.sql", "0002_waybill_outbox.up.sql")
	return f
}

func (f *fixture) applyFiles(names ...string) {
	f.t.Helper()
	files, err := outbox.Migrations(f.schema)
	require.NoError(f.t, err)
	for _, name := range names {
		require.Contains(f.t, files, name)
		pgtest.Exec(f.t, f.pool, files[name])
	}
}

func (f *fixture) migrate() error { return outbox.Migrate(f.t.Context(), f.pool, f.schema) }

// waitingBuild is the session of an index build that waits for a transaction.
const waitingBuild = `pg_stat_activity WHERE datname = current_database() AND wait_event = 'virtualxid' AND query LIKE '%INDEX CONCURRENTLY%'`

func (f *fixture) requireIDsByTenant() {
	f.t.Helper()
	require.Equal(f.t, []string{"events_event_id_key true"}, f.texts(`
		SELECT relname || ' ' || indisvalid FROM pg_index JOIN pg_class ON oid = indexrelid
		WHERE indrelid = 'waybill.events'::regclass AND relname LIKE '%event_id%'`))
	f.append(draft(noted, "tn-a", "1", "shared"), draft(noted, "tn-b", "1", "shared"))
	_, err := f.try(draft(noted, "tn-a", "1", "shared"))
	require.ErrorIs(f.t, err, outbox.ErrDuplicateEvent)
}

// load is writers that append until they are stopped.
type load struct {
	appends atomic.Int64
	stop    func() (longest time.Duration)
}

// appendAll fails the test if an append waits a second for a lock.
func (f *fixture) appendAll(dsn string) *load {
	pool, impatient := pgtest.Connect(f.t, dsn), pgx.TxOptions{BeginQuery: `BEGIN; SET LOCAL lock_timeout = '1s'`}
	l, longest := &load{}, time.Duration(0)
	stop := pgtest.Go(f.t, func(ctx context.Context) error {
		for pace := time.Tick(2 * time.Millisecond); ctx.Err() == nil; <-pace {
			began := time.Now()
			if err := pgx.BeginTxFunc(f.t.Context(), pool, impatient, func(tx pgx.Tx) error {
				_, err := f.writer.Append(f.t.Context(), tx, note(fmt.Sprint("live", l.appends.Load()%100), ""))
				return err
			}); err != nil {
				return err
			}
			l.appends.Add(1)
			longest = max(longest, time.Since(began))
		}
		return nil
	})
	l.stop = func() time.Duration {
		stop()
		return longest
	}
	return l
}

func (l *load) awaitMore(t *testing.T) {
	t.Helper()
	want := l.appends.Load() + 20
	pgtest.Eventually(t, func() bool { return l.appends.Load() >= want }, "appends are held up")
}

func TestUpgradeHoldsUpNoAppendForASecond(t *testing.T) {
	t.Parallel()
	dsn, ctx := pgtest.Database(t), t.Context()
	f := released(t, dsn)
	_, err := f.pool.Exec(ctx, `
		INSERT INTO waybill.events (occurred_at, stream, event_version, closes_stream, event_id, event_type, source, topic, tenant_id,
			aggregate_id, content_type, trace_id, trace_parent, trace_state, correlation_id, causation_id, metadata, data)
		SELECT now(), id, 1, false, id::text, 'Noted', 'shop', 'orders', 'tn-' || n % 100, n::text, '', '', '', '', '', '', '', '"data"'
		FROM generate_series(1, $1::int4) AS n, LATERAL (SELECT lpad(to_hex(n), 32, '0')::uuid) AS made (id)`, *upgradeEvents)
	require.NoError(t, err)
	writers := f.appendAll(dsn)
	writers.awaitMore(t)

	// A transaction that has appended keeps the index from being built, and one that has read from being put in place.
	writing, reading := f.begin(note("slow", "")), f.begin()
	pgtest.Exec(t, reading, `LOCK TABLE waybill.events IN ACCESS SHARE MODE`)
	began := time.Now()
	var replicas errgroup.Group
	for range 3 {
		replicas.Go(f.migrate)
	}
	pgtest.Eventually(t, func() bool { return f.count(waitingBuild) == 1 })
	writers.awaitMore(t)
	require.NoError(t, writing.Commit(ctx))
	const wantsTable = `pg_locks JOIN pg_stat_activity USING (pid)
		WHERE datname = current_database() AND relation = 'waybill.events'::regclass AND mode = 'AccessExclusiveLock'`
	require.Eventually(t, func() bool { return f.count(wantsTable) > 0 }, pgtest.Patience+time.Duration(*upgradeEvents)*100*time.Microsecond, 20*time.Millisecond)
	writers.awaitMore(t)
	require.NoError(t, reading.Commit(ctx))
	require.NoError(t, replicas.Wait())

	took := time.Since(began)
	writers.awaitMore(t)
	t.Logf("migrating %d events took %s, and the longest append %s", *upgradeEvents, took, writers.stop())
	assert.EqualValues(t, writers.appends.Load(), f.count(`waybill.events WHERE aggregate_id LIKE 'live%'`))
	f.requireIDsByTenant()
}

func TestInterruptedIndexBuildIsResumed(t *testing.T) {
	t.Parallel()
	for name, resume := range map[string]func(*fixture){
		"by Migrate": func(f *fixture) { require.NoError(f.t, f.migrate()) },
		"by another tool": func(f *fixture) {
			f.applyFiles("0007_waybill_outbox_3.up.sql", "0008_waybill_outbox_4.up.sql")
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f, migrated := released(t, pgtest.Database(t)), make(chan error, 1)
			_, err := f.try(note("a", "given"))
			require.ErrorIs(t, err, outbox.ErrNotMigrated)

			open := f.begin(note("a", ""))
			go func() { migrated <- f.migrate() }()
			pgtest.Eventually(t, func() bool { return f.count(waitingBuild) == 1 })
			f.exec(`SELECT pg_cancel_backend(pid) FROM ` + waitingBuild)
			require.ErrorContains(t, await(t, migrated), "migrate again")
			require.NoError(t, open.Commit(t.Context()))
			require.Equal(t, 1, f.count(`pg_index WHERE NOT indisvalid`))
			require.ErrorIs(t, f.relay(outbox.RelayConfig{}).Ready(t.Context()), outbox.ErrNotMigrated)

			resume(f)
			f.requireIDsByTenant()
			require.NoError(t, f.relay(outbox.RelayConfig{}).Ready(t.Context()))
		})
	}
}

func TestUpgradeNeedsOnlyOneConnectionOfThePool(t *testing.T) {
	t.Parallel()
	f := released(t, pgtest.Database(t), func(c *pgxpool.Config) {
		c.MaxConns, c.ConnConfig.DefaultQueryExecMode = 1, pgx.QueryExecModeExec
	})
	require.NoError(t, f.migrate())
	f.requireIDsByTenant()
}
