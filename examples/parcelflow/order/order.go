// Package order is ParcelFlow's Order service. It commits each order together with its event, and follows the
// order's progress.
package order

import (
	"context"
	_ "embed"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"go.opentelemetry.io/otel/trace"
	"golang.org/x/sync/errgroup"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/examples/parcelflow/events"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/outbox"
)

// Consumer is the name under which the service reads Fulfillment's events.
const Consumer = "order-progress-v1"

// The states of an order, which only move forward.
const (
	Accepted           = "accepted"
	FulfillmentStarted = "fulfillment_started"
	Cancelled          = "cancelled"
)

var (
	errNotFound = errors.New("no such order")
	errConflict = errors.New("this Idempotency-Key was used for another order")
)

// Order is an order as its tenant sees it.
type Order struct {
	ID            string  `json:"id"`
	Tenant        string  `json:"tenantId"`
	Actor         string  `json:"actor"`
	State         string  `json:"state"`
	Request       Request `json:"request"`
	FulfillmentID string  `json:"fulfillmentId,omitzero"`
	TraceID       string  `json:"traceId"`
}

const columns = `id, tenant, actor, state, request, fulfillment_id, trace_id`

//go:embed schema.sql
var schema string

// Service is the Order service.
type Service struct {
	pool   *pgxpool.Pool
	writer *outbox.Writer
}

// Open creates the tables that are missing, and returns the service.
func Open(ctx context.Context, pool *pgxpool.Pool) (*Service, error) {
	if _, err := pool.Exec(ctx, schema); err != nil {
		return nil, err
	}
	if err := outbox.Migrate(ctx, pool, outbox.DefaultSchema); err != nil {
		return nil, err
	}
	if err := inbox.Migrate(ctx, pool, inbox.DefaultSchema); err != nil {
		return nil, err
	}
	writer, err := outbox.NewWriter(outbox.WriterConfig{Source: "order-service"})
	if err != nil {
		return nil, err
	}
	return &Service{pool: pool, writer: writer}, nil
}

// Run publishes the service's events and consumes Fulfillment's until ctx ends.
func (s *Service) Run(ctx context.Context, publisher bus.Publisher, subscriber bus.Subscriber) error {
	relay, err := outbox.NewRelay(s.pool, publisher, outbox.RelayConfig{})
	if err != nil {
		return err
	}
	consumer, err := inbox.NewConsumer(s.pool, inbox.Config{Name: Consumer})
	if err != nil {
		return err
	}
	inbox.HandleQueued(consumer, events.FulfillmentStarted, recordProgress)

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return relay.Run(ctx) })
	group.Go(func() error { return consumer.Run(ctx, subscriber) })
	return group.Wait()
}

// place accepts an order, or returns the one that key was first used for.
func (s *Service) place(ctx context.Context, caller Caller, key string, request Request) (order Order, created bool, err error) {
	first := func() (Order, error) {
		order, err := one(s.pool.Query(ctx, `SELECT `+columns+` FROM orders WHERE tenant = $1 AND idempotency_key = $2`, caller.Tenant, key))
		if err == nil && order.Request != request {
			return Order{}, errConflict
		}
		return order, err
	}
	if order, err = first(); !errors.Is(err, errNotFound) {
		return order, false, err
	}

	// Outside calls come before the transaction, and take the key so that they are safe to repeat.
	reservation, err := reserveFakeInventory(caller.Tenant, key, request)
	if err != nil {
		return Order{}, false, err
	}
	payment := authorizeFakePayment(caller.Tenant, key)

	err = pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) error {
		order, err = one(tx.Query(ctx, `
			INSERT INTO orders (id, tenant, idempotency_key, request, actor, reservation_id, payment_id, trace_id)
			VALUES ('ord-' || nextval('order_numbers'), $1, $2, $3, $4, $5, $6, $7)
			ON CONFLICT (tenant, idempotency_key) DO NOTHING
			RETURNING `+columns,
			caller.Tenant, key, request, caller.Actor, reservation, payment, trace.SpanContextFromContext(ctx).TraceID().String()))
		if err != nil {
			return err
		}
		_, err = s.writer.Append(ctx, tx, acceptance(order))
		return err
	})
	if errors.Is(err, errNotFound) { // A request with the same key got in first.
		order, err = first()
		return order, false, err
	}
	return order, err == nil, err
}

func acceptance(order Order) envelope.Draft {
	key := envelope.Key{Tenant: order.Tenant, Aggregate: order.ID}
	request := order.Request
	data := events.OrderAcceptedV1{SKU: request.SKU, Quantity: request.Quantity, Country: request.Country, Email: request.Email}
	draft := events.OrderAccepted.New(key, data)
	if request.Express {
		draft = events.ExpressOrderAccepted.New(key, events.OrderAcceptedV2{OrderAcceptedV1: data, Express: true})
	}
	// evt-701 is easy to follow in a demo. Leave the ID out to get a UUID.
	draft.EventID = fmt.Sprint("evt-", order.ID[len("ord-"):])
	return draft
}

// cancel withdraws an order. Only the request that changes the row makes an event.
func (s *Service) cancel(ctx context.Context, caller Caller, id string) (Order, error) {
	err := pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) error {
		updated, err := tx.Exec(ctx, `UPDATE orders SET state = 'cancelled' WHERE tenant = $1 AND id = $2 AND state <> 'cancelled'`, caller.Tenant, id)
		if err != nil || updated.RowsAffected() == 0 {
			return err
		}
		key := envelope.Key{Tenant: caller.Tenant, Aggregate: id}
		_, err = s.writer.Append(ctx, tx, events.OrderCancelled.New(key, events.OrderCancelledV1{Actor: caller.Actor}))
		return err
	})
	if err != nil {
		return Order{}, err
	}
	return s.get(ctx, caller, id)
}

func (s *Service) get(ctx context.Context, caller Caller, id string) (Order, error) {
	return one(s.pool.Query(ctx, `SELECT `+columns+` FROM orders WHERE tenant = $1 AND id = $2`, caller.Tenant, id))
}

func recordProgress(_ context.Context, batch *pgx.Batch, e envelope.DomainEvent[events.FulfillmentStartedV1]) error {
	batch.Queue(`
		UPDATE orders SET fulfillment_id = $3, state = CASE state WHEN 'accepted' THEN 'fulfillment_started' ELSE state END
		WHERE tenant = $1 AND id = $2`, e.TenantID, e.AggregateID, e.Data.FulfillmentID)
	return nil
}

func one(rows pgx.Rows, err error) (Order, error) {
	if err != nil {
		return Order{}, err
	}
	order, err := pgx.CollectOneRow(rows, pgx.RowToStructByPos[Order])
	if errors.Is(err, pgx.ErrNoRows) {
		return Order{}, errNotFound
	}
	return order, err
}
