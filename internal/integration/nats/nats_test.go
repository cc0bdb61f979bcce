// Package nats_test runs the NATS adapter against nats-server.
package nats_test

import (
	"context"
	"errors"
	"log/slog"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	natsgo "github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/parcelflow/waybill/adapters/nats"
	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/bustest"
	"github.com/parcelflow/waybill/internal/integration/servers"
	"github.com/parcelflow/waybill/internal/integration/wiring"
	"github.com/parcelflow/waybill/internal/pgtest"
)

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	goleak.VerifyTestMain(m)
}

func TestKit(t *testing.T) {
	t.Parallel()
	url := servers.NATS(t)
	bustest.Run(t, func(t *testing.T) bustest.Broker {
		proxied, interrupt := wiring.Proxy(t, url)
		broker := wiring.NATS(t, proxied)
		return bustest.Broker{
			Publisher:   broker.Publisher,
			Subscriber:  broker.Subscriber,
			CreateTopic: broker.CreateTopic,
			Interrupt:   interrupt,
			WrongLogin: func() (bus.Publisher, bus.Subscriber, error) {
				refused := wiring.NATS(t, wiring.WithWrongPassword(t, url))
				return refused.Publisher, refused.Subscriber, nil
			},
			MaxMessageBytes: wiring.MaxMessageBytes,
		}
	})
}

const ackWait = 3 * time.Second

var billing = bus.Subscription{Group: "billing.v1", Topics: []string{"shop.orders"}}

func connect(t *testing.T, url string) *nats.Bus {
	t.Helper()
	broker, err := nats.Connect(url, nats.Config{AckWait: ackWait})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, broker.Close()) })
	return broker
}

func createStream(t *testing.T, url string, config jetstream.StreamConfig) jetstream.Stream {
	t.Helper()
	config.Name, config.Subjects = "SHOP", []string{"shop.>"}
	stream, err := wiring.JetStream(t, url).CreateStream(t.Context(), config)
	require.NoError(t, err)
	return stream
}

// publish stores the numbers from first up to end, under one key, and waits out an outage.
func publish(t *testing.T, broker *nats.Bus, first, end int) {
	t.Helper()
	var messages []bus.Message
	for i := first; i < end; i++ {
		messages = append(messages, bus.Message{ID: strconv.Itoa(i), Topic: "shop.orders", Key: "ord-701"})
	}
	pgtest.Eventually(t, func() bool { return broker.Publish(t.Context(), messages)[len(messages)-1].Err == nil })
}

// counter expects first copies to count up from zero.
type counter struct {
	t             *testing.T
	mu            sync.Mutex
	next, repeats int
	biggestBatch  int
}

func (c *counter) handle(_ context.Context, batch []bus.Message) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.biggestBatch = max(c.biggestBatch, len(batch))
	for _, m := range batch {
		n, _ := strconv.Atoi(m.ID)
		if n < c.next {
			c.repeats++
			continue
		}
		assert.Equal(c.t, c.next, n, "out of order")
		c.next = n + 1
	}
	return nil
}

func (c *counter) await(n int) {
	c.t.Helper()
	pgtest.Eventually(c.t, func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		return c.next == n
	})
}

func subscribe(t *testing.T, broker *nats.Bus, handle func(context.Context, []bus.Message) error) (stop func()) {
	return pgtest.Go(t, func(ctx context.Context) error { return broker.Subscribe(ctx, billing, handle) })
}

func TestF39_LaterMessagesWaitForThoseACrashedMemberHeld(t *testing.T) {
	t.Parallel()
	url := servers.NATS(t)
	stream := createStream(t, url, jetstream.StreamConfig{})
	survivor := connect(t, url)
	publish(t, survivor, 0, 10)

	proxied, crash := wiring.Proxy(t, url)
	var holding atomic.Bool
	stop := subscribe(t, connect(t, proxied), func(ctx context.Context, _ []bus.Message) error {
		holding.Store(true)
		<-ctx.Done()
		return ctx.Err()
	})
	pgtest.Eventually(t, holding.Load)
	crash()
	stop()
	// With the pin gone at once, the server sends new messages before the lost ones expire.
	require.NoError(t, stream.UnpinConsumer(t.Context(), <-stream.ConsumerNames(t.Context()).Name(), "waybill"))

	c := &counter{t: t}
	subscribe(t, survivor, c.handle)
	publish(t, survivor, 10, 20)
	c.await(20)
}

