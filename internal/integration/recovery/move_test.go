package recovery_test

import (
	"context"
	"fmt"
	"path/filepath"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/integration/rig"
	"github.com/parcelflow/waybill/internal/integration/servers"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

// keepWriting appends to one stream until stop is called.
func keepWriting(t *testing.T, producer *rig.Service, aggregate string) (stop func()) {
	return pgtest.Go(t, func(ctx context.Context) (err error) {
		for n := 1; n <= 2000 && ctx.Err() == nil && err == nil; n++ {
			err = producer.Store(rig.Note(fmt.Sprint(aggregate, n), ""))
		}
		return err
	})
}

func TestF48_DumpUnderLoadWithABacklogAndAHoleNeedsNoStep(t *testing.T) {
	t.Parallel()
	target, dsn, broker := servers.NewCluster(t, nil), pgtest.Database(t), membus.New()
	old, consumer := rig.New(t, dsn), rig.New(t, pgtest.Database(t))
	consumer.RunConsumer(broker, inbox.Config{})
	stopRelay := old.RunRelay(broker)

	open, err := old.Pool.Begin(t.Context())
	require.NoError(t, err)
	defer open.Rollback(t.Context())
	_, err = old.Writer.Append(t.Context(), open, rig.Note("h-uncommitted", ""))
	require.NoError(t, err)
	stopA, stopB := keepWriting(t, old, "a"), keepWriting(t, old, "b")
	pgtest.Eventually(t, func() bool {
		status, err := old.Outbox.Status(t.Context(), rig.Operator.Actor, "")
		require.NoError(t, err)
		return status.Holes > 0 && status.Blocker != nil
	})
	stopRelay()
	old.Append("c1-backlog")
	file := dump(t, dsn)
	stopA()
	stopB()

	moved := restore(t, file, target.DSN())
	require.Contains(t, moved.Events(), "c1-backlog")
	moved.Append("a-new", "b-new", "c-new", "h-new")
	moved.RunRelay(broker)
	consumer.AwaitEffects(moved.Events()...)
	consumer.AwaitLetters()
	assert.Empty(t, reconcile(t, moved, consumer))
	pgtest.Eventually(t, func() bool {
		status, err := moved.Outbox.Status(t.Context(), rig.Operator.Actor, "")
		require.NoError(t, err)
		return status.Holes == 0
	})
}

// The dump is one snapshot, so each effect in it has its receipt, and the others have none.
func TestF48_DumpOfAConsumerUnderLoadAppliesEachEventOnce(t *testing.T) {
	t.Parallel()
	dsn, broker := pgtest.Database(t), membus.New()
	producer, old := rig.New(t, pgtest.Database(t)), rig.New(t, dsn)
	producer.RunRelay(broker)
	stopConsumer := old.RunConsumer(broker, inbox.Config{})
	stopA, stopB := keepWriting(t, producer, "a"), keepWriting(t, producer, "b")
	pgtest.Eventually(t, func() bool { return pgtest.Value[int](t, old.Pool, `SELECT count(*) FROM effects`) > 10 })
	file := dump(t, dsn)
	stopA()
	stopB()
	producer.Append("a-last")
	old.AwaitEffects(producer.Events()...)
	stopConsumer()

	restored := restore(t, file, pgtest.Database(t))
	broker.Rewind(rig.Consumer)
	restored.RunConsumer(broker, inbox.Config{})
	restored.AwaitEffects(producer.Events()...)
	restored.AwaitLetters()
}

// Same server, same token, same lease: only the tables are others, and the relay's memory is ahead of them.
func TestRelayNoticesARestoreInPlace(t *testing.T) {
	t.Parallel()
	dsn, broker := pgtest.Database(t), membus.New()
	producer, consumer := rig.New(t, dsn), rig.New(t, pgtest.Database(t))
	consumer.RunConsumer(broker, inbox.Config{})
	relaying := rig.Open(t, dsn, func(c *pgxpool.Config) { c.MaxConns = 1 })
	relaying.RunRelay(broker)
	producer.Append("a1")
	consumer.AwaitEffects("a1")
	script := filepath.Join(t.TempDir(), "data.sql")
	output, err := tool(t, "pg_dump", "--data-only", "--file", script, "--dbname", dsn)
	require.NoError(t, err, "%s", output)
	producer.Append("b1", "b2", "b3")
	consumer.AwaitEffects("a1", "b1", "b2", "b3")
	pgtest.Eventually(t, func() bool { return pgtest.Value[int](t, producer.Pool, `SELECT waybill.frontier()`) == 5 })

	// The relay sleeps through it. A statement that met the restore would fail, and so tell it.
	onlyConnection, err := relaying.Pool.Acquire(t.Context())
	require.NoError(t, err)
	tables := pgtest.Value[string](t, producer.Pool, `SELECT string_agg('waybill.' || tablename, ', ') FROM pg_tables WHERE schemaname = 'waybill'`)
	output, err = tool(t, "psql", "--no-psqlrc", "--single-transaction", "--set", "ON_ERROR_STOP=1", "--dbname", dsn,
		"--command", "TRUNCATE "+tables, "--file", script)
	onlyConnection.Release()
	require.NoError(t, err, "%s", output)
	producer.Append("c1")
	consumer.AwaitEffects("a1", "b1", "b2", "b3", "c1")
}

func TestF53_MoveByLogicalReplication(t *testing.T) {
	t.Parallel()
	source, target, broker := servers.NewCluster(t, nil), servers.NewCluster(t, nil), membus.New()
	old := rig.New(t, source.DSN())
	pgtest.Exec(t, old.Pool, `ALTER TABLE effects REPLICA IDENTITY FULL`)
	stopRelay, stopConsumer := old.RunRelay(broker), old.RunConsumer(broker, inbox.Config{})
	old.Append("a1", "a2")
	old.AwaitEffects("a1", "a2")
	old.Republish() // so that the audit trail has a row

	moved := restore(t, dump(t, source.DSN(), "--schema-only"), target.DSN())
	pgtest.Exec(t, old.Pool, `CREATE PUBLICATION move FOR ALL TABLES`)
	pgtest.Exec(t, moved.Pool, `ALTER SYSTEM SET wal_retrieve_retry_interval = '50ms'`)
	pgtest.Exec(t, moved.Pool, `SELECT pg_reload_conf()`)
	pgtest.Exec(t, moved.Pool, `CREATE SUBSCRIPTION move CONNECTION '`+source.DSN()+`' PUBLICATION move`)
	stopB := keepWriting(t, old, "b")
	pgtest.Eventually(t, func() bool {
		return pgtest.Value[bool](t, moved.Pool, `SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel`)
	})
	stopB()
	old.AwaitEffects(old.Events()...)
	stopRelay()
	stopConsumer()
	old.Append("a3-backlog")
	pgtest.Eventually(t, func() bool { return len(moved.Events()) == len(old.Events()) })
	pgtest.Exec(t, moved.Pool, `DROP SUBSCRIPTION move`)
	pgtest.Exec(t, moved.Pool, `SELECT setval('effects_n_seq', max(n)) FROM effects`) // the service's own sequence

	err := moved.Store(rig.Note("a4", ""))
	require.ErrorIs(t, err, outbox.ErrSequenceBehind)
	require.ErrorContains(t, err, "waybill migrate")

	// Either Migrate is enough for operators' decisions.
	require.NoError(t, inbox.Migrate(t.Context(), moved.Pool, inbox.DefaultSchema))
	moved.Republish()
	pgtest.Exec(t, moved.Pool, `ALTER TABLE waybill.audit ALTER id RESTART`)
	require.NoError(t, outbox.Migrate(t.Context(), moved.Pool, outbox.DefaultSchema))
	moved.Republish()

	moved.Append("a4", "b-new")
	moved.RunRelay(broker)
	moved.RunConsumer(broker, inbox.Config{})
	moved.AwaitEffects(moved.Events()...)
	moved.AwaitLetters()
	assert.Empty(t, reconcile(t, moved, moved))
}

func TestSchemaOnlyDumpIsNotReadyUntilMigrated(t *testing.T) {
	t.Parallel()
	dsn, broker, ctx := pgtest.Database(t), membus.New(), t.Context()
	rig.New(t, dsn).Append("z1")
	copied := restore(t, dump(t, dsn, "--schema-only"), pgtest.Database(t))
	copied.Append("a1")
	require.ErrorIs(t, copied.Relay(broker, outbox.RelayConfig{}).Ready(ctx), outbox.ErrNotMigrated)
	_, err := copied.Outbox.Status(ctx, rig.Operator.Actor, "")
	require.ErrorIs(t, err, outbox.ErrNotMigrated)

	require.NoError(t, inbox.Migrate(ctx, copied.Pool, ""))
	require.NoError(t, outbox.Migrate(ctx, copied.Pool, ""))
	copied.Append("a2")
	copied.RunRelay(broker)
	copied.RunConsumer(broker, inbox.Config{})
	copied.AwaitEffects("a1", "a2")
}
