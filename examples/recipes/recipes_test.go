package recipes

import (
	"bytes"
	"context"
	"crypto/sha256"
	"database/sql"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/grants"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
	"github.com/parcelflow/waybill/waybilltest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

var (
	key    = envelope.Key{Tenant: "acme", Aggregate: "order-1"}
	teapot = Order{Item: "teapot"}
)

type shop struct {
	*testing.T
	dsn    string
	pool   *pgxpool.Pool
	writer *outbox.Writer
}

func newShop(t *testing.T, configure ...func(*pgxpool.Config)) shop {
	t.Parallel()
	dsn := pgtest.Database(t)
	pool := pgtest.Connect(t, dsn, configure...)
	require.NoError(t, outbox.Migrate(t.Context(), pool, outbox.DefaultSchema))
	require.NoError(t, inbox.Migrate(t.Context(), pool, inbox.DefaultSchema))
	pgtest.Exec(t, pool, `CREATE TABLE orders (item text); CREATE TABLE parcels (item text)`)
	writer, err := outbox.NewWriter(outbox.WriterConfig{Source: "shop"})
	require.NoError(t, err)
	return shop{t, dsn, pool, writer}
}

func (s shop) consumer(config inbox.Config) *inbox.Consumer {
	config.Name = "shipping"
	consumer, err := inbox.NewConsumer(s.pool, config)
	require.NoError(s, err)
	return consumer
}

func (s shop) append(drafts ...envelope.Draft) error {
	return pgx.BeginFunc(s.Context(), s.pool, func(tx pgx.Tx) error {
		_, err := s.writer.Append(s.Context(), tx, drafts...)
		return err
	})
}

func (s shop) column(query string) []string { return pgtest.Column[string](s, s.pool, query) }
func (s shop) parcels() []string            { return s.column(`SELECT item FROM parcels`) }

func ship(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[Order]) error {
	_, err := tx.Exec(ctx, `INSERT INTO parcels (item) VALUES ($1)`, e.Data.Item)
	return err
}

func TestDatabaseSQL(t *testing.T) {
	s := newShop(t)
	db := stdlib.OpenDBFromPool(s.pool)
	defer db.Close()
	consumer := s.consumer(inbox.Config{})
	ShipOrders(consumer)
	require.NoError(t, PlaceOrder(t.Context(), db, s.writer, key, teapot))
	waybilltest.Drain(t, s.pool, outbox.DefaultSchema, consumer)
	assert.Equal(t, []string{"teapot"}, s.parcels())

	assert.ErrorContains(t, PlaceOrder(t.Context(), db, s.writer, key, Order{}), "an order needs an item")
	assert.Equal(t, []string{"teapot"}, s.column(`SELECT item FROM orders`))
}

func TestValidationOnConsume(t *testing.T) {
	s := newShop(t)
	consumer := s.consumer(inbox.Config{})
	ShipOrders(consumer)
	unchecked := envelope.Define[Order]("orders", "OrderPlaced", 1)
	waybilltest.Deliver(t, consumer, waybilltest.Event(t, 1, unchecked.New(key, Order{})))
	assert.Equal(t, []string{"quarantined MALFORMED"}, s.column(`SELECT state || ' ' || cause FROM waybill.parked`))
	assert.Empty(t, s.parcels())
}

func TestChain(t *testing.T) {
	s := newShop(t)
	consumer := s.consumer(inbox.Config{})
	Chain(consumer, s.writer)
	draft := OrderPlaced.New(key, teapot)
	draft.TraceID, draft.CorrelationID = "4bf92f3577b34da6a3ce929d0e0e4736", "checkout-7"
	placed := waybilltest.Event(t, 1, draft)
	waybilltest.Deliver(t, consumer, placed, placed)
	packed := waybilltest.RequireAppended(t, s.pool, outbox.DefaultSchema, ParcelPacked, key)
	assert.Equal(t, []string{draft.TraceID, "checkout-7", placed.EventID}, []string{packed.TraceID, packed.CorrelationID, packed.CausationID})
}

func TestEncrypted(t *testing.T) {
	s := newShop(t)
	keyOf := func(tenant string) ([]byte, error) { sum := sha256.Sum256([]byte(tenant)); return sum[:], nil }
	secretOrder := OrderPlaced.WithCodec(Encrypted[Order]{Key: keyOf})
	consumer := s.consumer(inbox.Config{})
	inbox.Handle(consumer, secretOrder, ship)
	require.NoError(t, s.append(secretOrder.New(key, teapot)))
	waybilltest.Drain(t, s.pool, outbox.DefaultSchema, consumer)
	assert.NotContains(t, string(pgtest.Value[[]byte](t, s.pool, `SELECT data FROM waybill.events`)), "teapot")

	moved := waybilltest.Event(t, 1, secretOrder.New(key, teapot))
	moved.TenantID = "another"
	assert.Equal(t, []inbox.Result{inbox.Quarantined}, waybilltest.Deliver(t, consumer, moved))
	assert.Equal(t, []string{"teapot"}, s.parcels())
}

func TestAnotherWireFormat(t *testing.T) {
	s := newShop(t)
	consumer := s.consumer(inbox.Config{Codec: envelope.Watermill{}})
	ShipOrders(consumer)
	relay, err := outbox.NewRelay(s.pool, inbox.NewDirect(consumer), outbox.RelayConfig{Codec: envelope.Watermill{}})
	require.NoError(t, err)
	require.NoError(t, s.append(OrderPlaced.New(key, teapot)))
	require.NoError(t, relay.Drain(t.Context()))
	require.NoError(t, consumer.Drain(t.Context()))
	assert.Equal(t, []string{"teapot"}, s.parcels())
}

func TestNoTenantsSettingReachesAnothersHandler(t *testing.T) {
	// The policy refuses a row whose tenant is not the setting, and seen counts the others' rows.
	const insert = `INSERT INTO notes SELECT $1::text, count(*) FILTER (WHERE tenant <> $1::text), txid_current() FROM notes`
	const events = 60
	for _, mix := range []bool{false, true} {
		t.Run(fmt.Sprint("MixTenants=", mix), func(t *testing.T) {
			role := pgtest.Schema(t) // a unique name
			shared := pgtest.Pool(t)
			pgtest.Exec(t, shared, `CREATE ROLE `+role+` LOGIN PASSWORD 'secret'`)
			t.Cleanup(func() {
				_, err := shared.Exec(context.Background(), `DROP ROLE `+role)
				assert.NoError(t, err)
			})
			s := newShop(t)
			pgtest.Exec(t, s.pool, grants.Consumer.SQL("waybill", role)+`
				CREATE TABLE notes (tenant text, seen int8, tx int8);
				ALTER TABLE notes ENABLE ROW LEVEL SECURITY;
				CREATE POLICY own ON notes USING (tenant = current_setting('app.tenant'));
				GRANT SELECT, INSERT ON notes TO `+role)
			pool := pgtest.Connect(t, s.dsn, func(c *pgxpool.Config) { c.ConnConfig.User, c.ConnConfig.Password, c.MaxConns = role, "secret", 1 })
			consumer, err := inbox.NewConsumer(pool, inbox.Config{Name: "notes", MaxBatch: 500, MixTenants: mix, Middleware: []inbox.Middleware{SetTenant}})
			require.NoError(t, err)
			kinds := []envelope.Definition[Order]{OrderPlaced, ParcelPacked, envelope.Define[Order]("orders", "OrderPaid", 1)}
			inbox.Handle(consumer, kinds[0], func(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[Order]) error {
				_, err := tx.Exec(ctx, insert, e.TenantID)
				return err
			})
			inbox.HandleQueued(consumer, kinds[1], func(_ context.Context, b *pgx.Batch, e envelope.DomainEvent[Order]) error {
				b.Queue(insert, e.TenantID)
				return nil
			})
			inbox.HandleSQL(consumer, kinds[2], func(ctx context.Context, tx *sql.Tx, e envelope.DomainEvent[Order]) error {
				_, err := tx.ExecContext(ctx, insert, e.TenantID)
				return err
			})
			messages := make([]bus.Message, events)
			for i := range messages {
				key := envelope.Key{Tenant: fmt.Sprint("tenant-", i%4), Aggregate: fmt.Sprint(i)}
				messages[i], err = envelope.CloudEvents{}.Encode(waybilltest.Event(t, 1, kinds[i%3].New(key, teapot)))
				require.NoError(t, err)
			}
			_, err = consumer.Apply(t.Context(), messages...)
			require.NoError(t, err)

			assert.Equal(t, events, pgtest.Value[int](t, s.pool, `SELECT count(*) FROM notes WHERE seen = 0`))
			assert.Equal(t, mix, pgtest.Value[bool](t, s.pool, `SELECT EXISTS (SELECT FROM notes GROUP BY tx HAVING count(DISTINCT tenant) > 1)`))
			assert.Empty(t, pgtest.Value[string](t, pool, `SELECT coalesce(current_setting('app.tenant', true), '')`))
		})
	}
}

func TestProbesAndLogs(t *testing.T) {
	s := newShop(t)
	var logs bytes.Buffer
	logger := slog.New(slog.NewJSONHandler(&logs, nil))
	consumer := s.consumer(inbox.Config{Logger: logger})
	ShipOrders(consumer)
	mux := http.NewServeMux()
	probe := func(path string) int {
		w := httptest.NewRecorder()
		mux.ServeHTTP(w, httptest.NewRequest(http.MethodGet, path, nil))
		return w.Code
	}
	stop := pgtest.Go(t, func(ctx context.Context) error { return Serve(ctx, s.pool, consumer, mux, logger) })
	pgtest.Eventually(t, func() bool { return probe("/readyz") == http.StatusOK && probe("/livez") == http.StatusOK })
	require.NoError(t, s.append(OrderPlaced.New(key, teapot)))
	pgtest.Eventually(t, func() bool { return len(s.parcels()) == 1 })
	waybilltest.Deliver(t, consumer, waybilltest.Event(t, 1, envelope.Define[int]("orders", "Unknown", 1).New(key, 1)))
	stop()
	assert.Equal(t, http.StatusServiceUnavailable, probe("/readyz"))
	assert.Equal(t, http.StatusServiceUnavailable, probe("/livez"))
	assert.Contains(t, logs.String(), `"consumer":"shipping"`)
}

func TestSmallPool(t *testing.T) {
	for _, size := range []int32{1, 2, 4} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			s := newShop(t, func(c *pgxpool.Config) { c.MaxConns = size })
			consumer := s.consumer(inbox.Config{Workers: 16, MaxBatch: 1})
			var running atomic.Int32
			held, release := context.WithCancel(t.Context())
			defer release()
			inbox.Handle(consumer, OrderPlaced, func(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[Order]) error {
				running.Add(1)
				<-held.Done()
				return ship(ctx, tx, e)
			})
			for i := range 20 {
				require.NoError(t, s.append(OrderPlaced.New(envelope.Key{Tenant: "acme", Aggregate: fmt.Sprint(i)}, teapot)))
			}
			pgtest.Go(t, func(ctx context.Context) error { return Serve(ctx, s.pool, consumer, http.NewServeMux(), nil) })
			pgtest.Eventually(t, func() bool { return running.Load() >= max(size-1, 1) })
			if size > 1 { // the service is served while every handler hangs
				assert.Empty(t, s.parcels())
				assert.Equal(t, size-1, running.Load())
			}
			release()
			pgtest.Eventually(t, func() bool { return len(s.parcels()) == 20 })
		})
	}
}

