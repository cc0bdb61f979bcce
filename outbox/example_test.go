package outbox_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

type OrderAcceptedV1 struct {
	Parcels int `json:"parcels"`
}

var OrderAccepted = envelope.Define[OrderAcceptedV1]("orders", "OrderAccepted", 1)

var order = envelope.Key{Tenant: "tn-a", Aggregate: "ord-701"}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

// orderService returns an empty database with an orders table and an outbox.
func orderService(ctx context.Context) (pool *pgxpool.Pool, writer *outbox.Writer, done func()) {
	dsn, drop := pgtest.NewDatabase()
	pool, err := pgxpool.New(ctx, dsn)
	check(err)
	_, err = pool.Exec(ctx, `CREATE TABLE orders (id text PRIMARY KEY)`)
	check(err)
	check(outbox.Migrate(ctx, pool, outbox.DefaultSchema))
	writer, err = outbox.NewWriter(outbox.WriterConfig{Source: "order-service"})
	check(err)
	return pool, writer, func() {
		pool.Close()
		drop()
	}
}

func Example() {
	ctx := context.Background()
	pool, writer, done := orderService(ctx)
	defer done()

	check(pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, `INSERT INTO orders VALUES ($1)`, order.Aggregate); err != nil {
			return err
		}
		_, err := writer.Append(ctx, tx, OrderAccepted.New(order, OrderAcceptedV1{Parcels: 2}))
		return err
	}))

	broker := membus.New()
	relay, err := outbox.NewRelay(pool, broker, outbox.RelayConfig{})
	check(err)
	check(relay.Drain(ctx)) // a service calls relay.Run instead

	for _, message := range broker.Messages("orders") {
		fmt.Println(message.Key, message.Headers["ce_aggregatesequence"], string(message.Body))
	}
	// Output: tn-a/ord-701 1 {"parcels":2}
}

// The order and its event take one round trip. With an event ID of the
// caller's, a request whose answer was lost can be repeated.
func ExampleWriter_Queue() {
	ctx := context.Background()
	pool, writer, done := orderService(ctx)
	defer done()

	for range 2 {
		event := OrderAccepted.New(order, OrderAcceptedV1{Parcels: 2})
		event.EventID = "evt-701"
		batch := &pgx.Batch{}
		check(writer.Queue(ctx, batch, event))
		batch.Queue(`INSERT INTO orders VALUES ($1)`, order.Aggregate)
		err := pool.SendBatch(ctx, batch).Close()
		fmt.Println("stored:", err == nil, "repeat:", errors.Is(err, outbox.ErrDuplicateEvent))
	}
	// Output:
	// stored: true repeat: false
	// stored: false repeat: true
}

func ExampleWriter_AppendSQL() {
	ctx := context.Background()
	pool, writer, done := orderService(ctx)
	defer done()
	db := stdlib.OpenDBFromPool(pool)
	defer db.Close()

	tx, err := db.BeginTx(ctx, nil)
	check(err)
	stored, err := writer.AppendSQL(ctx, tx, OrderAccepted.New(order, OrderAcceptedV1{Parcels: 2}))
	check(err)
	check(tx.Commit())
	fmt.Println(stored[0].Stream(), stored[0].AggregateSequence)
	// Output: order-service/orders/tn-a/ord-701 1
}

func ExampleSequenceError() {
	ctx := context.Background()
	pool, writer, done := orderService(ctx)
	defer done()

	event := OrderAccepted.New(order, OrderAcceptedV1{Parcels: 2})
	event.ExpectedSequence = 3
	err := pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		_, err := writer.Append(ctx, tx, event)
		return err
	})
	if wrong, ok := errors.AsType[*outbox.SequenceError](err); ok {
		fmt.Println("expected", wrong.Expected, "but the next is", wrong.Next)
	}
	// Output: expected 3 but the next is 1
}

func ExampleAdmin_Publications() {
	ctx := context.Background()
	pool, writer, done := orderService(ctx)
	defer done()
	batch := &pgx.Batch{}
	check(writer.Queue(ctx, batch, OrderAccepted.New(order, OrderAcceptedV1{Parcels: 2})))
	check(pool.SendBatch(ctx, batch).Close())
	relay, err := outbox.NewRelay(pool, membus.New(), outbox.RelayConfig{})
	check(err)
	check(relay.Drain(ctx))

	admin, err := outbox.NewAdmin(pool, deadletter.Config{
		Authorizer: func(_ context.Context, actor string, action deadletter.Action, tenant string) bool {
			return actor == "support" && action == deadletter.ActionRead && tenant == "tn-a"
		},
	})
	check(err)
	for evidence, err := range admin.Publications(ctx, "support", order) {
		check(err)
		fmt.Println(evidence.Event.EventType, evidence.State, "as", evidence.BrokerMessageID)
	}
	// Output: OrderAccepted published as orders/0
}
