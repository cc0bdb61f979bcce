package kafka_test

import (
	"bytes"
	"context"
	"fmt"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/parcelflow/waybill/adapters/kafka"
	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/internal/kafkatest"
)

func padded(messages []bus.Message, size int) []bus.Message {
	padding := map[string]string{"padding": strings.Repeat("x", size)}
	for i := range messages {
		messages[i].Headers = padding
	}
	return messages
}

func TestF6_AFailedMiddleRequestKeepsTheOrder(t *testing.T) {
	t.Parallel()
	for _, failure := range []*kerr.Error{kerr.NotEnoughReplicas, kerr.RequestTimedOut /* stored all the same */} {
		t.Run(failure.Message, func(t *testing.T) {
			t.Parallel()
			s := newServer(t, 3)
			b := s.connect(kafka.Config{})
			requests := 0
			s.ControlKey(int16(kmsg.Produce), func(kmsg.Request) (kmsg.Response, error, bool) {
				if requests++; requests == 3 {
					s.Fault(kfake.Fault{Keys: onProduce, Err: failure})
				}
				return nil, nil, false
			})
			messages := padded(kafkatest.Messages("orders", 0, 5000, 1), 1000)

			results := b.Publish(t.Context(), messages)
			failed := slices.IndexFunc(results, func(r bus.Result) bool { return r.Err != nil })
			require.Positive(t, failed)
			requireTryLater(t, results[failed:], "orders/")
			kafkatest.Accepted(t, b, messages[failed:])
			assert.Equal(t, kafkatest.Streams(messages), kafkatest.Streams(s.stored("orders")))
		})
	}
}

func TestF19_OnlyTheOversizedMessageIsRejected(t *testing.T) {
	t.Parallel()
	s := newServer(t, 1)
	require.NoError(t, s.CreateTopic("small", 1, map[string]string{"max.message.bytes": "4096"}))
	messages := padded(kafkatest.Messages("small", 0, 52, 50), 200) // the last two repeat the first two keys
	messages[1].Body = make([]byte, 5000)

	results := s.connect(kafka.Config{}).Publish(t.Context(), messages)
	requireAll(t, results[1:2], bus.ErrRejected)
	requireAll(t, results[51:], bus.ErrNotAttempted)
	for offset, result := range slices.Delete(results[:51], 1, 2) {
		assert.Equal(t, bus.Result{BrokerMessageID: fmt.Sprint("small/0/", offset)}, result)
	}
	assert.Equal(t, slices.Delete(messages[:51], 1, 2), s.stored("small"))
}

func TestWhatNoBrokerCouldTakeIsRejectedUnsent(t *testing.T) {
	t.Parallel()
	s := newServer(t, 1)
	results := s.connect(kafka.Config{}).Publish(t.Context(), []bus.Message{
		{Topic: ""}, {Topic: "a b"}, {Topic: ".."}, {Topic: strings.Repeat("a", 70_000)},
		{Topic: "orders", Key: "huge", Body: make([]byte, 65<<20)},
		{Topic: "orders", Key: "fine"},
	})
	requireAll(t, results[:5], bus.ErrRejected)
	assert.Equal(t, bus.Result{BrokerMessageID: "orders/0/0"}, results[5])
	assert.NotNil(t, s.stored("orders")[0].Body, "an empty body must not become a tombstone")
}

func TestF35_AFrozenBrokerIsDownAndOrderSurvives(t *testing.T) {
	t.Parallel()
	s := newServer(t, 2)
	b := s.connect(kafka.Config{})
	messages := kafkatest.Messages("orders", 0, 230, 5)
	kafkatest.Accepted(t, b, messages[:10])

	s.freeze()
	for attempt := range 20 {
		ctx, cancel := context.WithTimeout(t.Context(), 40*time.Millisecond)
		requireAll(t, b.Publish(ctx, messages[10:20+10*attempt]), bus.ErrBrokerDown)
		cancel()
	}
	s.restore()
	kafkatest.Accepted(t, b, messages[10:])
	assert.Equal(t, kafkatest.Streams(messages), kafkatest.Streams(s.stored("orders")))
}

func TestF36_ALoneMessageCostsOneRequest(t *testing.T) {
	t.Parallel()
	s := newServer(t, 4)
	b := s.connect(kafka.Config{})
	produces := s.Fault(kfake.Fault{Keys: onProduce, Observe: true, Count: -1})
	lookups := s.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Metadata}, Observe: true, Count: -1})
	for message := range slices.Chunk(kafkatest.Messages("orders", 0, 50, 50), 1) {
		kafkatest.Accepted(t, b, message)
	}
	assert.Equal(t, 50, produces.Hits())
	assert.Less(t, lookups.Hits(), 25, "the layout is cached")
}

func TestF37_TooFewReplicasIsNeverAcceptance(t *testing.T) {
	t.Parallel()
	for _, failure := range []*kerr.Error{kerr.NotEnoughReplicas, kerr.NotEnoughReplicasAfterAppend} {
		s := newServer(t, 1)
		b := s.connect(kafka.Config{})
		s.Fault(kfake.Fault{Keys: onProduce, Err: failure, When: func(r kmsg.Request) bool {
			return r.(*kmsg.ProduceRequest).Acks == -1
		}})
		messages := kafkatest.Messages("orders", 0, 2, 1)
		requireTryLater(t, b.Publish(t.Context(), messages), "Not Enough Replicas")
		kafkatest.Accepted(t, b, messages)
	}
}

