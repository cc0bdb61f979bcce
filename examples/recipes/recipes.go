// Package recipes holds short pieces of code to copy into a service. Its tests
// run each of them, and docs/recipes.md explains them.
package recipes

import (
	"context"
	"database/sql"
	"errors"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/outbox"
)

// Order is the data of every event here.
type Order struct {
	Item string `json:"item"`
}

// OrderPlaced is validated on append and on consume.
var OrderPlaced = envelope.Define[Order]("orders", "OrderPlaced", 1).WithValidation(func(o Order) error {
	if o.Item == "" {
		return errors.New("an order needs an item")
	}
	return nil
})

// ParcelPacked follows OrderPlaced.
var ParcelPacked = envelope.Define[Order]("parcels", "ParcelPacked", 1)

// Chain answers each event with another, in the handler's transaction.
func Chain(consumer *inbox.Consumer, writer *outbox.Writer) {
	inbox.Handle(consumer, OrderPlaced, func(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[Order]) error {
		key := envelope.Key{Tenant: e.TenantID, Aggregate: e.AggregateID}
		_, err := writer.Append(ctx, tx, ParcelPacked.New(key, e.Data))
		return err
	})
}

// SetTenant is middleware that tells row-level security whose event this is.
func SetTenant(ctx context.Context, tx pgx.Tx, e envelope.Header, next func(context.Context) error) error {
	if _, err := tx.Exec(ctx, `SELECT set_config('app.tenant', $1, true)`, e.TenantID); err != nil {
		return err
	}
	return next(ctx)
}

// PlaceOrder appends on database/sql.
func PlaceOrder(ctx context.Context, db *sql.DB, writer *outbox.Writer, key envelope.Key, order Order) error {
	tx, err := db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }()
	if _, err := tx.ExecContext(ctx, `INSERT INTO orders (item) VALUES ($1)`, order.Item); err != nil {
		return err
	}
	if _, err := writer.AppendSQL(ctx, tx, OrderPlaced.New(key, order)); err != nil {
		return err
	}
	return tx.Commit()
}

// ShipOrders handles on database/sql.
func ShipOrders(consumer *inbox.Consumer) {
	inbox.HandleSQL(consumer, OrderPlaced, func(ctx context.Context, tx *sql.Tx, e envelope.DomainEvent[Order]) error {
		_, err := tx.ExecContext(ctx, `INSERT INTO parcels (item) VALUES ($1)`, e.Data.Item)
		return err
	})
}