func TestAStandbyTakesOverFromACrashedMember(t *testing.T) {
	t.Parallel()
	url := servers.NATS(t)
	createStream(t, url, jetstream.StreamConfig{})
	proxied, crash := wiring.Proxy(t, url)
	survivor, c := connect(t, url), &counter{t: t}
	subscribe(t, connect(t, proxied), c.handle)
	publish(t, survivor, 0, 10)
	c.await(10)

	subscribe(t, survivor, c.handle)
	crash()
	publish(t, survivor, 10, 20)
	c.await(20)
}

func TestASlowHandlerKeepsItsBatchAndTheBacklogComesInBatches(t *testing.T) {
	t.Parallel()
	url := servers.NATS(t)
	createStream(t, url, jetstream.StreamConfig{})
	broker, c := connect(t, url), &counter{t: t}
	publish(t, broker, 0, 3000)

	slow := sync.OnceFunc(func() { time.Sleep(2 * ackWait) })
	for range 2 {
		subscribe(t, broker, func(ctx context.Context, batch []bus.Message) error {
			slow()
			return c.handle(ctx, batch)
		})
	}
	c.await(3000)
	assert.Zero(t, c.repeats)
	assert.Greater(t, c.biggestBatch, 100)
}

func TestF24_ServerRestartLosesNothing(t *testing.T) {
	t.Parallel()
	node := servers.NewNATSNode(t)
	createStream(t, node.URL(), jetstream.StreamConfig{})
	broker, c := connect(t, node.URL()), &counter{t: t}
	subscribe(t, broker, c.handle)
	publish(t, broker, 0, 500)
	node.Stop()
	pgtest.Eventually(t, func() bool {
		return errors.Is(broker.Publish(t.Context(), []bus.Message{{Topic: "shop.orders"}})[0].Err, bus.ErrBrokerDown)
	})
	node.Start(t)
	publish(t, broker, 500, 1000)
	c.await(1000)
}

func TestADeletedConsumerStartsAgainFromTheOldestMessage(t *testing.T) {
	t.Parallel()
	url := servers.NATS(t)
	stream := createStream(t, url, jetstream.StreamConfig{})
	broker, c := connect(t, url), &counter{t: t}
	subscribe(t, broker, c.handle)
	publish(t, broker, 0, 10)
	c.await(10)

	require.NoError(t, stream.DeleteConsumer(t.Context(), <-stream.ConsumerNames(t.Context()).Name()))
	publish(t, broker, 10, 20)
	c.await(20)
	assert.GreaterOrEqual(t, c.repeats, 10)
}

func TestMessageIDDeduplicates(t *testing.T) {
	t.Parallel()
	url := servers.NATS(t)
	createStream(t, url, jetstream.StreamConfig{})
	var messages []bus.Message
	for _, id := range []string{"a", "a", "a ", "a%20", "", ""} {
		messages = append(messages, bus.Message{ID: id, Topic: "shop.orders"})
	}
	var stored []string
	for _, result := range connect(t, url).Publish(t.Context(), messages) {
		require.NoError(t, result.Err)
		stored = append(stored, result.BrokerMessageID)
	}
	assert.Equal(t, []string{"SHOP/1", "SHOP/1", "SHOP/2", "SHOP/3", "SHOP/4", "SHOP/5"}, stored)
}

