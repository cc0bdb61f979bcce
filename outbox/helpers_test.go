package outbox_test

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/internal/schema"
	"github.com/parcelflow/waybill/outbox"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

var (
	noted      = envelope.Define[string]("orders", "Noted", 1)
	billed     = envelope.Define[string]("bills", "Billed", 1)
	ops        = deadletter.Decision{Actor: "ops", Reason: "a test"}
	errNoTopic = errors.New("no such topic")
	silence    = slog.New(slog.DiscardHandler)
)

// note is an event of tenant tn-a whose ID is also its data.
func note(aggregate, id string) envelope.Draft { return draft(noted, "tn-a", aggregate, id) }

func draft(definition envelope.Definition[string], tenant, aggregate, id string) envelope.Draft {
	d := definition.New(envelope.Key{Tenant: tenant, Aggregate: aggregate}, id)
	d.EventID = id
	return d
}

// series returns n events, dealt in turn to some streams.
func series(definition envelope.Definition[string], prefix string, n, streams int) []envelope.Draft {
	drafts := make([]envelope.Draft, n)
	for i := range drafts {
		drafts[i] = draft(definition, "tn-a", fmt.Sprint(prefix, i%streams), fmt.Sprint(prefix, "-", i))
	}
	return drafts
}

type publisherFunc func(context.Context, []bus.Message) []bus.Result

func (f publisherFunc) Publish(ctx context.Context, messages []bus.Message) []bus.Result {
	return f(ctx, messages)
}

// fixture is a migrated outbox with a bus.
type fixture struct {
	t        *testing.T
	pool     *pgxpool.Pool
	schema   string
	sql      func(string) string
	writer   *outbox.Writer
	admin    *outbox.Admin
	registry *deadletter.Registry
	bus      *membus.Bus
}

func setUp(t *testing.T, configure ...func(*pgxpool.Config)) *fixture {
	t.Helper()
	t.Parallel()
	name := pgtest.Schema(t)
	return open(t, pgtest.Pool(t, configure...), name)
}

func open(t *testing.T, pool *pgxpool.Pool, name string) *fixture {
	t.Helper()
	require.NoError(t, outbox.Migrate(t.Context(), pool, name))
	return attach(t, pool, name)
}

// attach is open without migrating.
func attach(t *testing.T, pool *pgxpool.Pool, name string) *fixture {
	t.Helper()
	s, err := schema.New(name)
	require.NoError(t, err)
	f := &fixture{t: t, pool: pool, schema: name, sql: s.SQL, bus: membus.New()}
	f.writer, err = outbox.NewWriter(outbox.WriterConfig{Source: "shop", Schema: name})
	require.NoError(t, err)
	// "ops" may do anything. Any other actor has authority over the tenant of that name.
	access := deadletter.Config{Schema: name, Authorizer: func(_ context.Context, actor string, _ deadletter.Action, tenant string) bool {
		return actor == "ops" || actor == tenant
	}}
	f.admin, err = outbox.NewAdmin(pool, access)
	require.NoError(t, err)
	f.registry, err = deadletter.NewRegistry(pool, access)
	require.NoError(t, err)
	return f
}

// setUpDatabase is setUp in a database of its own, with other defaults.
func setUpDatabase(t *testing.T, settings ...string) *fixture {
	t.Helper()
	t.Parallel()
	dsn := pgtest.Database(t)
	config, err := pgx.ParseConfig(dsn)
	require.NoError(t, err)
	shared := pgtest.Pool(t)
	for _, setting := range settings {
		pgtest.Exec(t, shared, "ALTER DATABASE "+config.Database+" SET "+setting)
	}
	return open(t, pgtest.Connect(t, dsn), outbox.DefaultSchema)
}

func (f *fixture) begin(drafts ...envelope.Draft) pgx.Tx {
	f.t.Helper()
	tx, err := f.pool.Begin(f.t.Context())
	require.NoError(f.t, err)
	f.t.Cleanup(func() { _ = tx.Rollback(context.Background()) })
	_, err = f.writer.Append(f.t.Context(), tx, drafts...)
	require.NoError(f.t, err)
	return tx
}

func (f *fixture) try(drafts ...envelope.Draft) (events []envelope.Event, err error) {
	err = pgx.BeginFunc(f.t.Context(), f.pool, func(tx pgx.Tx) error {
		events, err = f.writer.Append(f.t.Context(), tx, drafts...)
		return err
	})
	return events, err
}

func (f *fixture) append(drafts ...envelope.Draft) []envelope.Event {
	f.t.Helper()
	events, err := f.try(drafts...)
	require.NoError(f.t, err)
	return events
}

func (f *fixture) relayOn(pool *pgxpool.Pool, publisher bus.Publisher, config outbox.RelayConfig) *outbox.Relay {
	f.t.Helper()
	config.Schema = f.schema
	if config.Logger == nil {
		config.Logger = silence
	}
	relay, err := outbox.NewRelay(pool, publisher, config)
	require.NoError(f.t, err)
	return relay
}

func (f *fixture) relay(config outbox.RelayConfig) *outbox.Relay {
	return f.relayOn(f.pool, f.bus, config)
}

func (f *fixture) run(config outbox.RelayConfig) (stop func()) {
	return pgtest.Go(f.t, f.relay(config).Run)
}

func (f *fixture) drain() {
	f.t.Helper()
	require.NoError(f.t, f.relay(outbox.RelayConfig{}).Drain(f.t.Context()))
}

func (f *fixture) exec(sql string, args ...any) {
	f.t.Helper()
	pgtest.Exec(f.t, f.pool, f.sql(sql), args...)
}

func (f *fixture) count(from string, args ...any) int {
	f.t.Helper()
	return pgtest.Value[int](f.t, f.pool, f.sql(`SELECT count(*) FROM `+from), args...)
}