func TestF38_AKeyKeepsThePartitionThatJavaPicks(t *testing.T) {
	t.Parallel()
	s := newServer(t, 12, kfake.NumBrokers(3))
	java := kgo.StickyKeyPartitioner(nil).ForTopic("orders")
	messages := append(kafkatest.Messages("orders", 0, 200, 100), bus.Message{Topic: "orders"})
	for range 2 { // a restart
		for i, id := range kafkatest.Accepted(t, s.connect(kafka.Config{}), messages) {
			want := java.Partition(&kgo.Record{Key: []byte(messages[i].Key)}, 12)
			assert.Equal(t, fmt.Sprint("orders/", want), path.Dir(id))
		}
	}
}

func TestF44_AHangingTopicDelaysOthersOnce(t *testing.T) {
	t.Parallel()
	s := newServer(t, 2)
	require.NoError(t, s.CreateTopic("stuck", 2, nil))
	var hanging atomic.Bool
	var hung atomic.Int32
	hanging.Store(true)
	s.ControlKey(int16(kmsg.Produce), func(r kmsg.Request) (kmsg.Response, error, bool) {
		s.KeepControl()
		swallow := hanging.Load() && r.(*kmsg.ProduceRequest).Topics[0].Topic == "stuck"
		if swallow {
			hung.Add(1)
		}
		return nil, nil, swallow
	})
	b := s.connect(kafka.Config{Timeout: time.Minute})
	stuck := kafkatest.Messages("stuck", 0, 4, 4)
	mixed := slices.Concat(stuck, kafkatest.Messages("orders", 0, 4, 4))

	for range 5 {
		// The last quarter is for asking whether the broker lives, which a busy machine is slow to answer.
		ctx, cancel := context.WithTimeout(t.Context(), 12*time.Second)
		results := b.Publish(ctx, mixed)
		cancel()
		requireTryLater(t, results[:4], "stuck/")
		requireAll(t, results[4:], nil)
	}
	assert.EqualValues(t, 1, hung.Load(), "only the first call may wait for the topic")

	hanging.Store(false)
	kafkatest.Accepted(t, b, stuck)
	kafkatest.Accepted(t, b, mixed)
}

func TestAMissingOrForbiddenTopicIsNamedAndNotCreated(t *testing.T) {
	t.Parallel()
	s := newServer(t, 1, kfake.AllowAutoTopicCreation())
	b := s.connect(kafka.Config{})
	requireTryLater(t, b.Publish(t.Context(), kafkatest.Messages("typo", 0, 2, 1)), `topic "typo" does not exist`)
	assert.Nil(t, s.TopicInfo("typo"))

	s.Fault(kfake.Fault{Keys: onProduce, Err: kerr.TopicAuthorizationFailed})
	requireTryLater(t, b.Publish(t.Context(), kafkatest.Messages("orders", 0, 2, 1)), "Topic Authorization Failed")
}

func TestUnreachableAdvertisedAddressIsAnOutage(t *testing.T) {
	t.Parallel()
	gone := newServer(t, 1)
	gone.cut(true)
	s := newServer(t, 1)
	s.advertise(gone.ListenAddrs()[0])
	requireAll(t, s.connect(kafka.Config{}).Publish(t.Context(), kafkatest.Messages("orders", 0, 2, 1)), bus.ErrBrokerDown)
}

func TestClosedIdleConnectionsFailNothing(t *testing.T) {
	t.Parallel()
	s := newServer(t, 8)
	b := s.connect(kafka.Config{})
	messages := kafkatest.Messages("orders", 0, 4000, 100)
	kafkatest.Accepted(t, b, messages[:2000])
	s.cut(false)
	kafkatest.Accepted(t, b, messages[2000:])
	assert.Len(t, s.stored("orders"), len(messages))
}

// BenchmarkPublish sends batches shaped like the relay's. It includes the in-process broker's work.
func BenchmarkPublish(b *testing.B) {
	publisher := newServer(b, 12, kfake.BlackholeProduce()).connect(kafka.Config{})
	messages := events(2000)
	b.ReportAllocs()
	for b.Loop() {
		if err := publisher.Publish(b.Context(), messages)[0].Err; err != nil {
			b.Fatal(err)
		}
	}
	b.ReportMetric(float64(b.N*len(messages))/b.Elapsed().Seconds(), "messages/s")
}

func events(count int) []bus.Message {
	messages := kafkatest.Messages("orders", 0, count, 1000)
	for i := range messages {
		messages[i].Body, messages[i].Headers = bytes.Repeat([]byte{'x'}, 256), map[string]string{}
		for h := range 11 {
			messages[i].Headers[fmt.Sprint("ce_header", h)] = "2027-01-02T19:00:00Z"
		}
	}
	return messages
}
