// Package fulfillment is ParcelFlow's Fulfillment service. One transaction holds the receipt for an order's event,
// the job that it starts, and the event that says so.
package fulfillment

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

// Consumer is the name under which the service reads orders.
const Consumer = "fulfillment-v1"

//go:embed schema.sql
var schema string

// Service is the Fulfillment service.
type Service struct {
	// BeforeExpress makes Run act as the release that knew only version 1 of OrderAccepted.
	BeforeExpress bool

	pool   *pgxpool.Pool
	writer *outbox.Writer
}

// Open creates the tables that are missing, and returns the service.
func Open(ctx context.Context, pool *pgxpool.Pool) (*Service, error) {
	if _, err := pool.Exec(ctx, schema); err != nil {
		return nil, err
	}
	if err := inbox.Migrate(ctx, pool, inbox.DefaultSchema); err != nil {
		return nil, err
	}
	if err := outbox.Migrate(ctx, pool, outbox.DefaultSchema); err != nil {
		return nil, err
	}
	writer, err := outbox.NewWriter(outbox.WriterConfig{Source: "fulfillment-service"})
	if err != nil {
		return nil, err
	}
	return &Service{pool: pool, writer: writer}, nil
}

// Run consumes orders and publishes the service's own events until ctx ends.
func (s *Service) Run(ctx context.Context, publisher bus.Publisher, subscriber bus.Subscriber) error {
	consumer, err := inbox.NewConsumer(s.pool, inbox.Config{Name: Consumer})
	if err != nil {
		return err
	}
	if s.BeforeExpress {
		inbox.Handle(consumer, events.OrderAccepted, func(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[events.OrderAcceptedV1]) error {
			return s.start(ctx, tx, envelope.DomainEvent[events.OrderAcceptedV2]{Header: e.Header, Data: events.OrderAcceptedV2{OrderAcceptedV1: e.Data}})
		})
	} else {
		inbox.Handle(consumer, events.ExpressOrderAccepted, s.start)
		inbox.Upcast(consumer, events.OrderAccepted, events.ExpressOrderAccepted, func(v1 events.OrderAcceptedV1) (events.OrderAcceptedV2, error) {
			return events.OrderAcceptedV2{OrderAcceptedV1: v1}, nil
		})
	}
	inbox.Handle(consumer, events.OrderCancelled, cancel)

	relay, err := outbox.NewRelay(s.pool, publisher, outbox.RelayConfig{})
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return consumer.Run(ctx, subscriber) })
	group.Go(func() error { return relay.Run(ctx) })
	return group.Wait()
}

// OpenDepot lets the service ship to another country.
func (s *Service) OpenDepot(ctx context.Context, country string) error {
	_, err := s.pool.Exec(ctx, `INSERT INTO depots VALUES ($1) ON CONFLICT DO NOTHING`, country)
	return err
}

// start needs no check for a repeat: the inbox commits it once for each event.
func (s *Service) start(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[events.OrderAcceptedV2]) error {
	var id string
	err := tx.QueryRow(ctx, `
		INSERT INTO jobs (tenant, order_id, depot, express, trace_id)
		SELECT $1, $2, country, $4, $5 FROM depots WHERE country = $3
		RETURNING id`,
		e.TenantID, e.AggregateID, e.Data.Country, e.Data.Express, trace.SpanContextFromContext(ctx).TraceID().String()).Scan(&id)
	if errors.Is(err, pgx.ErrNoRows) {
		return inbox.Permanent(fmt.Errorf("no depot serves %s: open one, then replay", e.Data.Country))
	}
	if err != nil {
		return err
	}
	key := envelope.Key{Tenant: e.TenantID, Aggregate: e.AggregateID}
	_, err = s.writer.Append(ctx, tx, events.FulfillmentStarted.New(key, events.FulfillmentStartedV1{FulfillmentID: id}))
	return err
}

// cancel never runs before start, since an order's events are applied in order.
func cancel(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[events.OrderCancelledV1]) error {
	_, err := tx.Exec(ctx, `UPDATE jobs SET state = 'cancelled' WHERE tenant = $1 AND order_id = $2 AND state = 'started'`, e.TenantID, e.AggregateID)
	return err
}