func (f *fixture) texts(sql string, args ...any) []string {
	f.t.Helper()
	return pgtest.Column[string](f.t, f.pool, f.sql(sql), args...)
}

func (f *fixture) status() outbox.Status {
	f.t.Helper()
	status, err := f.admin.Status(f.t.Context(), "ops", deadletter.AllTenants)
	require.NoError(f.t, err)
	return status
}

func (f *fixture) publication(id string) outbox.Publication {
	f.t.Helper()
	publication, err := f.admin.Publication(f.t.Context(), "ops", deadletter.AllTenants, id)
	require.NoError(f.t, err)
	return publication
}

// settled waits until nothing is pending or parked.
func (f *fixture) settled() {
	f.t.Helper()
	pgtest.Eventually(f.t, func() bool {
		status := f.status()
		return status.Backlog == 0 && status.Parked == 0
	})
}

func (f *fixture) events(topic string) []envelope.Event {
	f.t.Helper()
	var events []envelope.Event
	for _, message := range f.bus.Messages(topic) {
		event, err := envelope.CloudEvents{}.Decode(message)
		require.NoError(f.t, err)
		events = append(events, event)
	}
	return events
}

// published lists the IDs in the orders topic, with a ! after a marker.
func (f *fixture) published() string {
	f.t.Helper()
	var ids []string
	for _, event := range f.events("orders") {
		if event.EventType == envelope.MarkerType {
			event.EventID += "!"
		}
		ids = append(ids, event.EventID)
	}
	return strings.Join(ids, " ")
}

func (f *fixture) awaitPublished(want string) {
	f.t.Helper()
	pgtest.Eventually(f.t, func() bool { return len(f.published()) >= len(want) }, want)
	require.Equal(f.t, want, f.published())
}

// requireInOrder checks that a topic has exactly its stored events, with first copies in stream order.
func (f *fixture) requireInOrder(topic string) {
	f.t.Helper()
	last, seen := map[envelope.Stream]int64{}, map[string]bool{}
	for _, event := range f.events(topic) {
		if !seen[event.EventID] && event.AggregateSequence != 0 {
			last[event.Stream()]++
			require.Equal(f.t, last[event.Stream()], event.AggregateSequence, "%s in %s", event.EventID, event.Stream())
		}
		seen[event.EventID] = true
	}
	stored := f.texts(`SELECT event_id FROM waybill.events WHERE topic = $1::text`, topic)
	for _, id := range stored {
		require.True(f.t, seen[id], "%s was never published", id)
	}
	require.Len(f.t, seen, len(stored), "an event was published that is not stored")
}

// letters lists the relay's rows as "event state cause".
func (f *fixture) letters() []string {
	f.t.Helper()
	return f.texts(`SELECT concat_ws(' ', event_id, state, cause) FROM waybill.parked ORDER BY turn`)
}

func (f *fixture) failing(err error, ids ...string) {
	f.bus.SetFaults(membus.Faults{PublishError: func(m bus.Message) error {
		for _, id := range ids {
			if m.Topic == id || m.Headers["ce_id"] == id && m.Headers["ce_type"] != envelope.MarkerType {
				return err
			}
		}
		return nil
	}})
}

func (f *fixture) heal() { f.bus.SetFaults(membus.Faults{}) }

func collect[T any](t *testing.T, items iter.Seq2[T, error]) []T {
	t.Helper()
	var all []T
	for item, err := range items {
		require.NoError(t, err)
		all = append(all, item)
	}
	return all
}

func (f *fixture) waive(id string) {
	f.t.Helper()
	_, err := f.registry.Waive(f.t.Context(), ops, f.publication(id).LetterID)
	require.NoError(f.t, err)
}

func (f *fixture) replay(id string) {
	f.t.Helper()
	_, err := f.registry.Replay(f.t.Context(), ops, f.publication(id).LetterID)
	require.NoError(f.t, err)
}

func (f *fixture) outcomes() []string {
	f.t.Helper()
	return f.texts(`SELECT subject || ' ' || outcome FROM waybill.audit WHERE action = 'outcome' ORDER BY id`)
}

func (f *fixture) checkpoint() int64 {
	f.t.Helper()
	return pgtest.Value[int64](f.t, f.pool, f.sql(`SELECT id FROM waybill.checkpoint`))
}

// gate is a publisher whose first call waits until it is opened.
type gate struct {
	bus.Publisher
	reached, opened chan struct{}
	first           sync.Once
	open            func()
}

func (f *fixture) gate() *gate {
	g := &gate{Publisher: f.bus, reached: make(chan struct{}), opened: make(chan struct{})}
	g.open = sync.OnceFunc(func() { close(g.opened) })
	context.AfterFunc(f.t.Context(), g.open)
	return g
}

func (g *gate) Publish(ctx context.Context, messages []bus.Message) []bus.Result {
	g.first.Do(func() {
		close(g.reached)
		<-g.opened
	})
	return g.Publisher.Publish(context.WithoutCancel(ctx), messages)
}

func await[T any](t *testing.T, c <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-c:
	case <-time.After(pgtest.Patience):
		require.FailNow(t, "nothing arrived")
	}
	return value
}

// logbook keeps what a relay logs.
type logbook struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *logbook) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(line)
}

func (l *logbook) logger() *slog.Logger { return slog.New(slog.NewTextHandler(l, nil)) }

func (l *logbook) count(fragment string) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return strings.Count(l.text.String(), fragment)
}

func (l *logbook) await(t *testing.T, fragment string) {
	t.Helper()
	pgtest.Eventually(t, func() bool { return l.count(fragment) > 0 }, "no log line has %q", fragment)
}
