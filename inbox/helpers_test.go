package inbox_test

import (
	"cmp"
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
)

func TestMain(m *testing.M) { pgtest.Main(m) }

type order struct {
	Note string `json:"note"`
}

type orderEvent = envelope.DomainEvent[order]

var (
	accepted = envelope.Define[order]("orders", "OrderAccepted", 1)
	operator = deadletter.Decision{Actor: "ops", Reason: "test"}
	quickly  = inbox.RetryPolicy{FirstDelay: time.Millisecond, MaxDelay: 5 * time.Millisecond}
	never    = inbox.RetryPolicy{FirstDelay: time.Hour, MaxDelay: time.Hour}
)

// world is one migrated schema with a table of effects.
type world struct {
	t        *testing.T
	ctx      context.Context
	pool     *pgxpool.Pool
	schema   string
	registry *deadletter.Registry
	admin    *inbox.Admin
}

func newWorld(t *testing.T) *world {
	t.Helper()
	t.Parallel()
	return newSerialWorld(t)
}

func newSerialWorld(t *testing.T) *world {
	t.Helper()
	w := &world{t: t, ctx: t.Context(), schema: pgtest.Schema(t)}
	w.pool = pgtest.Pool(t, poolOf(8))
	require.NoError(t, inbox.Migrate(w.ctx, w.pool, w.schema))
	w.exec(`CREATE TABLE $.effects (n int8 GENERATED ALWAYS AS IDENTITY, event_id text, note text, xid xid8 DEFAULT pg_current_xact_id())`)
	config := deadletter.Config{Schema: w.schema, Authorizer: func(_ context.Context, actor string, _ deadletter.Action, tenant string) bool {
		return actor == "ops" || actor == "responder of "+tenant
	}}
	var err error
	w.registry, err = deadletter.NewRegistry(w.pool, config)
	require.NoError(t, err)
	w.admin, err = inbox.NewAdmin(w.pool, config)
	require.NoError(t, err)
	return w
}

func poolOf(size int32) func(*pgxpool.Config) {
	return func(config *pgxpool.Config) { config.MaxConns = size }
}

// sql puts the schema in place of "$.".
func (w *world) sql(statement string) string {
	return strings.ReplaceAll(statement, "$.", w.schema+".")
}

func (w *world) exec(statement string, args ...any) {
	w.t.Helper()
	pgtest.Exec(w.t, w.pool, w.sql(statement), args...)
}

func (w *world) count(from string, args ...any) int {
	w.t.Helper()
	return pgtest.Value[int](w.t, w.pool, w.sql("SELECT count(*) FROM "+from), args...)
}

func (w *world) texts(query string, args ...any) []string {
	w.t.Helper()
	return pgtest.Column[string](w.t, w.pool, w.sql(query), args...)
}

func (w *world) await(want int, from string, args ...any) {
	w.t.Helper()
	pgtest.Eventually(w.t, func() bool { return w.count(from, args...) == want }, "waiting for %d of %s", want, from)
}

// effects returns the applied events that start with prefix, in order.
func (w *world) effects(prefix string) []string {
	w.t.Helper()
	return w.texts(`SELECT event_id FROM $.effects WHERE starts_with(event_id, $1::text) ORDER BY n`, prefix)
}

// open returns the open parked rows as "event state cause".
func (w *world) open() []string {
	w.t.Helper()
	return w.texts(`SELECT concat_ws(' ', event_id, state, cause) FROM $.parked WHERE closed_at IS NULL ORDER BY 1`)
}

func (w *world) position(stream string) int {
	w.t.Helper()
	return pgtest.Value[int](w.t, w.pool, w.sql(`SELECT coalesce(max(last_sequence), 0) FROM $.positions WHERE tenant_id || '/' || aggregate_id = $1::text`), stream)
}

// requireOrder checks that there are n effects, none twice, and each stream's in order.
func (w *world) requireOrder(n int) {
	w.t.Helper()
	last := map[string]int{}
	effects := w.effects("")
	for _, id := range effects {
		stream, sequence := parseName(id)
		require.Equal(w.t, last[stream]+1, sequence, id)
		last[stream] = sequence
	}
	require.Len(w.t, effects, n)
}

// bare returns a consumer with no handlers.
func (w *world) bare(config inbox.Config) *inbox.Consumer { return w.bareOn(w.pool, config) }

func (w *world) bareOn(pool *pgxpool.Pool, config inbox.Config) *inbox.Consumer {
	w.t.Helper()
	config.Name, config.Schema = cmp.Or(config.Name, "fulfillment"), w.schema
	config.Logger = cmp.Or(config.Logger, slog.New(slog.DiscardHandler))
	c, err := inbox.NewConsumer(pool, config)
	require.NoError(w.t, err)
	return c
}

// consumer returns one whose handler writes an effect, and then calls after.
func (w *world) consumer(config inbox.Config, after ...handlerFunc) *inbox.Consumer {
	return w.consumerOn(w.pool, config, after...)
}

type handlerFunc = func(context.Context, pgx.Tx, orderEvent) error

func (w *world) consumerOn(pool *pgxpool.Pool, config inbox.Config, after ...handlerFunc) *inbox.Consumer {
	c := w.bareOn(pool, config)
	inbox.Handle(c, accepted, func(ctx context.Context, tx pgx.Tx, e orderEvent) error {
		if err := w.write(ctx, tx, e); err != nil || len(after) == 0 {
			return err
		}
		return after[0](ctx, tx, e)
	})
	return c
}

