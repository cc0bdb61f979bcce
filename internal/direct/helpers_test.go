package direct_test

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

type (
	kind  = envelope.Definition[string]
	event = envelope.DomainEvent[string]
)

var (
	orders  = envelope.Define[string]("orders", "Placed", 1)
	bills   = envelope.Define[string]("bills", "Billed", 1)
	ops     = deadletter.Decision{Actor: "ops", Reason: "a test"}
	silence = slog.New(slog.DiscardHandler)
)

func allowAll(context.Context, string, deadletter.Action, string) bool { return true }

// database has an inbox and a table of effects. A schema stands for a database.
type database struct {
	t      *testing.T
	pool   *pgxpool.Pool
	schema string
}

func newDatabase(t *testing.T) database {
	schema := pgtest.Schema(t)
	return openDatabase(t, pgtest.Pool(t), schema)
}

func openDatabase(t *testing.T, pool *pgxpool.Pool, schema string) database {
	db := database{t, pool, schema}
	require.NoError(t, inbox.Migrate(t.Context(), pool, schema))
	db.exec(`CREATE TABLE IF NOT EXISTS $.effects (n serial, consumer text, stream text, sequence int8, event_id text)`)
	return db
}

// through returns the same database on a pool of its own.
func (db database) through(configure ...func(*pgxpool.Config)) database {
	db.pool = pgtest.Connect(db.t, db.pool.Config().ConnString(), configure...)
	return db
}

func (db database) sql(text string) string { return strings.ReplaceAll(text, "$.", db.schema+".") }

func (db database) exec(sql string, args ...any) {
	db.t.Helper()
	pgtest.Exec(db.t, db.pool, db.sql(sql), args...)
}

func (db database) count(from string, args ...any) int {
	db.t.Helper()
	return pgtest.Value[int](db.t, db.pool, db.sql(`SELECT count(*) FROM `+from), args...)
}

func (db database) await(want int, from string, args ...any) {
	db.t.Helper()
	pgtest.Eventually(db.t, func() bool { return db.count(from, args...) >= want }, "want %d of %s %v", want, from, args)
	require.Equal(db.t, want, db.count(from, args...), from)
}

// awaitEffects waits until a consumer has applied so many events, each once and in its stream's order.
func (db database) awaitEffects(consumer string, want int) {
	db.t.Helper()
	db.await(want, `$.effects WHERE consumer = $1::text`, consumer)
	require.Zero(db.t, db.count(`(
		SELECT sequence - row_number() OVER (PARTITION BY stream ORDER BY n) AS off FROM $.effects WHERE consumer = $1::text
	) AS e WHERE off <> 0`, consumer), "effects are out of order")
}

func (db database) consumer(name string, kinds ...kind) *inbox.Consumer {
	return db.consumerThat(name, func(context.Context, event) error { return nil }, kinds...)
}

// consumerThat returns a consumer that calls first, and then records the event's effect.
func (db database) consumerThat(name string, first func(context.Context, event) error, kinds ...kind) *inbox.Consumer {
	c, err := inbox.NewConsumer(db.pool, inbox.Config{Name: name, Schema: db.schema, Logger: silence})
	require.NoError(db.t, err)
	for _, k := range kinds {
		inbox.Handle(c, k, func(ctx context.Context, tx pgx.Tx, e event) error {
			if err := first(ctx, e); err != nil {
				return err
			}
			_, err := tx.Exec(ctx, db.sql(`INSERT INTO $.effects (consumer, stream, sequence, event_id) VALUES ($1::text, $2::text, $3::int8, $4::text)`),
				name, e.Stream().String(), e.AggregateSequence, e.EventID)
			return err
		})
	}
	return c
}

// service is a database that has an outbox too.
type service struct {
	database
	writer *outbox.Writer
	admin  *outbox.Admin
	// config is for the relays that are made from now on.
	config outbox.RelayConfig
}

func newService(t *testing.T) *service {
	t.Parallel()
	return withOutbox(newDatabase(t))
}

func withOutbox(db database) *service {
	require.NoError(db.t, outbox.Migrate(db.t.Context(), db.pool, db.schema))
	s := &service{database: db, config: outbox.RelayConfig{Schema: db.schema, PollInterval: 20 * time.Millisecond, Logger: silence}}
	var err error
	s.writer, err = outbox.NewWriter(outbox.WriterConfig{Source: "shop", Schema: db.schema})
	require.NoError(db.t, err)
	s.admin, err = outbox.NewAdmin(db.pool, deadletter.Config{Schema: db.schema, Authorizer: allowAll})
	require.NoError(db.t, err)
	return s
}