func TestHeadersAreNeverCommands(t *testing.T) {
	t.Parallel()
	url := servers.NATS(t)
	stream := createStream(t, url, jetstream.StreamConfig{AllowRollup: true})
	broker := connect(t, url)
	publish(t, broker, 0, 1)
	headers := map[string]string{"Nats-Rollup": "all", "Waybill-Key": "mine", "a name:": "v", "ce_id": "plain"}
	require.NoError(t, broker.Publish(t.Context(), []bus.Message{{Topic: "shop.orders", Key: "k", Headers: headers}})[0].Err)

	raw, err := stream.GetMsg(t.Context(), 2)
	require.NoError(t, err)
	assert.Equal(t, "plain", raw.Header.Get("ce_id"))

	ctx, stop := context.WithTimeout(t.Context(), pgtest.Patience)
	defer stop()
	var got []bus.Message
	require.NoError(t, broker.Subscribe(ctx, billing, func(_ context.Context, batch []bus.Message) error {
		if got = append(got, batch...); len(got) >= 2 {
			stop()
		}
		return nil
	}))
	require.Len(t, got, 2)
	assert.Equal(t, headers, got[1].Headers)
	assert.Equal(t, "k", got[1].Key)
}

func TestF19_AStreamsOwnLimitAndABadTopicAreRejections(t *testing.T) {
	t.Parallel()
	url := servers.NATS(t)
	createStream(t, url, jetstream.StreamConfig{MaxMsgSize: 1000})
	results := connect(t, url).Publish(t.Context(), []bus.Message{
		{Topic: "shop.orders", Key: "small"},
		{Topic: "shop.orders", Key: "large", Body: make([]byte, 1001)},
		{Topic: "shop.*"}, {Topic: "shop orders"}, {Topic: "shop..orders"}, {Topic: ""},
	})
	require.NoError(t, results[0].Err)
	for _, result := range results[1:] {
		assert.ErrorIs(t, result.Err, bus.ErrRejected)
	}
}

func TestLossyStreamsAreRefused(t *testing.T) {
	t.Parallel()
	for name, config := range map[string]jetstream.StreamConfig{
		"memory":   {Storage: jetstream.MemoryStorage},
		"interest": {Retention: jetstream.InterestPolicy},
		"async":    {PersistMode: jetstream.AsyncPersistMode},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			url := servers.NATS(t)
			createStream(t, url, config)
			broker := connect(t, url)
			err := broker.Publish(t.Context(), []bus.Message{{Topic: "shop.orders"}})[0].Err
			require.ErrorContains(t, err, "can lose")
			require.NotErrorIs(t, err, bus.ErrRejected)
			require.ErrorContains(t, broker.Subscribe(t.Context(), billing, nil), "can lose")
		})
	}
}

func TestMaxBatchBoundsWhatASubscriberHolds(t *testing.T) {
	t.Parallel()
	url := servers.NATS(t)
	stream := createStream(t, url, jetstream.StreamConfig{})
	broker, err := nats.Connect(url, nats.Config{MaxBatch: 5})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, broker.Close()) })
	publish(t, broker, 0, 200)

	c := &counter{t: t}
	stop := subscribe(t, broker, func(ctx context.Context, batch []bus.Message) error {
		for consumer := range stream.ListConsumers(t.Context()).Info() {
			assert.LessOrEqual(t, consumer.NumAckPending, 10)
		}
		return c.handle(ctx, batch)
	})
	c.await(200)
	stop()
	assert.LessOrEqual(t, c.biggestBatch, 5)
}

func TestPublishWaitsPastItsDefaultWhenTheCallerAllowsIt(t *testing.T) {
	t.Parallel()
	url := servers.NATS(t)
	createStream(t, url, jetstream.StreamConfig{})
	broker, js := connect(t, url), wiring.JetStream(t, url)
	publish(t, broker, 0, 1)

	// A subscriber stands in for a stream that takes 6 s to answer.
	require.NoError(t, js.DeleteStream(t.Context(), "SHOP"))
	_, err := js.Conn().Subscribe("shop.orders", func(m *natsgo.Msg) {
		time.AfterFunc(6*time.Second, func() { _ = m.Respond([]byte(`{"stream":"SHOP","seq":2}`)) })
	})
	require.NoError(t, errors.Join(err, js.Conn().Flush()))

	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	assert.Equal(t, []bus.Result{{BrokerMessageID: "SHOP/2"}}, broker.Publish(ctx, []bus.Message{{ID: "1", Topic: "shop.orders"}}))
}
