// Package outboxserver_test tests what the outbox promises about whole servers, roles and other drivers.
package outboxserver_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/lib/pq"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/integration/servers"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

var noted = envelope.Define[string]("orders", "Noted", 1)

type shop struct {
	t      *testing.T
	pool   *pgxpool.Pool
	writer *outbox.Writer
	bus    *membus.Bus
}

func open(t *testing.T, dsn string, configure ...func(*pgxpool.Config)) *shop {
	t.Helper()
	writer, err := outbox.NewWriter(outbox.WriterConfig{Source: "shop"})
	require.NoError(t, err)
	s := &shop{t: t, pool: pgtest.Connect(t, dsn, configure...), writer: writer, bus: membus.New()}
	require.NoError(t, outbox.Migrate(t.Context(), s.pool, outbox.DefaultSchema))
	return s
}

func note(id string) envelope.Draft {
	draft := noted.New(envelope.Key{Tenant: "tn-a", Aggregate: "a"}, id)
	draft.EventID = id
	return draft
}

// append tries until it meets a connection that works.
func (s *shop) append(id string) {
	pgtest.Eventually(s.t, func() bool {
		batch := &pgx.Batch{}
		require.NoError(s.t, s.writer.Queue(s.t.Context(), batch, note(id)))
		return s.pool.SendBatch(s.t.Context(), batch).Close() == nil
	})
}

func (s *shop) relay(pool *pgxpool.Pool) *outbox.Relay {
	relay, err := outbox.NewRelay(pool, s.bus, outbox.RelayConfig{Logger: slog.New(slog.DiscardHandler)})
	require.NoError(s.t, err)
	return relay
}

func (s *shop) await(id string) {
	pgtest.Eventually(s.t, func() bool {
		return slices.ContainsFunc(s.bus.Messages("orders"), func(m bus.Message) bool { return m.Headers["ce_id"] == id })
	}, "%s was not published", id)
}

func TestPublishedEventSurvivesACrashWithAsynchronousCommits(t *testing.T) {
	t.Parallel()
	cluster := servers.NewCluster(t, map[string]string{"synchronous_commit": "off", "wal_writer_delay": "10s"})
	s := open(t, cluster.DSN())
	pgtest.Go(t, s.relay(s.pool).Run)
	s.append("before")
	s.await("before")
	require.NoError(t, cluster.Crash())
	require.NoError(t, cluster.Start(t.Context()))
	s.pool.Reset()
	s.append("after")
	s.await("after")
	assert.Equal(t, []string{"before", "after"}, pgtest.Column[string](t, s.pool, `SELECT event_id FROM waybill.events ORDER BY sequence`))
}

// The new server draws positions that the relay has already passed on the old one.
func TestRelayStartsOverOnAServerThatLacksLaterCommits(t *testing.T) {
	t.Parallel()
	primary := servers.NewCluster(t, nil)
	var addr atomic.Value
	addr.Store(primary.Addr())
	s := open(t, primary.DSN(), func(c *pgxpool.Config) {
		c.ConnConfig.DialFunc = func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, fmt.Sprint(addr.Load()))
		}
	})
	clone := primary.NewClone(t)
	pgtest.Go(t, s.relay(s.pool).Run)
	s.append("on-the-old")
	s.await("on-the-old")

	addr.Store(clone.Addr())
	s.pool.Reset() // the relay meets no network error
	s.append("on-the-new")
	s.await("on-the-new")
}

func TestF26_RelayLeavesReadOnlyConnections(t *testing.T) {
	t.Parallel()
	dsn := pgtest.Database(t)
	s, demoted := open(t, dsn), pgtest.Connect(t, dsn)
	var conns []*pgxpool.Conn
	for range demoted.Config().MaxConns {
		conn, err := demoted.Acquire(t.Context())
		require.NoError(t, err)
		pgtest.Exec(t, conn, `SET default_transaction_read_only = on`)
		conns = append(conns, conn)
	}
	for _, conn := range conns {
		conn.Release()
	}
	s.append("a1")
	pgtest.Go(t, s.relay(demoted).Run)
	s.await("a1")
	assert.Zero(t, pgtest.Value[int](t, s.pool, `SELECT count(*) FROM waybill.parked`))
}

func TestRunTimeGrantsAreEnough(t *testing.T) {
	t.Parallel()
	dsn := servers.NewCluster(t, nil).DSN()
	owner := open(t, dsn)
	pgtest.Exec(t, owner.pool, `CREATE ROLE app; GRANT USAGE ON SCHEMA waybill TO app`)
	asApp := func(c *pgxpool.Config) { c.ConnConfig.RuntimeParams["role"] = "app" }
	require.ErrorContains(t, owner.relay(pgtest.Connect(t, dsn, asApp)).Run(t.Context()), "needs SELECT, INSERT, UPDATE and DELETE")

	owner.append("a1")
	pgtest.Exec(t, owner.pool, `
		GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA waybill TO app;
		ALTER TABLE waybill.events ALTER position RESTART`)
	s := open(t, dsn, asApp)
	require.Equal(t, 1, pgtest.Value[int](t, owner.pool, `SELECT count(*) FROM waybill.events_position_seq WHERE is_called`), "Migrate healed it")
	s.append("a2")
	s.bus.SetFaults(membus.Faults{PublishError: func(bus.Message) error { return errors.New("no such topic") }})
	require.NoError(t, s.relay(s.pool).Drain(t.Context()))
	s.bus.SetFaults(membus.Faults{})
	require.NoError(t, s.relay(s.pool).Drain(t.Context()))
	assert.Len(t, s.bus.Messages("orders"), 2)
}

func TestLibPQStoresTheSameEventsAndGivesTheSameErrors(t *testing.T) {
	t.Parallel()
	dsn, ctx := pgtest.Database(t), t.Context()
	s := open(t, dsn)
	connector, err := pq.NewConnector(dsn)
	require.NoError(t, err)
	db := sql.OpenDB(connector)
	defer db.Close()
	var want []envelope.Event
	store := func(drafts ...envelope.Draft) error {
		tx, err := db.BeginTx(ctx, nil)
		require.NoError(t, err)
		events, err := s.writer.AppendSQL(ctx, tx, drafts...)
		want = append(want, events...)
		return errors.Join(err, tx.Commit())
	}
	odd := noted.New(envelope.Key{Tenant: `t"n{a},\`, Aggregate: "NULL"}, `é\x00'`)
	odd.Metadata = map[string]string{"k": `{"}`}
	loose, early := odd, note("early")
	loose.Unsequenced, early.ExpectedSequence = true, 9
	require.NoError(t, errors.Join(store(odd), store(loose), store(odd, note("a1"), loose)))

	assert.ErrorIs(t, store(note("a1")), outbox.ErrDuplicateEvent)
	var wrong *outbox.SequenceError
	require.ErrorAs(t, store(odd, early), &wrong)
	assert.EqualValues(t, 2, wrong.Next)

	require.NoError(t, s.relay(s.pool).Drain(ctx))
	var got []envelope.Event
	for _, message := range s.bus.Messages("orders") {
		event, err := envelope.CloudEvents{}.Decode(message)
		require.NoError(t, err)
		got = append(got, event)
	}
	assert.Equal(t, want, got)
}
