// Package notification is ParcelFlow's Notification service. An e-mail cannot be rolled back, so it works in two
// steps: a transaction records the confirmation and asks for its send, and a repeatable step calls the provider.
package notification

import (
	"context"
	_ "embed"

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
const Consumer = "notification-v1"

// sendRequested never leaves this service.
var sendRequested = envelope.Define[sendRequestedV1]("sends", "SendRequested", 1)

type sendRequestedV1 struct {
	NotificationID string `json:"notificationId"`
	To             string `json:"to"`
}

// Provider sends e-mail from a tenant's own account. Called again with the same key, it sends nothing and returns the
// first message's ID.
type Provider interface {
	Send(ctx context.Context, tenant, idempotencyKey, to, text string) (messageID string, err error)
}

//go:embed schema.sql
var schema string

// Service is the Notification service.
type Service struct {
	pool     *pgxpool.Pool
	writer   *outbox.Writer
	provider Provider
}

// Open creates the tables that are missing, and returns the service.
func Open(ctx context.Context, pool *pgxpool.Pool, provider Provider) (*Service, error) {
	if _, err := pool.Exec(ctx, schema); err != nil {
		return nil, err
	}
	if err := inbox.Migrate(ctx, pool, inbox.DefaultSchema); err != nil {
		return nil, err
	}
	if err := outbox.Migrate(ctx, pool, outbox.DefaultSchema); err != nil {
		return nil, err
	}
	writer, err := outbox.NewWriter(outbox.WriterConfig{Source: "notification-service"})
	if err != nil {
		return nil, err
	}
	return &Service{pool: pool, writer: writer, provider: provider}, nil
}

// Run records and sends confirmations until ctx ends.
func (s *Service) Run(ctx context.Context, subscriber bus.Subscriber) error {
	consumer, err := inbox.NewConsumer(s.pool, inbox.Config{Name: Consumer})
	if err != nil {
		return err
	}
	inbox.Handle(consumer, events.OrderAccepted, s.record)
	inbox.Upcast(consumer, events.ExpressOrderAccepted, events.OrderAccepted, func(v2 events.OrderAcceptedV2) (events.OrderAcceptedV1, error) {
		return v2.OrderAcceptedV1, nil
	})
	inbox.Ignore(consumer, events.Orders, events.OrderCancelled.Type())

	sender, err := inbox.NewConsumer(s.pool, inbox.Config{Name: "notification-sender-v1"})
	if err != nil {
		return err
	}
	inbox.HandleExternal(sender, sendRequested, s.send)
	direct := inbox.NewDirect(sender)
	relay, err := outbox.NewRelay(s.pool, direct, outbox.RelayConfig{})
	if err != nil {
		return err
	}

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return consumer.Run(ctx, subscriber) })
	group.Go(func() error { return relay.Run(ctx) })
	group.Go(func() error { return sender.Run(ctx, direct) })
	return group.Wait()
}

func (s *Service) record(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[events.OrderAcceptedV1]) error {
	request := sendRequestedV1{To: e.Data.Email}
	err := tx.QueryRow(ctx, `INSERT INTO notifications (tenant, order_id, template, trace_id) VALUES ($1, $2, 'confirmation', $3) RETURNING id`,
		e.TenantID, e.AggregateID, trace.SpanContextFromContext(ctx).TraceID().String()).Scan(&request.NotificationID)
	if err != nil {
		return err
	}
	_, err = s.writer.Append(ctx, tx, sendRequested.New(envelope.Key{Tenant: e.TenantID, Aggregate: e.AggregateID}, request))
	return err
}

// send may run again after a crash or a failure. Its key is made from the event's ID, and so stays the same.
func (s *Service) send(ctx context.Context, key string, e envelope.DomainEvent[sendRequestedV1]) error {
	messageID, err := s.provider.Send(ctx, e.TenantID, key, e.Data.To, "We have your order "+e.AggregateID+".")
	if err != nil {
		return err
	}
	_, err = s.pool.Exec(ctx, `UPDATE notifications SET provider_message_id = $2 WHERE id = $1`, e.Data.NotificationID, messageID)
	return err
}
