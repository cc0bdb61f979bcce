package membus_test

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/membus"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var billing = bus.Subscription{Group: "billing", Topics: []string{"orders"}}

// numbered returns n messages spread over keys, with their index as their ID.
func numbered(n, keys int) []bus.Message {
	messages := make([]bus.Message, n)
	for i := range messages {
		messages[i] = bus.Message{ID: strconv.Itoa(i), Topic: "orders", Key: strconv.Itoa(i % keys), Body: []byte("body")}
	}
	return messages
}

func ids(messages []bus.Message) (ids []string) {
	for _, m := range messages {
		ids = append(ids, m.ID)
	}
	return ids
}

// receive subscribes until n messages have come, calling each after every batch.
func receive(t *testing.T, b *membus.Bus, n int, each func()) (got []bus.Message) {
	t.Helper()
	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	defer stop()
	require.NoError(t, b.Subscribe(ctx, billing, func(_ context.Context, batch []bus.Message) error {
		if got = append(got, batch...); len(got) >= n {
			stop()
		}
		if each != nil {
			each()
		}
		return nil
	}))
	require.Len(t, got, n)
	return got
}

func TestPublishFaultHoldsBackOnlyItsKey(t *testing.T) {
	t.Parallel()
	refused := errors.New("refused")
	for name, c := range map[string]struct {
		faults membus.Faults
		err    string
		stored []string
	}{
		"error": {membus.Faults{PublishError: func(m bus.Message) error {
			return map[string]error{"2": refused}[m.ID]
		}}, "refused", []string{"0", "1", "3", "5"}},
		"lost ack": {membus.Faults{LoseAck: func(m bus.Message) bool { return m.ID == "2" }}, "no answer", []string{"0", "1", "2", "3", "5"}},
		"size":     {membus.Faults{MaxMessageBytes: 5}, "rejected", []string{"0", "1", "3", "5"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b, messages := membus.New(), numbered(6, 2)
			messages[2].Headers = map[string]string{"h": ""}
			b.SetFaults(c.faults)
			results := b.Publish(t.Context(), messages)
			require.ErrorContains(t, results[2].Err, c.err)
			require.ErrorIs(t, results[4].Err, bus.ErrNotAttempted)
			require.NoError(t, results[5].Err)
			assert.Equal(t, c.stored, ids(b.Messages("orders")))
		})
	}
}

func TestOneSubscriberGetsPublicationOrderAcrossBatches(t *testing.T) {
	t.Parallel()
	b, messages := membus.New(), numbered(10_000, 100)
	b.Publish(t.Context(), messages)
	assert.Equal(t, ids(messages), ids(receive(t, b, len(messages), nil)))
}

func TestDuplicateDeliversTwice(t *testing.T) {
	t.Parallel()
	b := membus.New()
	b.SetFaults(membus.Faults{Duplicate: true})
	b.Publish(t.Context(), numbered(2, 1))
	assert.Equal(t, []string{"0", "1", "0", "1"}, ids(receive(t, b, 4, nil)))
}

func TestShuffleFollowsItsSeed(t *testing.T) {
	t.Parallel()
	messages := numbered(50, 1)
	order := func(seed uint64) []string {
		b := membus.New()
		b.SetFaults(membus.Faults{Shuffle: true, Seed: seed})
		b.Publish(t.Context(), messages)
		return ids(receive(t, b, len(messages), nil))
	}
	first := order(1)
	assert.ElementsMatch(t, ids(messages), first)
	assert.Equal(t, first, order(1))
	assert.NotEqual(t, first, order(2))
}

func TestAcknowledgementInFlightIsLost(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]func(*membus.Bus){
		"to a rewind":  func(b *membus.Bus) { b.Rewind("billing") },
		"to an outage": func(b *membus.Bus) { b.SetFaults(membus.Faults{Down: true}) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := membus.New()
			b.Publish(t.Context(), numbered(3, 2))
			receive(t, b, 3, func() { fault(b) })
			assert.Equal(t, 3, b.Lag("billing", "orders"))
		})
	}
}

func TestRewindRedeliversToOneGroup(t *testing.T) {
	t.Parallel()
	b := membus.New()
	b.Publish(t.Context(), numbered(3, 2))
	first := receive(t, b, 3, nil)
	b.Rewind("shipping")
	require.Zero(t, b.Lag("billing", "orders"))
	b.Rewind("billing")
	assert.Equal(t, first, receive(t, b, 3, nil))
}

func TestNobodyCanChangeAStoredMessage(t *testing.T) {
	t.Parallel()
	b, messages := membus.New(), numbered(1, 1)
	messages[0].Headers = map[string]string{"h": "v"}
	b.Publish(t.Context(), messages)
	for _, m := range slices.Concat(messages, b.Messages("orders"), receive(t, b, 1, nil)) {
		m.Body[0], m.Headers["h"] = 'x', "x"
	}
	stored := b.Messages("orders")[0]
	assert.Equal(t, "body", string(stored.Body))
	assert.Equal(t, "v", stored.Headers["h"])
}
