// Package kafkatest holds what the Kafka adapter's tests share, whether their
// broker is in process or Apache Kafka.
package kafkatest

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/adapters/kafka"
	"github.com/parcelflow/waybill/bus"
)

// Patience is how long a test waits for what should happen.
const Patience = time.Minute

// Connect returns an adapter that logs to the test and closes with it.
func Connect(t testing.TB, config kafka.Config) *kafka.Bus {
	t.Helper()
	if config.Logger == nil {
		config.Logger = slog.New(slog.NewTextHandler(t.Output(), nil))
	}
	b, err := kafka.New(config)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, b.Close()) })
	return b
}

// Eventually waits until condition holds.
func Eventually(t testing.TB, condition func() bool, what string) {
	t.Helper()
	for deadline := time.Now().Add(Patience); !condition(); time.Sleep(10 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "gave up waiting until "+what)
	}
}

// Messages returns count messages that take turns among keys. Their bodies are the numbers from first on.
func Messages(topic string, first, count, keys int) []bus.Message {
	messages := make([]bus.Message, count)
	for i := range messages {
		n := first + i
		messages[i] = bus.Message{Topic: topic, Key: fmt.Sprint("key-", n%keys), Body: []byte(strconv.Itoa(n))}
	}
	return messages
}

// Relay publishes as the relay does, trying what failed again until all is accepted.
func Relay(t testing.TB, publisher bus.Publisher, messages []bus.Message) {
	t.Helper()
	Eventually(t, func() bool {
		var failed []bus.Message
		for i, result := range publisher.Publish(t.Context(), messages) {
			if result.Err != nil {
				require.NotErrorIs(t, result.Err, bus.ErrRejected)
				failed = append(failed, messages[i])
			}
		}
		messages = failed
		return len(failed) == 0
	}, "every message is accepted")
}

// Accepted publishes once, requires success, and returns the broker message IDs.
func Accepted(t testing.TB, publisher bus.Publisher, messages []bus.Message) []string {
	t.Helper()
	var ids []string
	for _, result := range publisher.Publish(t.Context(), messages) {
		require.NoError(t, result.Err)
		ids = append(ids, result.BrokerMessageID)
	}
	return ids
}

// Subscribe runs a subscriber until stop is called or the test ends.
func Subscribe(t testing.TB, subscriber bus.Subscriber, handle func(context.Context, []bus.Message) error, group string, topics ...string) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() {
		assert.NoError(t, subscriber.Subscribe(ctx, bus.Subscription{Group: group, Topics: topics}, handle))
	})
	stop = func() {
		cancel()
		running.Wait()
	}
	t.Cleanup(stop)
	return stop
}

// Journal keeps what handlers were given.
type Journal struct {
	mu       sync.Mutex
	messages []bus.Message
}

// Record subscribes with a new journal.
func Record(t testing.TB, subscriber bus.Subscriber, group string, topics ...string) *Journal {
	j := new(Journal)
	Subscribe(t, subscriber, j.Handle, group, topics...)
	return j
}

// Handle is a subscriber's handler.
func (j *Journal) Handle(_ context.Context, messages []bus.Message) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.messages = append(j.messages, messages...)
	return nil
}

// Messages returns every delivery so far, repeats included.
func (j *Journal) Messages() []bus.Message {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.messages)
}

// Await waits for count different messages.
func (j *Journal) Await(t testing.TB, count int) []bus.Message {
	t.Helper()
	var got []bus.Message
	Eventually(t, func() bool {
		got = firstCopies(j.Messages())
		return len(got) >= count
	}, fmt.Sprint(count, " messages arrive"))
	return got
}

// Expect waits for just these messages, with the first copies of each key in order.
func (j *Journal) Expect(t testing.TB, want []bus.Message) {
	t.Helper()
	require.Equal(t, Streams(want), Streams(j.Await(t, len(want))))
}

// Streams returns the bodies of each topic and key, without repeats.
func Streams(messages []bus.Message) map[string][]string {
	streams := map[string][]string{}
	for _, m := range firstCopies(messages) {
		streams[m.Topic+" "+m.Key] = append(streams[m.Topic+" "+m.Key], string(m.Body))
	}
	return streams
}

func firstCopies(messages []bus.Message) []bus.Message {
	seen := map[[3]string]bool{}
	return slices.DeleteFunc(slices.Clone(messages), func(m bus.Message) bool {
		identity := [3]string{m.Topic, m.Key, string(m.Body)}
		repeat := seen[identity]
		seen[identity] = true
		return repeat
	})
}
