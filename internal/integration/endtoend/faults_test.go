package endtoend_test

import (
	"context"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	wm "github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/adapters/watermill"
	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/integration/rig"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

func services(t *testing.T) (producer, consumer *rig.Service) {
	t.Parallel()
	return rig.New(t, pgtest.Database(t)), rig.New(t, pgtest.Database(t))
}

// shuffler is a Watermill publisher that passes messages on fifty at a time, in random order.
type shuffler struct {
	message.Publisher
	mu     sync.Mutex
	random *rand.Rand
	held   []*message.Message
}

func (s *shuffler) Publish(topic string, messages ...*message.Message) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.held = append(s.held, messages...); len(s.held) < 50 {
		return nil
	}
	held := s.held
	s.held = nil
	s.random.Shuffle(len(held), func(i, j int) { held[i], held[j] = held[j], held[i] })
	return s.Publisher.Publish(topic, held...)
}

func TestF7_WatermillPublisherThatReordersChangesNoEffect(t *testing.T) {
	producer, consumer := services(t)
	channel := gochannel.NewGoChannel(gochannel.Config{Persistent: true}, wm.NopLogger{})
	t.Cleanup(func() { assert.NoError(t, channel.Close()) })
	publisher, err := watermill.NewPublisher(&shuffler{Publisher: channel, random: rand.New(rand.NewPCG(7, 7))}, watermill.PublisherConfig{})
	require.NoError(t, err)
	subscriber, err := watermill.NewSubscriber(func(string) (message.Subscriber, error) { return channel, nil }, watermill.SubscriberConfig{})
	require.NoError(t, err)
	var gaps atomic.Int64
	consumer.RunConsumer(subscriber, inbox.Config{OnQuarantine: func(_ context.Context, n deadletter.Notice) {
		assert.Equal(t, deadletter.SequenceGap, n.Cause)
		gaps.Add(1)
	}})

	ids := rig.IDs("a%d", 1, 1000)
	producer.Append(ids...)
	producer.Publish(publisher)
	consumer.AwaitEffects(ids...)
	consumer.AwaitLetters()
	assert.Positive(t, gaps.Load(), "the consumer met no disorder")
}

func TestF18_WaivingAnOversizedEventFreesItsStreamAtTheConsumerToo(t *testing.T) {
	producer, consumer := services(t)
	broker := membus.New()
	broker.SetFaults(membus.Faults{MaxMessageBytes: 2000})
	producer.RunRelay(broker)
	consumer.RunConsumer(broker, inbox.Config{})
	require.NoError(t, producer.Store(rig.Note("a1", ""), rig.Note("a2", strings.Repeat("x", 3000))))
	producer.Append("a3", "a4", "b1")
	producer.AwaitLetters("a2 PUBLISH_REJECTED", "a3 BEHIND", "a4 BEHIND")
	consumer.AwaitEffects("a1", "b1")

	producer.WaiveAll(deadletter.PublishRejected)
	consumer.AwaitEffects("a1", "a3", "a4", "b1")
	producer.AwaitLetters()
	consumer.AwaitLetters()
	receipts, err := consumer.Inbox.Receipts(t.Context(), rig.Operator.Actor, rig.Tenant, "a2")
	require.NoError(t, err)
	require.Len(t, receipts, 1)
	assert.Equal(t, inbox.Waived, receipts[0].Result)
}

// frozen is a broker that answers nothing, and still has every request when it thaws.
type frozen struct {
	mu       sync.Mutex
	requests [][]bus.Message
}

func (f *frozen) Publish(ctx context.Context, messages []bus.Message) []bus.Result {
	f.mu.Lock()
	f.requests = append(f.requests, slices.Clone(messages))
	f.mu.Unlock()
	<-ctx.Done()
	return slices.Repeat([]bus.Result{{Err: bus.ErrBrokerDown}}, len(messages))
}

func TestF35_LateCopiesFromAFrozenBrokerCauseNoSecondEffect(t *testing.T) {
	producer, consumer := services(t)
	broker, stuck := membus.New(), &frozen{}
	relay := producer.Relay(stuck, outbox.RelayConfig{PublishTimeout: 10 * time.Millisecond})
	for _, id := range rig.IDs("a%d", 1, 20) {
		producer.Append(id, "b"+id)
		require.ErrorIs(t, relay.Drain(t.Context()), bus.ErrBrokerDown)
	}
	require.GreaterOrEqual(t, len(stuck.requests), 20)

	// Some copies come before the relay's own, and some after their effects.
	consumer.RunConsumer(broker, inbox.Config{})
	for _, request := range slices.Backward(stuck.requests[:10]) {
		broker.Publish(t.Context(), request)
	}
	producer.Publish(broker)
	consumer.AwaitEffects(producer.Events()...)
	for _, request := range stuck.requests[10:] {
		broker.Publish(t.Context(), request)
	}
	consumer.AwaitOutcomes(broker)
	consumer.AwaitEffects(producer.Events()...)
	consumer.AwaitLetters()
}

func TestF52_EventIDUsedAgainAfterRetentionIsAConflict(t *testing.T) {
	producer, consumer := services(t)
	broker := membus.New()
	consumer.RunConsumer(broker, inbox.Config{})
	producer.Append("a1")
	producer.Publish(broker)
	consumer.AwaitEffects("a1")
	pruned, err := producer.Outbox.Prune(t.Context(), rig.Operator, outbox.PruneRequest{OlderThan: time.Microsecond})
	require.NoError(t, err)
	require.EqualValues(t, 1, pruned.Events)

	producer.Append("a1", "a3", "b1")
	producer.Publish(broker)
	consumer.AwaitLetters("a1 ID_CONFLICT", "a3 BEHIND")
	consumer.AwaitEffects("a1", "b1")
	consumer.WaiveAll(deadletter.IDConflict)
	consumer.AwaitEffects("a1", "a3", "b1")
	consumer.AwaitLetters()
}
