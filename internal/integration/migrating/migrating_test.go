// Package migrating_test follows docs/migrating.md step by step, on PostgreSQL and Apache Kafka.
package migrating_test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/adapters/kafka"
	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/integration/servers"
	"github.com/parcelflow/waybill/internal/kafkatest"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

func TestMain(m *testing.M) { pgtest.Main(m, saramaMetrics) }

// OrderAccepted is the data of the event, before and after the move.
type OrderAccepted struct {
	Org     string `json:"org"`
	OrderID string `json:"orderId"`
	// N numbers the business changes of the whole test.
	N int `json:"n"`
}

func (o OrderAccepted) correlation() string { return fmt.Sprint("cart-", o.N) }

// firstTime reports whether the event is new to the old handler's table, and notes it there.
func firstTime(ctx context.Context, tx pgx.Tx, eventID string) (bool, error) {
	tag, err := tx.Exec(ctx, `INSERT INTO processed_messages (id) VALUES ($1) ON CONFLICT DO NOTHING`, eventID)
	return tag.RowsAffected() == 1, err
}

func ship(ctx context.Context, tx pgx.Tx, order OrderAccepted) error {
	_, err := tx.Exec(ctx, `INSERT INTO shipments (n, order_id) VALUES ($1, $2)`, order.N, order.OrderID)
	return err
}

func TestTheGuide(t *testing.T) {
	t.Parallel()
	broker := servers.NewKafka(t, servers.KafkaConfig{})
	for topic, old := range map[string]legacy{"forwarder": watermillForwarder{}, "hand-written": handWritten{}} {
		t.Run(topic, func(t *testing.T) {
			t.Parallel()
			followTheGuide(t, newSystem(t, broker, topic, old))
		})
	}
}

