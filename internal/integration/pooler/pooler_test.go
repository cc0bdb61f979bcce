package pooler_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/integration/servers"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

type raw struct{}

func (raw) ContentType() string                                   { return "application/octet-stream" }
func (raw) Marshal(_ envelope.Header, b []byte) ([]byte, error)   { return b, nil }
func (raw) Unmarshal(_ envelope.Header, b []byte) ([]byte, error) { return b, nil }

var (
	blob = envelope.Define[[]byte]("blobs", "Blob", 1).WithCodec(raw{})
	key  = envelope.Key{Tenant: `a'"\`, Aggregate: "{x,NULL}"}
)

func inMode(mode pgx.QueryExecMode) func(*pgxpool.Config) {
	return func(c *pgxpool.Config) { c.ConnConfig.DefaultQueryExecMode = mode }
}

func migrate(ctx context.Context, pool *pgxpool.Pool) error {
	return errors.Join(outbox.Migrate(ctx, pool, ""), inbox.Migrate(ctx, pool, ""))
}

func TestF29_MigratorsFinishWhenOneIsCutOff(t *testing.T) {
	t.Parallel()
	dsn := pgtest.Database(t)
	direct, bouncer := pgtest.Connect(t, dsn), servers.NewPgBouncer(t, dsn)
	// An uncommitted schema of the same name stops the first migrator midway, holding its lock.
	obstacle, err := direct.Begin(t.Context())
	require.NoError(t, err)
	defer obstacle.Rollback(t.Context())
	pgtest.Exec(t, obstacle, `CREATE SCHEMA waybill`)
	var migrators errgroup.Group
	var failures atomic.Int32
	pools := make([]*pgxpool.Pool, 8)
	for i := range pools {
		pool := pgtest.Connect(t, bouncer.DSN())
		pools[i] = pool
		migrators.Go(func() error {
			if migrate(t.Context(), pool) != nil {
				failures.Add(1)
			}
			return nil
		})
	}
	const locks = ` FROM pg_locks WHERE locktype = 'advisory' AND database = (SELECT oid FROM pg_database WHERE datname = current_database())`
	pgtest.Eventually(t, func() bool {
		return !slices.ContainsFunc(pools, func(p *pgxpool.Pool) bool { return p.Stat().AcquireCount() == 0 })
	})
	// The holder gives up its lock now and then, so a cut can come too late.
	cuts := 0
	pgtest.Eventually(t, func() bool {
		if failures.Load() > 0 {
			return true
		}
		cuts += len(pgtest.Column[bool](t, direct, `SELECT pg_terminate_backend(pid, 30000)`+locks+` AND pg_blocking_pids(pid) <> '{}'`))
		return false
	})
	require.NoError(t, obstacle.Rollback(t.Context()))
	require.NoError(t, migrators.Wait())
	assert.LessOrEqual(t, int(failures.Load()), cuts, "only a migrator that is cut off fails")
	undisturbed := pgtest.Connect(t, pgtest.Database(t))
	require.NoError(t, migrate(t.Context(), undisturbed))
	const steps = `SELECT component || ' ' || version FROM waybill.migrations ORDER BY 1`
	assert.Equal(t, pgtest.Column[string](t, undisturbed, steps), pgtest.Column[string](t, direct, steps))
	assert.Zero(t, pgtest.Value[int](t, direct, `SELECT count(*)`+locks))
}

func TestF30_EveryModeCarriesTheSameBytes(t *testing.T) {
	t.Parallel()
	for _, mode := range []pgx.QueryExecMode{
		pgx.QueryExecModeCacheStatement, pgx.QueryExecModeCacheDescribe, pgx.QueryExecModeDescribeExec, pgx.QueryExecModeExec, pgx.QueryExecModeSimpleProtocol,
	} {
		t.Run(mode.String(), func(t *testing.T) { carry(t, pgtest.Connect(t, pgtest.Database(t), inMode(mode))) })
	}
	// The other modes expect a statement to outlive its round trip.
	for _, mode := range []pgx.QueryExecMode{pgx.QueryExecModeCacheDescribe, pgx.QueryExecModeExec, pgx.QueryExecModeSimpleProtocol} {
		t.Run(fmt.Sprint(mode, " through PgBouncer"), func(t *testing.T) {
			carry(t, pgtest.Connect(t, servers.NewPgBouncer(t, pgtest.Database(t)).DSN(), inMode(mode)))
		})
	}
}

// carry appends, relays, consumes and replays.
func carry(t *testing.T, pool *pgxpool.Pool) {
	ctx := t.Context()
	require.NoError(t, migrate(ctx, pool))
	pgtest.Exec(t, pool, `CREATE TABLE got (sequence int8, data bytea, note text)`)
	writer, err := outbox.NewWriter(outbox.WriterConfig{Source: "s"})
	require.NoError(t, err)
	consumer, err := inbox.NewConsumer(pool, inbox.Config{Name: "c"})
	require.NoError(t, err)
	var mended atomic.Bool
	inbox.Handle(consumer, blob, func(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[[]byte]) error {
		if e.AggregateSequence == 2 && !mended.Load() {
			return inbox.Permanent(errors.New(`it's "broken"`))
		}
		_, err := tx.Exec(ctx, `INSERT INTO got VALUES ($1, $2, $3)`, e.AggregateSequence, e.Data, e.Metadata["note"])
		return err
	})
	const note = `é'"\`
	payloads := [][]byte{[]byte(`{"b": 1,  "a": "\u0000"}`), {0, 255, '\\', '\''}, []byte(`\x00`)}
	var drafts []envelope.Draft
	for _, payload := range payloads {
		draft := blob.New(key, payload)
		draft.Metadata = map[string]string{"note": note}
		drafts = append(drafts, draft)
	}
	for _, some := range [][]envelope.Draft{drafts[:1], drafts[1:]} {
		require.NoError(t, pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error { _, err := writer.Append(ctx, tx, some...); return err }))
	}
	relay, err := outbox.NewRelay(pool, inbox.NewDirect(consumer), outbox.RelayConfig{})
	require.NoError(t, err)
	require.NoError(t, errors.Join(relay.Drain(ctx), consumer.Drain(ctx)))

	registry, err := deadletter.NewRegistry(pool, deadletter.Config{Authorizer: func(context.Context, string, deadletter.Action, string) bool { return true }})
	require.NoError(t, err)
	mended.Store(true)
	_, err = registry.Replay(ctx, deadletter.Decision{Actor: "alice"}, pgtest.Value[string](t, pool, `SELECT id::text FROM waybill.parked WHERE state = 'quarantined'`))
	require.NoError(t, errors.Join(err, consumer.Drain(ctx)))
	assert.Equal(t, payloads, pgtest.Column[[]byte](t, pool, `SELECT data FROM got WHERE note = $1 ORDER BY sequence`, note))
	assert.Equal(t, "{[4,)}", pgtest.Value[string](t, pool, `SELECT pending::text FROM waybill.checkpoint`))
}

func TestF31_AHoleRetiresWhileItsConnectionStaysBusy(t *testing.T) {
	t.Parallel()
	ctx, dsn := t.Context(), pgtest.Database(t)
	pool := pgtest.Connect(t, servers.NewPgBouncer(t, dsn).DSN())
	require.NoError(t, migrate(ctx, pool))
	writer, err := outbox.NewWriter(outbox.WriterConfig{Source: "s"})
	require.NoError(t, err)
	relay, err := outbox.NewRelay(pool, membus.New(), outbox.RelayConfig{})
	require.NoError(t, err)
	tx, err := pool.Begin(ctx)
	require.NoError(t, err)
	defer tx.Rollback(ctx)
	// AND CHAIN keeps the same server connection.
	appendAfter := func(statement string) {
		pgtest.Exec(t, tx, statement)
		_, err := writer.Append(ctx, tx, blob.New(key, []byte("x")))
		require.NoError(t, err)
	}
	appendAfter(`SELECT 1`)
	appendAfter(`ROLLBACK AND CHAIN`)
	pgtest.Go(t, relay.Run)
	pgtest.Eventually(t, func() bool {
		appendAfter(`COMMIT AND CHAIN`)
		return pgtest.Value[bool](t, pool, `SELECT NOT pending @> 1::int8 FROM waybill.checkpoint`)
	})
	assert.Equal(t, 2, pgtest.Value[int](t, pool, `SELECT min(position) FROM waybill.events`))
}
