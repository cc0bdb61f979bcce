package migrating_test

import (
	"context"
	"encoding/json"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/components/forwarder"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/pgtest"
)

// legacy is an outbox that a service starts from.
type legacy interface {
	// install creates its tables, and returns its sender.
	install(t *testing.T, pool *pgxpool.Pool, broker message.Publisher) (run func(context.Context) error)
	publish(ctx context.Context, tx pgx.Tx, topic string, order OrderAccepted) error
	// unsent is a query for the number of messages that the sender has yet to send.
	unsent() string
	// identify is how its consumers find a message's ID and type.
	identify(msg *message.Message) (id, name string)
	codec(throughAdapter bool) envelope.Codec
}

// stuttering loses the answer to every third publish, so that senders repeat themselves.
type stuttering struct {
	message.Publisher
	calls atomic.Int64
}

func (s *stuttering) Publish(topic string, messages ...*message.Message) error {
	err := s.Publisher.Publish(topic, messages...)
	if s.calls.Add(1)%3 == 0 {
		return errors.New("no answer")
	}
	return err
}

// Close leaves the publisher to its owner.
func (*stuttering) Close() error { return nil }

// watermillForwarder is Watermill's outbox: watermill-sql, the forwarder, and CQRS messages.
type watermillForwarder struct{}

var marshaler = cqrs.JSONMarshaler{GenerateName: cqrs.StructName}

func (watermillForwarder) install(t *testing.T, pool *pgxpool.Pool, broker message.Publisher) func(context.Context) error {
	subscriber, err := sql.NewSubscriber(sql.BeginnerFromPgx(pool), sql.SubscriberConfig{
		SchemaAdapter: sql.DefaultPostgreSQLSchema{}, OffsetsAdapter: sql.DefaultPostgreSQLOffsetsAdapter{},
		PollInterval: 20 * time.Millisecond, ResendInterval: time.Millisecond,
	}, nil)
	require.NoError(t, err)
	require.NoError(t, subscriber.SubscribeInitialize("forwarder_topic"))
	sender, err := forwarder.NewForwarder(subscriber, broker, watermill.NopLogger{}, forwarder.Config{})
	require.NoError(t, err)
	return sender.Run
}

func (watermillForwarder) publish(ctx context.Context, tx pgx.Tx, topic string, order OrderAccepted) error {
	msg, err := marshaler.Marshal(order)
	if err != nil {
		return err
	}
	msg.SetContext(ctx)
	msg.Metadata.Set("org", order.Org)
	msg.Metadata.Set("order_id", order.OrderID)
	middleware.SetCorrelationID(order.correlation(), msg)
	table, err := sql.NewPublisher(sql.TxFromPgx(tx), sql.PublisherConfig{SchemaAdapter: sql.DefaultPostgreSQLSchema{}}, nil)
	if err != nil {
		return err
	}
	return forwarder.NewPublisher(table, forwarder.PublisherConfig{}).Publish(topic, msg)
}

func (watermillForwarder) unsent() string {
	return `
		SELECT count(*) FROM watermill_forwarder_topic AS m
		WHERE NOT EXISTS (
			SELECT FROM watermill_offsets_forwarder_topic AS o
			WHERE (o.last_processed_transaction_id, o.offset_acked) >= (m.transaction_id, m."offset"))
	`
}

func (watermillForwarder) identify(msg *message.Message) (id, name string) {
	return msg.UUID, marshaler.NameFromMessage(msg)
}

func (watermillForwarder) codec(throughAdapter bool) envelope.Codec {
	codec := envelope.Watermill{Source: "order-service", TenantKey: "org", AggregateKey: "order_id", ThroughAdapter: true}
	if !throughAdapter {
		codec.ThroughAdapter = false
	}
	return codec
}

// handWritten is a table and a loop that polls it. Watermill only carries its bytes.
type handWritten struct{}

func (handWritten) install(t *testing.T, pool *pgxpool.Pool, broker message.Publisher) func(context.Context) error {
	pgtest.Exec(t, pool, `CREATE TABLE old_outbox (n serial, id uuid DEFAULT gen_random_uuid(), topic text, payload jsonb, sent bool DEFAULT false)`)
	sendOne := func(ctx context.Context) error {
		var id, topic string
		var payload []byte
		var order OrderAccepted
		row := pool.QueryRow(ctx, `SELECT id::text, topic, payload, payload FROM old_outbox WHERE NOT sent ORDER BY n LIMIT 1`)
		if err := row.Scan(&id, &topic, &payload, &order); err != nil {
			return err
		}
		msg := message.NewMessage(watermill.NewUUID(), payload)
		msg.Metadata = message.Metadata{"x-id": id, "x-type": "OrderAccepted", "x-org": order.Org, "x-order": order.OrderID, "correlation_id": order.correlation()}
		if err := broker.Publish(topic, msg); err != nil {
			return err
		}
		_, err := pool.Exec(ctx, `UPDATE old_outbox SET sent = true WHERE id = $1`, id)
		return err
	}
	return func(ctx context.Context) error {
		for ctx.Err() == nil {
			if sendOne(ctx) != nil {
				time.Sleep(10 * time.Millisecond)
			}
		}
		return nil
	}
}

func (handWritten) publish(ctx context.Context, tx pgx.Tx, topic string, order OrderAccepted) error {
	payload, err := json.Marshal(order)
	if err == nil {
		_, err = tx.Exec(ctx, `INSERT INTO old_outbox (topic, payload) VALUES ($1, $2)`, topic, payload)
	}
	return err
}

func (handWritten) unsent() string { return `SELECT count(*) FROM old_outbox WHERE NOT sent` }

func (handWritten) identify(msg *message.Message) (id, name string) {
	return msg.Metadata.Get("x-id"), msg.Metadata.Get("x-type")
}

func (handWritten) codec(bool) envelope.Codec { return oldFormat{} }

// oldFormat reads the old messages and the new, and writes what both kinds of consumer read.
type oldFormat struct{ envelope.CloudEvents }

func (c oldFormat) Encode(e envelope.Event) (bus.Message, error) {
	m, err := c.CloudEvents.Encode(e)
	if err == nil {
		m.Headers["x-id"], m.Headers["x-type"] = e.EventID, e.EventType
		m.Headers["x-org"], m.Headers["x-order"] = e.TenantID, e.AggregateID
		m.Headers["correlation_id"] = e.CorrelationID
	}
	return m, err
}

func (c oldFormat) Decode(m bus.Message) (envelope.Event, error) {
	if m.Headers["ce_id"] != "" {
		return c.CloudEvents.Decode(m)
	}
	return envelope.Event{
		EventID: m.Headers["x-id"], EventType: m.Headers["x-type"], EventVersion: 1,
		Source: "order-service", Topic: m.Topic, TenantID: m.Headers["x-org"], AggregateID: m.Headers["x-order"],
		CorrelationID: m.Headers["correlation_id"], Data: m.Body,
	}, nil
}