func TestNoBrokerRidesOutAFailingHandlerAndAnOutage(t *testing.T) {
	s := newShop(t)
	shipping := s.consumer(inbox.Config{})
	ShipOrders(shipping)
	proxy, schema := pgtest.NewProxy(t), pgtest.Schema(t)
	elsewhere := pgtest.Pool(t, proxy.Route)
	require.NoError(t, inbox.Migrate(t.Context(), elsewhere, schema))
	billing, err := inbox.NewConsumer(elsewhere, inbox.Config{Name: "billing", Schema: schema})
	require.NoError(t, err)
	inbox.Handle(billing, OrderPlaced, func(context.Context, pgx.Tx, envelope.DomainEvent[Order]) error {
		return inbox.Permanent(assert.AnError)
	})
	relay, err := outbox.NewRelay(s.pool, inbox.NewDirect(billing, shipping), outbox.RelayConfig{})
	require.NoError(t, err)
	require.NoError(t, s.append(OrderPlaced.New(key, teapot)))

	proxy.Refuse()
	require.ErrorIs(t, relay.Drain(t.Context()), bus.ErrBrokerDown)
	assert.Empty(t, s.column(`SELECT cause FROM waybill.parked WHERE owner = 'relay'`))
	proxy.Restore()
	elsewhere.Reset()
	require.NoError(t, relay.Drain(t.Context()))
	require.NoError(t, billing.Drain(t.Context()))
	require.NoError(t, shipping.Drain(t.Context()))
	assert.Equal(t, []string{"teapot"}, s.parcels())
	assert.Equal(t, []string{"quarantined"}, pgtest.Column[string](t, elsewhere, `SELECT state FROM `+schema+`.parked`))
}
