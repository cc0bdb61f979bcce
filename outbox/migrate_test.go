package outbox_test

import (
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

func TestMissingTablesFailAtOnceAndNameTheCure(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	f.exec(`DROP SCHEMA waybill CASCADE`)
	relay := f.relay(outbox.RelayConfig{})
	_, statusErr := f.admin.Status(ctx, "ops", "")
	_, pruneErr := f.admin.Prune(ctx, ops, outbox.PruneRequest{})
	ways := f.ways()
	for i, err := range []error{
		relay.Run(ctx), relay.Drain(ctx), relay.Ready(ctx), statusErr, pruneErr,
		ways["Append"](note("a", "")), ways["AppendSQL"](note("a", "")), outbox.Explain(ways["Queue"](note("a", ""))),
	} {
		assert.ErrorIs(t, err, outbox.ErrNotMigrated, i)
		assert.ErrorContains(t, err, "outbox.Migrate", i)
	}
}

func TestF53_SequenceLeftBehindIsRefusedThenHealed(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	require.NoError(t, f.begin(note("a", "")).Rollback(ctx))
	f.append(note("a", "a1"))
	f.drain()
	rewind := func() { f.exec(`ALTER TABLE waybill.events ALTER position RESTART`) }

	rewind()
	for _, drawn := range []string{"a free position below the frontier", "a position in use"} {
		_, err := f.try(note("a", "refused"))
		require.ErrorIs(t, err, outbox.ErrSequenceBehind, drawn)
		require.ErrorContains(t, err, "outbox.Migrate")
	}
	rewind()
	require.NoError(t, outbox.Migrate(ctx, f.pool, f.schema))
	f.append(note("a", "a2"))
	f.drain()

	f.exec(`TRUNCATE waybill.events RESTART IDENTITY`)
	f.run(outbox.RelayConfig{})
	pgtest.Eventually(t, func() bool { return f.count(`waybill.events_position_seq WHERE is_called`) == 1 }, "the relay heals it too")
	f.append(note("a", "a3"))
	f.awaitPublished("a1 a2 a3")
}

func TestMigrateDoesNotWaitForAppends(t *testing.T) {
	f := setUp(t)
	f.begin(note("a", "open"))
	require.NoError(t, outbox.Migrate(t.Context(), f.pool, f.schema))
}

func TestF54_ReplicasMigrateAtOnce(t *testing.T) {
	t.Parallel()
	name, pool := pgtest.Schema(t), pgtest.Pool(t)
	var replicas errgroup.Group
	for range 16 {
		replicas.Go(func() error { return outbox.Migrate(t.Context(), pool, name) })
	}
	require.NoError(t, replicas.Wait())
	f := open(t, pool, name)
	files, err := outbox.Migrations(name)
	require.NoError(t, err)
	assert.Equal(t, len(files), f.count(`waybill.migrations`))
}

func (f *fixture) objects() []string {
	return f.texts(`
		SELECT relname::text FROM pg_class WHERE relnamespace = 'waybill'::regnamespace
		UNION ALL SELECT proname::text FROM pg_proc WHERE pronamespace = 'waybill'::regnamespace ORDER BY 1`)
}

func TestF55_MigratorKilledAfterAnyStatementLeavesNothing(t *testing.T) {
	f := setUpDatabase(t)
	clean := f.objects()
	// A trigger ends the migrator's session after its nth DDL statement. A sequence counts, since it does not roll back.
	pgtest.Exec(t, f.pool, `
		DROP SCHEMA waybill CASCADE;
		CREATE SEQUENCE statements;
		CREATE TABLE fatal AS SELECT 0 AS n;
		CREATE FUNCTION die() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
			IF nextval('public.statements') = (SELECT n FROM public.fatal) THEN PERFORM pg_terminate_backend(pg_backend_pid()); END IF;
		END $$;
		CREATE EVENT TRIGGER die ON ddl_command_end EXECUTE FUNCTION die()`)
	kills := 0
	for ; ; kills++ {
		f.exec(`UPDATE fatal SET n = $1::int4 + 0 * setval('statements', 1, false)`, kills+1)
		err := outbox.Migrate(t.Context(), f.pool, f.schema)
		if err == nil {
			break
		}
		require.Zero(t, f.count(`pg_namespace WHERE nspname = 'waybill' OR nspname = $1::text`, f.schema), err)
		require.Less(t, kills, 200, err)
	}
	assert.Greater(t, kills, 20)
	assert.Equal(t, clean, f.objects())
}

func TestF56_NewerSchemaWorksOrIsRefused(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	f.append(note("a", "a1"))
	f.drain()
	f.exec(`ALTER TABLE waybill.events ADD COLUMN later text; INSERT INTO waybill.migrations VALUES ('outbox', 100, 1)`)
	require.NoError(t, outbox.Migrate(ctx, f.pool, f.schema))
	f.append(note("a", "a2"))
	f.drain()
	assert.Equal(t, "a1 a2", f.published())

	f.exec(`INSERT INTO waybill.migrations VALUES ('outbox', 101, 101)`)
	before := f.objects()
	assert.ErrorContains(t, outbox.Migrate(ctx, f.pool, f.schema), "upgrade Waybill")
	assert.ErrorIs(t, f.relay(outbox.RelayConfig{}).Run(ctx), outbox.ErrNotMigrated)
	assert.Equal(t, before, f.objects())
}

func TestOddSchemaNamesShareADatabase(t *testing.T) {
	base, ctx := setUpDatabase(t), t.Context()
	// The second statement ends the snapshot of the first, which an index build would wait for.
	pgtest.Exec(t, base.begin(note("a", "open-in-another-outbox")), `SELECT`)
	for _, name := range []string{`Mixed Case`, `it's "é"; --`, `a.b\$1%s`, `select`} {
		// From the exported files, as another tool would apply them.
		files, err := outbox.Migrations(name)
		require.NoError(t, err)
		for _, file := range slices.Sorted(maps.Keys(files)) {
			pgtest.Exec(t, base.pool, files[file])
		}
		f := open(t, base.pool, name)
		require.NoError(t, f.begin(note("a", "")).Rollback(ctx))
		f.append(note("a", "a1"), note("a", "a2"))
		f.failing(bus.ErrRejected, "a1")
		f.drain()
		f.waive("a1")
		f.drain()
		assert.Equal(t, "a1! a2", f.published(), name)
		assert.Zero(t, f.status().Holes, name)
		f.exec(`ALTER TABLE waybill.events ALTER position RESTART`)
		require.NoError(t, outbox.Migrate(ctx, f.pool, name))
		f.append(note("a", "a3"))
	}
}