// begin appends in a transaction that it leaves open.
func (s *service) begin(drafts ...envelope.Draft) pgx.Tx {
	s.t.Helper()
	tx, err := s.pool.Begin(s.t.Context())
	require.NoError(s.t, err)
	s.t.Cleanup(func() { _ = tx.Rollback(context.Background()) })
	_, err = s.writer.Append(s.t.Context(), tx, drafts...)
	require.NoError(s.t, err)
	return tx
}

func (s *service) commit(drafts ...envelope.Draft) {
	s.t.Helper()
	require.NoError(s.t, s.begin(drafts...).Commit(s.t.Context()))
}

func draft(k kind, tenant, aggregate string) envelope.Draft {
	return k.New(envelope.Key{Tenant: tenant, Aggregate: aggregate}, "data")
}

// append commits n events, dealt in turn to a tenth as many streams.
func (s *service) append(k kind, n int) {
	s.t.Helper()
	drafts := make([]envelope.Draft, n)
	for i := range drafts {
		drafts[i] = draft(k, "tn-a", fmt.Sprint("a", i%max(n/10, 3)))
	}
	s.commit(drafts...)
}

func (s *service) relay(publisher bus.Publisher) *outbox.Relay {
	s.t.Helper()
	relay, err := outbox.NewRelay(s.pool, publisher, s.config)
	require.NoError(s.t, err)
	return relay
}

// replica is a process with a relay and some consumers.
type replica struct{ stopRelay, stopConsumers func() }

func (r replica) stop() {
	r.stopRelay()
	r.stopConsumers()
}

// start runs a replica with no broker.
func (s *service) start(consumers ...*inbox.Consumer) replica {
	s.t.Helper()
	direct := inbox.NewDirect(consumers...)
	return s.startOn(direct, direct, consumers...)
}

// startOn starts the relay once the consumers are ready, so that it stores nothing for them.
func (s *service) startOn(publisher bus.Publisher, subscriber bus.Subscriber, consumers ...*inbox.Consumer) replica {
	s.t.Helper()
	relay, stop := s.relay(publisher), s.run(subscriber, consumers...)
	for _, c := range consumers {
		pgtest.Eventually(s.t, func() bool { return c.Ready(s.t.Context()) == nil })
	}
	return replica{pgtest.Go(s.t, relay.Run), stop}
}

func (s *service) run(subscriber bus.Subscriber, consumers ...*inbox.Consumer) (stop func()) {
	var stops []func()
	for _, c := range consumers {
		stops = append(stops, pgtest.Go(s.t, func(ctx context.Context) error { return c.Run(ctx, subscriber) }))
	}
	return func() {
		for _, stop := range stops {
			stop()
		}
	}
}

// drain is one run of a job that has these consumers.
func (s *service) drain(consumers ...*inbox.Consumer) {
	s.t.Helper()
	require.NoError(s.t, s.relay(inbox.NewDirect(consumers...)).Drain(s.t.Context()))
	for _, c := range consumers {
		require.NoError(s.t, c.Drain(s.t.Context()))
	}
}

func (s *service) status() outbox.Status {
	s.t.Helper()
	status, err := s.admin.Status(s.t.Context(), "ops", deadletter.AllTenants)
	require.NoError(s.t, err)
	return status
}

// awaitPublished waits until a relay is active, and nothing is pending or parked.
func (s *service) awaitPublished() {
	s.t.Helper()
	pgtest.Eventually(s.t, func() bool {
		status := s.status()
		return status.RelayLive && status.Backlog == 0 && status.Parked == 0
	})
}

// prune deletes all that retention may, and returns how many events are left.
func (s *service) prune() (left int) {
	s.t.Helper()
	_, err := s.admin.Prune(s.t.Context(), ops, outbox.PruneRequest{OlderThan: time.Microsecond})
	require.NoError(s.t, err)
	return s.count(`$.events`)
}

func (s *service) republish() outbox.Republication {
	s.t.Helper()
	r, err := s.admin.Republish(s.t.Context(), ops, outbox.RepublishRequest{})
	require.NoError(s.t, err)
	return r
}

// watched is a subscriber that shows each batch to see before the consumer gets it.
type watched struct {
	bus.Subscriber
	see func(context.Context, []bus.Message) error
}

func (w watched) Subscribe(ctx context.Context, sub bus.Subscription, handle func(context.Context, []bus.Message) error) error {
	return w.Subscriber.Subscribe(ctx, sub, func(ctx context.Context, batch []bus.Message) error {
		if err := w.see(ctx, batch); err != nil {
			return err
		}
		return handle(ctx, batch)
	})
}
