// Quickstart is a whole producer and consumer on one database, with no broker:
//
//	DATABASE_URL=postgres://localhost/shop go run ./examples/quickstart
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/outbox"
)

type order struct {
	Item string `json:"item"`
}

var orderPlaced = envelope.Define[order]("orders", "OrderPlaced", 1) // topic, type, version

func main() {
	ctx := context.Background()
	pool := must(pgxpool.New(ctx, os.Getenv("DATABASE_URL")))
	defer pool.Close()
	check(outbox.Migrate(ctx, pool, outbox.DefaultSchema))
	check(inbox.Migrate(ctx, pool, inbox.DefaultSchema))
	must(pool.Exec(ctx, `CREATE TABLE IF NOT EXISTS orders (item text); CREATE TABLE IF NOT EXISTS parcels (item text)`))

	// The order and its event commit together, or not at all.
	writer := must(outbox.NewWriter(outbox.WriterConfig{Source: "shop"}))
	check(pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		must(tx.Exec(ctx, `INSERT INTO orders VALUES ('teapot')`))
		_, err := writer.Append(ctx, tx, orderPlaced.New(envelope.Key{Tenant: "acme", Aggregate: "order-1"}, order{Item: "teapot"}))
		return err
	}))

	// What the handler writes commits once, however often the event arrives.
	consumer := must(inbox.NewConsumer(pool, inbox.Config{Name: "shipping"}))
	inbox.Handle(consumer, orderPlaced, func(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[order]) error {
		fmt.Println("shipping a", e.Data.Item, "for", e.AggregateID)
		_, err := tx.Exec(ctx, `INSERT INTO parcels VALUES ($1)`, e.Data.Item)
		return err
	})

	// A broker can replace NewDirect later. A service calls Run in place of Drain.
	relay := must(outbox.NewRelay(pool, inbox.NewDirect(consumer), outbox.RelayConfig{}))
	check(relay.Drain(ctx))
	check(consumer.Drain(ctx))
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
