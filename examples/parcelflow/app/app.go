// Package app puts ParcelFlow's three services in one process, for the demo and the tests. In production each would
// be a program of its own: they share no table, and meet only at the broker.
package app

import (
	"context"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/examples/parcelflow/events"
	"github.com/parcelflow/waybill/examples/parcelflow/fulfillment"
	"github.com/parcelflow/waybill/examples/parcelflow/notification"
	"github.com/parcelflow/waybill/examples/parcelflow/order"
)

// Topics returns the topics that the broker must have, and the groups that read each.
func Topics() map[string][]string {
	return map[string][]string{
		events.Orders:       {fulfillment.Consumer, notification.Consumer},
		events.Fulfillments: {order.Consumer},
	}
}

// Databases has one database for each service.
type Databases struct{ Order, Fulfillment, Notification *pgxpool.Pool }

// App is the three services.
type App struct {
	DB           Databases
	Order        *order.Service
	Fulfillment  *fulfillment.Service
	Notification *notification.Service
}

// Open migrates the databases. Orders can then be placed, and their events wait for [App.Run].
func Open(ctx context.Context, db Databases, provider notification.Provider) (*App, error) {
	a := &App{DB: db}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() (err error) { a.Order, err = order.Open(ctx, db.Order); return err })
	group.Go(func() (err error) { a.Fulfillment, err = fulfillment.Open(ctx, db.Fulfillment); return err })
	group.Go(func() (err error) {
		a.Notification, err = notification.Open(ctx, db.Notification, provider)
		return err
	})
	if err := group.Wait(); err != nil {
		return nil, err
	}
	return a, nil
}

// Run runs every relay and consumer, on any broker, until ctx ends.
func (a *App) Run(ctx context.Context, publisher bus.Publisher, subscriber bus.Subscriber) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return a.Order.Run(ctx, publisher, subscriber) })
	group.Go(func() error { return a.Fulfillment.Run(ctx, publisher, subscriber) })
	group.Go(func() error { return a.Notification.Run(ctx, subscriber) })
	return group.Wait()
}
