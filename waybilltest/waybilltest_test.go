package waybilltest_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
	"github.com/parcelflow/waybill/waybilltest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

var (
	itemAdded = envelope.Define[string]("orders", "ItemAdded", 1)
	key       = envelope.Key{Tenant: "acme", Aggregate: "order-1"}
)

func setUp(t *testing.T) (*pgxpool.Pool, string, *inbox.Consumer, func() []string) {
	pool, schema := pgtest.Pool(t), pgtest.Schema(t)
	require.NoError(t, outbox.Migrate(t.Context(), pool, schema))
	require.NoError(t, inbox.Migrate(t.Context(), pool, schema))
	pgtest.Exec(t, pool, `CREATE TABLE `+schema+`.items (n serial, item text)`)
	consumer, err := inbox.NewConsumer(pool, inbox.Config{Name: "shipping", Schema: schema})
	require.NoError(t, err)
	inbox.Handle(consumer, itemAdded, func(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[string]) error {
		_, err := tx.Exec(ctx, `INSERT INTO `+schema+`.items (item) VALUES ($1)`, e.Data)
		return err
	})
	return pool, schema, consumer, func() []string {
		return pgtest.Column[string](t, pool, `SELECT item FROM `+schema+`.items ORDER BY n`)
	}
}

func TestDeliverTwiceAndOutOfOrder(t *testing.T) {
	t.Parallel()
	_, _, consumer, items := setUp(t)
	first := waybilltest.Event(t, 1, itemAdded.New(key, "teapot"))
	second := waybilltest.Event(t, 2, itemAdded.New(key, "cup"))

	results := waybilltest.Deliver(t, consumer, second, first, first)

	assert.Equal(t, []inbox.Result{inbox.Quarantined, inbox.Applied, inbox.Duplicate}, results)
	assert.Equal(t, []string{"teapot", "cup"}, items())
}

func TestAppendedAndDrain(t *testing.T) {
	t.Parallel()
	pool, schema, consumer, items := setUp(t)
	writer, err := outbox.NewWriter(outbox.WriterConfig{Source: "shop", Schema: schema})
	require.NoError(t, err)
	draft := itemAdded.New(key, "teapot")
	draft.Metadata = map[string]string{"till": "4"}
	var stored []envelope.Event
	require.NoError(t, pgx.BeginFunc(t.Context(), pool, func(tx pgx.Tx) (err error) {
		stored, err = writer.Append(t.Context(), tx, draft, envelope.Define[int]("other", "Counted", 1).New(key, 1))
		return err
	}))

	event := waybilltest.RequireAppended(t, pool, schema, itemAdded, key)
	assert.Equal(t, "teapot", event.Data)
	assert.Equal(t, stored[0].Header, event.Header)
	styled := pgtest.Pool(t, func(c *pgxpool.Config) {
		c.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeExec
		c.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
			_, err := conn.Exec(ctx, `SET DateStyle = German; SET bytea_output = escape`)
			return err
		}
	})
	assert.Equal(t, event, waybilltest.RequireAppended(t, styled, schema, itemAdded, key))

	messages := waybilltest.Drain(t, pool, schema, consumer)
	assert.Len(t, messages, 2)
	assert.Equal(t, []string{"teapot"}, items())
	assert.Empty(t, waybilltest.Drain(t, pool, schema, consumer))
}

func TestAKeyMayLeaveItsTenantToTheWriter(t *testing.T) {
	t.Parallel()
	pool, schema, consumer, items := setUp(t)
	noTenant := envelope.Key{Aggregate: "order-1"}
	appendAsDefaultTenant(t, pool, schema, itemAdded.New(noTenant, "teapot"))
	assert.Equal(t, "acme", waybilltest.RequireAppended(t, pool, schema, itemAdded, noTenant).TenantID)
	assert.Empty(t, waybilltest.Appended(t, pool, schema, itemAdded, envelope.Key{Tenant: "other", Aggregate: "order-1"}))

	waybilltest.Deliver(t, consumer, waybilltest.Event(t, 1, itemAdded.New(noTenant, "cup")))
	assert.Equal(t, []string{"cup"}, items())
}

func appendAsDefaultTenant(t *testing.T, pool *pgxpool.Pool, schema string, draft envelope.Draft) {
	writer, err := outbox.NewWriter(outbox.WriterConfig{Source: "shop", Schema: schema, DefaultTenant: "acme"})
	require.NoError(t, err)
	require.NoError(t, pgx.BeginFunc(t.Context(), pool, func(tx pgx.Tx) error {
		_, err := writer.Append(t.Context(), tx, draft)
		return err
	}))
}

type logging struct {
	testing.TB
	lines []string
}

func (l *logging) Logf(format string, args ...any) {
	l.lines = append(l.lines, fmt.Sprintf(format, args...))
}

func TestTheLogSaysWhyAnEventWasNotApplied(t *testing.T) {
	t.Parallel()
	pool, schema, consumer, _ := setUp(t)
	pgtest.Exec(t, pool, `DROP TABLE `+schema+`.items`)
	appendAsDefaultTenant(t, pool, schema, itemAdded.New(key, "teapot"))

	log := &logging{TB: t}
	waybilltest.Drain(log, pool, schema, consumer)
	waybilltest.Deliver(log, consumer, waybilltest.Event(t, 2, itemAdded.New(key, "cup")))

	require.Len(t, log.lines, 2)
	assert.Regexp(t, `shop/orders/acme/order-1 1 is retrying: shipping: .*items" does not exist`, log.lines[0])
	assert.Contains(t, log.lines[1], "order-1 2 is quarantined: An earlier event")
}

type panicking struct{ testing.TB }

func (panicking) Fatalf(format string, args ...any) { panic(fmt.Sprintf(format, args...)) }

func TestRequireAppendedStopsTheTest(t *testing.T) {
	t.Parallel()
	pool, schema, _, _ := setUp(t)
	assert.PanicsWithValue(t, `waybilltest: want one ItemAdded v1 for tenant "acme" and aggregate "order-1", found 0`, func() {
		waybilltest.RequireAppended(panicking{t}, pool, schema, itemAdded, key)
	})
}