const insertEffect = `INSERT INTO $.effects (event_id, note) VALUES ($1::text, $2::text)`

func (w *world) write(ctx context.Context, tx pgx.Tx, e orderEvent) error {
	_, err := tx.Exec(ctx, w.sql(insertEffect), e.EventID, e.Data.Note)
	return err
}

// failing returns a handler that fails the named event with what fail returns.
func failing(id string, fail func() error) handlerFunc {
	return func(_ context.Context, _ pgx.Tx, e orderEvent) error {
		if e.EventID != id {
			return nil
		}
		return fail()
	}
}

// apply returns each outcome as "result" or "result CAUSE".
func (w *world) apply(c *inbox.Consumer, messages ...bus.Message) []string {
	w.t.Helper()
	outcomes, err := c.Apply(w.ctx, messages...)
	require.NoError(w.t, err)
	texts := make([]string, len(outcomes))
	for i, outcome := range outcomes {
		texts[i] = strings.TrimSpace(string(outcome.Result) + " " + string(outcome.Cause))
	}
	return texts
}

func (w *world) expect(c *inbox.Consumer, message bus.Message, want string) {
	w.t.Helper()
	require.Equal(w.t, []string{want}, w.apply(c, message))
}

func (w *world) drain(c *inbox.Consumer) {
	w.t.Helper()
	require.NoError(w.t, c.Drain(w.ctx))
}

// retryNow makes every retry due, and runs it.
func (w *world) retryNow(c *inbox.Consumer) {
	w.t.Helper()
	w.exec(`UPDATE $.parked SET due_at = now() WHERE state = 'retrying'`)
	w.drain(c)
}

func (w *world) run(c *inbox.Consumer, subscriber bus.Subscriber) (stop func()) {
	return pgtest.Go(w.t, func(ctx context.Context) error { return c.Run(ctx, subscriber) })
}

// start is run, and returns once the consumer is ready.
func (w *world) start(c *inbox.Consumer, subscriber bus.Subscriber) (stop func()) {
	w.t.Helper()
	stop = w.run(c, subscriber)
	pgtest.Eventually(w.t, func() bool { return c.Ready(w.ctx) == nil })
	return stop
}

func (w *world) publish(publisher bus.Publisher, messages ...bus.Message) {
	w.t.Helper()
	for _, result := range publisher.Publish(w.ctx, messages) {
		require.NoError(w.t, result.Err)
	}
}

func (w *world) letter(eventID string) string {
	w.t.Helper()
	ids := w.texts(`SELECT id::text FROM $.parked WHERE event_id = $1::text AND closed_at IS NULL`, eventID)
	require.Len(w.t, ids, 1, "open letters of %s", eventID)
	return ids[0]
}

func (w *world) replay(eventID string) {
	w.t.Helper()
	_, err := w.registry.Replay(w.ctx, operator, w.letter(eventID))
	require.NoError(w.t, err)
}

func (w *world) waive(eventID string) {
	w.t.Helper()
	_, err := w.registry.Waive(w.ctx, operator, w.letter(eventID))
	require.NoError(w.t, err)
}

func parseName(name string) (stream string, sequence int) {
	stream, number, _ := strings.Cut(name, "#")
	_, _ = fmt.Sscan(number, &sequence)
	return stream, sequence
}

func streamOf(name string) envelope.Stream {
	tenant, aggregate, _ := strings.Cut(name, "/")
	return envelope.Stream{Source: "order-service", Topic: "orders", Tenant: tenant, Aggregate: aggregate}
}

// msg returns the event with the given name and ID, such as "tn-a/ord-701#2".
// Number 0 is unsequenced.
func msg(name string, changes ...func(*envelope.Event)) bus.Message {
	streamName, sequence := parseName(name)
	stream := streamOf(streamName)
	event := envelope.Event{
		Data:    []byte(`{"note":"ok"}`),
		EventID: name, EventType: accepted.Type(), EventVersion: 1, Source: stream.Source, Topic: stream.Topic,
		TenantID: stream.Tenant, AggregateID: stream.Aggregate, AggregateSequence: int64(sequence),
		AppendedAt: time.Now().Add(-time.Minute), ContentType: "application/json",
	}
	for _, change := range changes {
		change(&event)
	}
	message, err := envelope.CloudEvents{}.Encode(event)
	if err != nil {
		panic(err)
	}
	return message
}

func withID(id string) func(*envelope.Event) { return func(e *envelope.Event) { e.EventID = id } }
func withData(data string) func(*envelope.Event) {
	return func(e *envelope.Event) { e.Data = []byte(data) }
}

func withType(name string) func(*envelope.Event) {
	return func(e *envelope.Event) { e.EventType = name }
}

func withVersion(v int) func(*envelope.Event) { return func(e *envelope.Event) { e.EventVersion = v } }
func asMarker(e *envelope.Event)              { *e = e.Marker() }

// grid returns streams × length events of one tenant, the first of each stream first.
func grid(tenant string, streams, length int) (messages []bus.Message) {
	for _, name := range eventNames(tenant, streams, length) {
		messages = append(messages, msg(name))
	}
	return messages
}

func eventNames(tenant string, streams, length int) (names []string) {
	for sequence := 1; sequence <= length; sequence++ {
		for stream := range streams {
			names = append(names, fmt.Sprintf("%s/o%d#%d", tenant, stream, sequence))
		}
	}
	return names
}
