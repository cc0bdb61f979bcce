package migrating_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/parcelflow/waybill/adapters/watermill"
	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/internal/integration/servers"
	"github.com/parcelflow/waybill/internal/pgtest"
)

// Sarama's metrics start one ticker for the life of the process.
var saramaMetrics = goleak.IgnoreTopFunction("github.com/rcrowley/go-metrics.(*meterArbiter).tick")

// system is a producer and a consumer, each with its database, and a topic between them.
type system struct {
	t                      *testing.T
	old                    legacy
	broker                 *servers.Kafka
	topic, group           string
	producerDB, consumerDB *pgxpool.Pool
	publisher              message.Publisher
	placed                 int
	bystanderSaw           sync.Map // order numbers by message ID
}

var kafkaMarshaler = kafka.NewWithPartitioningMarshaler(watermill.PartitionKey)

func saramaConfig() *sarama.Config {
	config := kafka.DefaultSaramaSyncPublisherConfig()
	config.Version = sarama.V3_6_0_0
	config.Producer.RequiredAcks = sarama.WaitForAll
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	config.Consumer.MaxWaitTime = 50 * time.Millisecond
	config.Consumer.Group.Rebalance.Retry.Backoff = 100 * time.Millisecond
	return config
}

func newSystem(t *testing.T, broker *servers.Kafka, topic string, old legacy) *system {
	s := &system{t: t, old: old, broker: broker, topic: topic, group: "shipping-" + topic}
	require.NoError(t, broker.CreateTopic(t.Context(), topic, 3, nil))
	s.producerDB, s.consumerDB = pgtest.Connect(t, pgtest.Database(t)), pgtest.Connect(t, pgtest.Database(t))
	pgtest.Exec(t, s.producerDB, `CREATE TABLE orders (n int PRIMARY KEY)`)
	pgtest.Exec(t, s.consumerDB, `CREATE TABLE shipments (turn serial, n int, order_id text); CREATE TABLE processed_messages (id text PRIMARY KEY)`)
	var err error
	s.publisher, err = kafka.NewPublisher(kafka.PublisherConfig{Brokers: []string{broker.Addr()}, Marshaler: kafkaMarshaler, OverwriteSaramaConfig: saramaConfig()}, nil)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, s.publisher.Close()) })
	return s
}

func (s *system) subscriber(group string) (message.Subscriber, error) {
	return kafka.NewSubscriber(kafka.SubscriberConfig{
		Brokers: []string{s.broker.Addr()}, Unmarshaler: kafkaMarshaler, OverwriteSaramaConfig: saramaConfig(), ConsumerGroup: group,
	}, nil)
}

func (s *system) adaptedSubscriber() bus.Subscriber {
	subscriber, err := watermill.NewSubscriber(s.subscriber, watermill.SubscriberConfig{})
	require.NoError(s.t, err)
	return subscriber
}

func (s *system) adaptedPublisher() bus.Publisher {
	publisher, err := watermill.NewPublisher(s.publisher, watermill.PublisherConfig{})
	require.NoError(s.t, err)
	return publisher
}

// place rolls one business change back and commits count more, each with its event. It returns their numbers.
func (s *system) place(count int, publish func(context.Context, pgx.Tx, OrderAccepted) error) (committed []int) {
	ctx, errRollBack := s.t.Context(), errors.New("roll back")
	for i := range count + 1 {
		s.placed++
		order := OrderAccepted{Org: fmt.Sprint("tn-", s.placed%2), OrderID: fmt.Sprint("ord-", s.placed%4), N: s.placed}
		err := pgx.BeginFunc(ctx, s.producerDB, func(tx pgx.Tx) error {
			pgtest.Exec(s.t, tx, `INSERT INTO orders VALUES ($1)`, order.N)
			require.NoError(s.t, publish(ctx, tx, order))
			if i == 0 {
				return errRollBack
			}
			return nil
		})
		if !errors.Is(err, errRollBack) {
			require.NoError(s.t, err)
			committed = append(committed, order.N)
		}
	}
	return committed
}

func (s *system) committed() []int {
	return pgtest.Column[int](s.t, s.producerDB, `SELECT n FROM orders ORDER BY n`)
}

func (s *system) requireEachShippedOnce() {
	s.t.Helper()
	want := s.committed()
	pgtest.Eventually(s.t, func() bool {
		return pgtest.Value[int](s.t, s.consumerDB, `SELECT count(DISTINCT n) FROM shipments`) >= len(want)
	})
	require.Equal(s.t, want, pgtest.Column[int](s.t, s.consumerDB, `SELECT n FROM shipments ORDER BY n`))
}

// startOldConsumer runs a consumer that knows nothing of Waybill.
func (s *system) startOldConsumer(group string, handle func(ctx context.Context, id string, order OrderAccepted) error) (stop func()) {
	subscriber, err := s.subscriber(group)
	require.NoError(s.t, err)
	return pgtest.Go(s.t, func(ctx context.Context) error {
		messages, err := subscriber.Subscribe(ctx, s.topic)
		if err != nil {
			return err
		}
		for msg := range messages {
			var order OrderAccepted
			id, name := s.old.identify(msg)
			assert.NoError(s.t, marshaler.Unmarshal(msg, &order))
			assert.Equal(s.t, []string{"OrderAccepted", order.correlation()}, []string{name, middleware.MessageCorrelationID(msg)})
			if handle(ctx, id, order) == nil {
				msg.Ack()
			} else {
				msg.Nack()
			}
		}
		return subscriber.Close()
	})
}

// startBystander runs another team's consumer, which does not move.
func (s *system) startBystander() (stop func()) {
	return s.startOldConsumer("audit-"+s.topic, func(_ context.Context, id string, order OrderAccepted) error {
		s.bystanderSaw.Store(id, order.N)
		return nil
	})
}

// requireBystanderSawAll requires that it knows each event by the ID that Waybill's consumer does.
func (s *system) requireBystanderSawAll() {
	s.t.Helper()
	var orders []int
	for _, id := range pgtest.Column[string](s.t, s.consumerDB, `SELECT id FROM processed_messages`) {
		pgtest.Eventually(s.t, func() bool {
			n, seen := s.bystanderSaw.Load(id)
			if seen {
				orders = append(orders, n.(int))
			}
			return seen
		}, "the bystander sees %s", id)
	}
	require.ElementsMatch(s.t, s.committed(), orders)
}