func followTheGuide(t *testing.T, s *system) {
	ctx, old := t.Context(), s.old
	accepted := envelope.Define[OrderAccepted](s.topic, "OrderAccepted", 1)
	publishOld := func(ctx context.Context, tx pgx.Tx, order OrderAccepted) error {
		return old.publish(ctx, tx, s.topic, order)
	}
	receipts := func(consumer string) int {
		return pgtest.Value[int](t, s.consumerDB, `SELECT count(*) FROM waybill.receipts WHERE consumer = $1`, consumer)
	}
	startConsumer := func(codec envelope.Codec, subscriber bus.Subscriber, name string, guard bool) (stop func()) {
		consumer, err := inbox.NewConsumer(s.consumerDB, inbox.Config{Name: name, Codec: codec})
		require.NoError(t, err)
		if guard {
			inbox.Handle(consumer, accepted, func(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[OrderAccepted]) error {
				if first, err := firstTime(ctx, tx, e.EventID); err != nil || !first {
					return err
				}
				return ship(ctx, tx, e.Data)
			})
		} else {
			inbox.Handle(consumer, accepted, func(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[OrderAccepted]) error {
				return ship(ctx, tx, e.Data)
			})
		}
		return pgtest.Go(t, func(ctx context.Context) error { return consumer.Run(ctx, subscriber) })
	}
	startRelay := func(codec envelope.Codec, publisher bus.Publisher) (stop func()) {
		relay, err := outbox.NewRelay(s.producerDB, publisher, outbox.RelayConfig{Codec: codec})
		require.NoError(t, err)
		return pgtest.Go(t, relay.Run)
	}

	t.Log("1. The old handler records what it has applied")
	stopSender := pgtest.Go(t, old.install(t, s.producerDB, &stuttering{Publisher: s.publisher}))
	var hangAfter atomic.Int64
	stopOldConsumer := s.startOldConsumer(s.group, func(ctx context.Context, id string, order OrderAccepted) error {
		err := pgx.BeginFunc(ctx, s.consumerDB, func(tx pgx.Tx) error {
			if first, err := firstTime(ctx, tx, id); err != nil || !first {
				return err
			}
			return ship(ctx, tx, order)
		})
		if int64(order.N) == hangAfter.Load() {
			<-ctx.Done()
			return errors.New("stopped before the acknowledgement")
		}
		return err
	})
	stopBystander := s.startBystander()
	s.place(6, publishOld)
	s.requireEachShippedOnce()

	t.Log("2. Move the consumer, while an applied message is still unacknowledged")
	hangAfter.Store(int64(s.placed) + 2) // the next change rolls back
	s.place(1, publishOld)
	s.requireEachShippedOnce()
	require.NoError(t, inbox.Migrate(ctx, s.consumerDB, inbox.DefaultSchema))
	stopOldConsumer()
	s.place(6, publishOld)
	stopConsumer := startConsumer(old.codec(true), s.adaptedSubscriber(), s.group, true)
	s.requireEachShippedOnce()
	require.Greater(t, receipts(s.group), 6, "Waybill got a message that the old handler had applied")

	t.Log("3. Move the producer, with old and new replicas side by side")
	require.NoError(t, outbox.Migrate(ctx, s.producerDB, outbox.DefaultSchema))
	writer, err := outbox.NewWriter(outbox.WriterConfig{Source: "order-service"})
	require.NoError(t, err)
	appendNew := func(ctx context.Context, tx pgx.Tx, order OrderAccepted) error {
		draft := accepted.New(envelope.Key{Tenant: order.Org, Aggregate: order.OrderID}, order)
		draft.CorrelationID = order.correlation()
		_, err := writer.Append(ctx, tx, draft)
		return err
	}
	var oldOrders []int
	for range 3 {
		s.place(2, appendNew)
		oldOrders = append(oldOrders, s.place(2, publishOld)...)
	}

	t.Log("4. Drain the old outbox, then start the relay")
	pgtest.Eventually(t, func() bool { return pgtest.Value[int](t, s.producerDB, old.unsent()) == 0 })
	stopSender()
	pgtest.Eventually(t, func() bool {
		return pgtest.Value[int](t, s.consumerDB, `SELECT count(*) FROM shipments WHERE n = ANY ($1)`, oldOrders) >= len(oldOrders)
	})
	lastOld := pgtest.Value[int](t, s.consumerDB, `SELECT max(turn) FROM shipments`)
	stopRelay := startRelay(old.codec(true), s.adaptedPublisher())
	s.place(6, appendNew)
	s.requireEachShippedOnce()
	s.requireBystanderSawAll()
	stopBystander()

	t.Log("5. Clean up: first the relay's codec, then the consumer's, then the old table")
	stopRelay()
	native := kafkatest.Connect(t, kafka.Config{Brokers: []string{s.broker.Addr()}})
	startRelay(nil, native)
	s.place(6, appendNew)
	s.requireEachShippedOnce()
	stopConsumer()

	// While the old table is there, even a consumer that reads the whole topic again repeats nothing.
	stopConsumer = startConsumer(old.codec(false), native, s.group+"-replay", true)
	pgtest.Eventually(t, func() bool { return receipts(s.group+"-replay") == len(s.committed()) })
	stopConsumer()
	s.requireEachShippedOnce()

	pgtest.Exec(t, s.consumerDB, `DROP TABLE processed_messages`)
	startConsumer(nil, s.adaptedSubscriber(), s.group, false)
	s.place(6, appendNew)
	s.requireEachShippedOnce()

	assert.Zero(t, pgtest.Value[int](t, s.consumerDB, `
		SELECT count(*) FROM shipments AS a JOIN shipments AS b USING (order_id)
		WHERE a.turn > $1 AND a.turn < b.turn AND a.n > b.n`, lastOld), "appended events that were applied out of order")
	assert.Empty(t, pgtest.Column[string](t, s.consumerDB, `SELECT cause FROM waybill.parked WHERE closed_at IS NULL`))
}
