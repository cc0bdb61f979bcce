// Package sixstops kills an order service at six places, on real PostgreSQL and real Kafka. Three of them are in
// Waybill. The other three are in designs that are known to be broken, and show that the same counts can see a fault.
package sixstops

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/adapters/kafka"
	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/integration/servers"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

type counts struct{ Orders, PendingAtRestart, Deliveries, Effects int64 }

var stops = []struct {
	name    string
	design  design
	place   string
	consume func(*testing.T, *pgxpool.Pool, string) handler
	want    counts
}{
	{"broken: order committed, direct send not yet made", directSend, beforePublish, withoutReceipts, counts{1, 0, 0, 0}},
	{"Waybill: before commit", waybill, beforeCommit, withInbox, counts{0, 0, 0, 0}},
	{"Waybill: before the relay runs", waybill, afterCommit, withInbox, counts{1, 1, 1, 1}},
	{"Waybill: published, not yet recorded", waybill, afterPublish, withInbox, counts{1, 1, 2, 1}},
	{"broken: marked as sent, not yet published", markThenPublish, beforePublish, withoutReceipts, counts{1, 0, 0, 0}},
	{"broken: published twice, consumer keeps no receipts", publishThenMark, afterPublish, withoutReceipts, counts{1, 1, 2, 2}},
}

const stopVariable = "WAYBILL_TEST_STOP"

func topicOf(stop int) string { return "orders-" + strconv.Itoa(stop) }

func TestMain(m *testing.M) {
	if stop, err := strconv.Atoi(os.Getenv(stopVariable)); err == nil {
		log.Fatal("the service did not reach its stop: ", serveUntilKilled(stop, os.Args[1], os.Args[2]))
	}
	pgtest.Main(m)
}

func serveUntilKilled(stop int, dsn, brokerAddr string) error {
	pool, poolErr := pgxpool.New(context.Background(), dsn)
	broker, err := kafka.New(kafka.Config{Brokers: []string{brokerAddr}})
	if err = errors.Join(poolErr, err); err != nil {
		return err
	}
	s := &service{pool: pool, broker: broker, topic: topicOf(stop), reach: func(place string) {
		if place == stops[stop].place {
			fmt.Println(place)
			_, _ = io.Copy(io.Discard, os.Stdin)
			log.Fatal("the test has gone")
		}
	}}
	return s.takeOrder(context.Background(), stops[stop].design)
}

func killAtStop(t *testing.T, stop int, dsn, brokerAddr string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), pgtest.Patience)
	defer cancel()
	cmd := exec.CommandContext(ctx, os.Args[0], dsn, brokerAddr)
	cmd.Env, cmd.Stderr = append(os.Environ(), stopVariable+"="+strconv.Itoa(stop)), t.Output()
	_, err := cmd.StdinPipe()
	require.NoError(t, err)
	output, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	reached, _ := bufio.NewReader(output).ReadString('\n')
	assert.NoError(t, cmd.Process.Kill())
	require.EqualError(t, cmd.Wait(), "signal: killed")
	require.Equal(t, stops[stop].place+"\n", reached)
}

func TestA2_SixStops(t *testing.T) {
	t.Parallel()
	server := servers.NewKafka(t, servers.KafkaConfig{})
	for i, stop := range stops {
		t.Run(stop.name, func(t *testing.T) {
			t.Parallel()
			ctx, dsn, topic := t.Context(), pgtest.Database(t), topicOf(i)
			pool := pgtest.Connect(t, dsn)
			pgtest.Exec(t, pool, tables)
			require.NoError(t, outbox.Migrate(ctx, pool, outbox.DefaultSchema))
			require.NoError(t, server.CreateTopic(ctx, topic, 1, nil))
			broker, err := kafka.New(kafka.Config{Brokers: []string{server.Addr()}})
			require.NoError(t, err)
			t.Cleanup(func() { assert.NoError(t, broker.Close()) })

			killAtStop(t, i, dsn, server.Addr())

			var got counts
			got.PendingAtRestart = pgtest.Value[int64](t, pool, stop.design.pendingSQL)
			if stop.design.resends {
				require.NoError(t, stop.design.send(&service{pool: pool, broker: broker, topic: topic, reach: func(string) {}}, ctx))
			}
			got.Deliveries = deliverAll(t, broker, topic, stop.consume(t, pool, topic))
			got.Orders = pgtest.Value[int64](t, pool, `SELECT count(*) FROM orders`)
			got.Effects = pgtest.Value[int64](t, pool, `SELECT count(*) FROM jobs`)
			assert.Equal(t, stop.want, got)
			assert.Zero(t, pgtest.Value[int64](t, pool, stop.design.pendingSQL))
		})
	}
}

type handler func(context.Context, []bus.Message) error

// deliverAll hands over a topic's messages one by one. A last message of its own shows when there are no more.
func deliverAll(t *testing.T, broker *kafka.Bus, topic string, handle handler) int64 {
	t.Helper()
	const endKey = "the end"
	require.NoError(t, broker.Publish(t.Context(), []bus.Message{{Topic: topic, Key: endKey}})[0].Err)
	var deliveries atomic.Int64
	var ended atomic.Bool
	defer pgtest.Go(t, func(ctx context.Context) error {
		return broker.Subscribe(ctx, bus.Subscription{Group: topic, Topics: []string{topic}}, func(ctx context.Context, messages []bus.Message) error {
			for one := range slices.Chunk(messages, 1) {
				if one[0].Key == endKey {
					ended.Store(true)
				} else {
					deliveries.Add(1)
					assert.NoError(t, handle(ctx, one))
				}
			}
			return nil
		})
	})()
	pgtest.Eventually(t, ended.Load)
	return deliveries.Load()
}

const startJob = `INSERT INTO jobs VALUES ($1)`

func withInbox(t *testing.T, pool *pgxpool.Pool, topic string) handler {
	t.Helper()
	require.NoError(t, inbox.Migrate(t.Context(), pool, inbox.DefaultSchema))
	consumer, err := inbox.NewConsumer(pool, inbox.Config{Name: "fulfillment-v1"})
	require.NoError(t, err)
	inbox.Handle(consumer, accepted(topic), func(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[string]) error {
		_, err := tx.Exec(ctx, startJob, e.Data)
		return err
	})
	return consumer.Deliver
}

func withoutReceipts(_ *testing.T, pool *pgxpool.Pool, _ string) handler {
	return func(ctx context.Context, messages []bus.Message) error {
		_, err := pool.Exec(ctx, startJob, string(messages[0].Body))
		return err
	}
}
