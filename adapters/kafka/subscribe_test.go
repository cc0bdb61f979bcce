package kafka_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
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
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/kafkatest"
)

// logbook keeps what an adapter logs.
type logbook struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *logbook) Write(b []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(b)
}

func (l *logbook) config() kafka.Config {
	return kafka.Config{Logger: slog.New(slog.NewTextHandler(l, nil))}
}

func (l *logbook) await(t *testing.T, text string) {
	t.Helper()
	kafkatest.Eventually(t, func() bool {
		l.mu.Lock()
		defer l.mu.Unlock()
		return strings.Contains(l.text.String(), text)
	}, "the log says "+text)
}

func TestF39_MembersComeAndGoUnderLoad(t *testing.T) {
	t.Parallel()
	s := newServer(t, 6, kfake.NumBrokers(2), kfake.GroupMinSessionTimeout(time.Second))
	b := s.connect(kafka.Config{SessionTimeout: 2 * time.Second})
	var journal kafkatest.Journal
	var handled sync.Map
	var calls atomic.Int32
	handle := func(ctx context.Context, messages []bus.Message) error {
		if calls.Add(1)%5 == 0 {
			clear(messages)
			return errors.New("the database is away")
		}
		for _, m := range messages {
			handled.Store(m.Origin, true)
		}
		return journal.Handle(ctx, messages)
	}
	s.ControlKey(int16(kmsg.OffsetCommit), func(r kmsg.Request) (kmsg.Response, error, bool) {
		s.KeepControl()
		for _, p := range r.(*kmsg.OffsetCommitRequest).Topics[0].Partitions {
			for offset := range p.Offset {
				if _, ok := handled.Load(fmt.Sprintf("orders/%d/%d", p.Partition, offset)); !ok {
					t.Errorf("partition %d was committed at %d, past %d", p.Partition, p.Offset, offset)
				}
			}
		}
		return nil, nil, false
	})

	var sent []bus.Message
	stopOlder := kafkatest.Subscribe(t, b, handle, "group", "orders")
	for round := range 4 {
		stopNewer := kafkatest.Subscribe(t, b, handle, "group", "orders")
		kafkatest.Eventually(t, func() bool {
			more := kafkatest.Messages("orders", len(sent), 20, 30)
			kafkatest.Accepted(t, b, more)
			sent = append(sent, more...)
			info := s.GroupInfo("group")
			return info != nil && info.State == "Stable" && len(info.Members) == 2 && len(journal.Messages()) > len(sent)/2
		}, "both are members")
		if round == 1 { // A killed member neither commits nor leaves.
			silence := s.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.OffsetCommit, kmsg.LeaveGroup}, Count: -1})
			stopOlder()
			silence.Remove()
		}
		stopOlder()
		stopOlder = stopNewer
	}
	journal.Expect(t, sent)
	s.awaitNoLag("group", "orders")
}

func TestF40_ATopicThatComesLateIsReadFromItsStart(t *testing.T) {
	t.Parallel()
	for name, topics := range map[string][]string{"alone": {"late"}, "beside another": {"orders", "late"}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newServer(t, 2, kfake.AllowAutoTopicCreation())
			var log logbook
			b := s.connect(log.config())
			journal := kafkatest.Record(t, b, "group", topics...)
			log.await(t, `late\" does not exist`)
			var want []bus.Message
			if len(topics) > 1 {
				want = kafkatest.Messages("orders", 0, 10, 5)
				kafkatest.Accepted(t, b, want)
				journal.Expect(t, want)
			}
			require.NoError(t, s.CreateTopic("late", 3, nil), "subscribing must not create it")
			late := kafkatest.Messages("late", 0, 10, 5)
			kafkatest.Accepted(t, b, late)
			journal.Expect(t, slices.Concat(want, late))
			log.await(t, "and reading")
		})
	}
}

func TestARecordWithTwoTenantsIsMalformedAndOfNoTenant(t *testing.T) {
	t.Parallel()
	s := newServer(t, 1)
	peer := kafkatest.Peer(t, s.ListenAddrs())
	for _, second := range []string{"b", "a"} {
		record := &kgo.Record{Topic: "orders", Value: []byte(second)}
		for _, h := range [][2]string{{"ce_specversion", "1.0"}, {"ce_id", "e1"}, {"ce_tenantid", "a"}, {"ce_tenantid", second}} {
			record.Headers = append(record.Headers, kgo.RecordHeader{Key: h[0], Value: []byte(h[1])})
		}
		require.NoError(t, peer.ProduceSync(t.Context(), record).FirstErr())
	}
	got := kafkatest.Record(t, s.connect(kafka.Config{}), "group", "orders").Await(t, 2)

	event, err := envelope.CloudEvents{}.Decode(got[0])
	require.ErrorContains(t, err, "tenantid: is given twice")
	require.Equal(t, envelope.UnreadableTenant, event.TenantID)
	event, err = envelope.CloudEvents{}.Decode(got[1])
	require.NoError(t, err, "a repeat that agrees")
	require.Equal(t, "a", event.TenantID)
}

func TestAbortedTransactionsAreNeverDelivered(t *testing.T) {
	t.Parallel()
	s := newServer(t, 1)
	kafkatest.Transactions(t, s.ListenAddrs(), "orders")
	s.awaitNoLag("orders", "orders")
}

func TestAfterAnOutageTheGroupDoesNotWaitForOurOldSelf(t *testing.T) {
	t.Parallel()
	s := newServer(t, 4, kfake.GroupMaxSessionTimeout(time.Hour))
	var log logbook
	config := log.config()
	config.SessionTimeout = time.Hour
	b := s.connect(config)
	journal := kafkatest.Record(t, b, "group", "orders")
	messages := kafkatest.Messages("orders", 0, 40, 20)
	kafkatest.Accepted(t, b, messages[:20])
	journal.Expect(t, messages[:20])

	s.cut(true)
	log.await(t, "subscription interrupted")
	s.restore()
	kafkatest.Accepted(t, b, messages[20:])
	journal.Expect(t, messages)
}

func TestLeadersAndCoordinatorsMove(t *testing.T) {
	t.Parallel()
	s := newServer(t, 6, kfake.NumBrokers(3))
	b := s.connect(kafka.Config{})
	journal := kafkatest.Record(t, b, "group", "orders")
	messages := kafkatest.Messages("orders", 0, 300, 30)
	for sent := 100; sent <= len(messages); sent += 100 {
		kafkatest.Accepted(t, b, messages[sent-100:sent])
		journal.Expect(t, messages[:sent])
		for p := range int32(6) {
			require.NoError(t, s.MoveTopicPartition("orders", p, (s.LeaderFor("orders", p)+1)%3))
		}
		s.RehashCoordinators()
	}
	s.awaitNoLag("group", "orders")
	assert.Len(t, s.stored("orders"), len(messages), "following a leader stores no second copy")
}

func TestAddedPartitionsAreWrittenAndRead(t *testing.T) {
	t.Parallel()
	s := newServer(t, 1)
	kafkatest.MorePartitions(t, s.ListenAddrs(), "orders")
	s.awaitNoLag("orders", "orders")
}

func TestACompactedTopicIsReadToItsEnd(t *testing.T) {
	t.Parallel()
	s := newServer(t, 1)
	require.NoError(t, s.CreateTopic("latest", 1, map[string]string{"cleanup.policy": "compact"}))
	b := s.connect(kafka.Config{})
	first, second := kafkatest.Messages("latest", 0, 10, 10), kafkatest.Messages("latest", 15, 5, 10)
	last := kafkatest.Messages("latest", 99, 1, 100)
	for _, batch := range [][]bus.Message{first, second, last} {
		kafkatest.Accepted(t, b, batch)
	}
	s.Compact()
	kafkatest.Record(t, b, "group", "latest").Expect(t, slices.Concat(first[:5], second, last))
	s.awaitNoLag("group", "latest")
}

func TestAnExpiredOffsetIsReportedAndReadingGoesOn(t *testing.T) {
	t.Parallel()
	s := newServer(t, 1)
	var log logbook
	b := s.connect(log.config())
	messages := kafkatest.Messages("orders", 0, 30, 1)
	kafkatest.Accepted(t, b, messages[:10])
	stop := kafkatest.Subscribe(t, b, new(kafkatest.Journal).Handle, "group", "orders")
	s.awaitNoLag("group", "orders")
	stop()

	kafkatest.Accepted(t, b, messages[10:])
	require.NoError(t, s.DeleteRecords("orders", 0, 20)) // in the middle of a batch
	kafkatest.Record(t, b, "group", "orders").Expect(t, messages[20:])
	log.await(t, "may have expired")
}

func TestAFailingPartitionHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	s := newServer(t, 1)
	require.NoError(t, s.CreateTopic("broken", 1, nil))
	b := s.connect(kafka.Config{})
	fault := s.Fault(kfake.Fault{Keys: onFetch, Topic: "broken", Err: kerr.KafkaStorageError, Count: -1})
	good, held := kafkatest.Messages("orders", 0, 5, 1), kafkatest.Messages("broken", 0, 5, 1)
	kafkatest.Accepted(t, b, slices.Concat(held, good))
	journal := kafkatest.Record(t, b, "group", "orders", "broken")
	journal.Expect(t, good)
	fault.Remove()
	journal.Expect(t, slices.Concat(good, held))
}

func TestFetchingOverlapsHandlingWithinABound(t *testing.T) {
	t.Parallel()
	s := newServer(t, 1)
	b := s.connect(kafka.Config{})
	messages := padded(kafkatest.Messages("orders", 0, 2000, 10), 10_000)
	kafkatest.Accepted(t, b, messages)
	fetches := s.Fault(kfake.Fault{Keys: onFetch, Observe: true, Count: -1})
	heartbeats := s.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Heartbeat}, Observe: true, Count: -1})

	var journal kafkatest.Journal
	var sizes []int
	stop := kafkatest.Subscribe(t, b, func(ctx context.Context, batch []bus.Message) error {
		if sizes = append(sizes, len(batch)); len(sizes) == 1 {
			assert.NoError(t, fetches.Wait(ctx, 3))
			assert.NoError(t, heartbeats.Wait(ctx, heartbeats.Hits()+2)) // time to fetch too much
			assert.Zero(t, s.committed("group", "orders", 0))
		}
		return journal.Handle(ctx, batch)
	}, "group", "orders")
	journal.Expect(t, messages)
	stop()
	assert.Greater(t, sizes[1], 150, "what several fetches brought is one batch")
	assert.Less(t, slices.Max(sizes), 400, "a batch is 2 MiB and one reply at most")
}

func TestSubscribeReturnsWhatWaitingCannotMend(t *testing.T) {
	t.Parallel()
	orders := bus.Subscription{Group: "group", Topics: []string{"orders"}}
	for name, c := range map[string]struct {
		sub  bus.Subscription
		key  kmsg.Key
		err  *kerr.Error
		want string
	}{
		"no group":        {sub: bus.Subscription{Topics: orders.Topics}, want: "needs a Group"},
		"no topic":        {sub: bus.Subscription{Group: "group"}, want: "at least one topic"},
		"illegal topic":   {sub: bus.Subscription{Group: "group", Topics: []string{"a/b"}}, want: "no Kafka topic name"},
		"hidden topic":    {orders, kmsg.Metadata, kerr.TopicAuthorizationFailed, "Topic Authorization Failed"},
		"forbidden topic": {orders, kmsg.Fetch, kerr.TopicAuthorizationFailed, "Topic Authorization Failed"},
		"forbidden group": {orders, kmsg.JoinGroup, kerr.GroupAuthorizationFailed, "Group Authorization Failed"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newServer(t, 1)
			if c.err != nil {
				s.Fault(kfake.Fault{Keys: []kmsg.Key{c.key}, Err: c.err, Count: -1})
			}
			ctx, cancel := context.WithTimeout(t.Context(), kafkatest.Patience)
			defer cancel()
			assert.ErrorContains(t, s.connect(kafka.Config{}).Subscribe(ctx, c.sub, new(kafkatest.Journal).Handle), c.want)
		})
	}
}

func TestRefusalsFarApartDoNotAddUp(t *testing.T) {
	t.Parallel()
	s := newServer(t, 1, kfake.GroupMinSessionTimeout(time.Second))
	heartbeats := s.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Heartbeat}, Observe: true, Count: -1})
	journal := kafkatest.Record(t, s.connect(kafka.Config{Timeout: time.Second, SessionTimeout: time.Second}), "group", "orders")
	ctx, cancel := context.WithTimeout(t.Context(), kafkatest.Patience)
	defer cancel()
	for range 3 {
		require.NoError(t, heartbeats.Wait(ctx, heartbeats.Hits()+6)) // longer than a join can take
		require.NoError(t, s.Fault(kfake.Fault{Keys: onFetch, Err: kerr.TopicAuthorizationFailed}).Wait(ctx, 1))
	}
	messages := kafkatest.Messages("orders", 0, 1, 1)
	kafkatest.Accepted(t, s.connect(kafka.Config{}), messages)
	journal.Expect(t, messages)
}

func TestShutdownDoesNotWaitForAFrozenBroker(t *testing.T) {
	t.Parallel()
	s := newServer(t, 1)
	b := s.connect(kafka.Config{Timeout: time.Hour})
	var journal kafkatest.Journal
	stop := kafkatest.Subscribe(t, b, func(ctx context.Context, batch []bus.Message) error {
		s.freeze()
		return journal.Handle(ctx, batch)
	}, "group", "orders")
	kafkatest.Accepted(t, b, kafkatest.Messages("orders", 0, 1, 1))
	journal.Await(t, 1)

	var stopped atomic.Bool
	go func() {
		stop()
		stopped.Store(true)
	}()
	kafkatest.Eventually(t, stopped.Load, "Subscribe returns")
}

// BenchmarkSubscribe joins a group and drains a backlog. It includes the in-process broker's work.
func BenchmarkSubscribe(b *testing.B) {
	broker := newServer(b, 12).connect(kafka.Config{})
	const batches, size = 50, 2000
	messages := events(size)
	for range batches {
		kafkatest.Accepted(b, broker, messages)
	}
	b.ReportAllocs()
	for group := 0; b.Loop(); group++ {
		ctx, stop := context.WithCancel(b.Context())
		left := batches * size
		sub := bus.Subscription{Group: fmt.Sprint(group), Topics: []string{"orders"}}
		require.NoError(b, broker.Subscribe(ctx, sub, func(_ context.Context, batch []bus.Message) error {
			if left -= len(batch); left == 0 {
				stop()
			}
			return nil
		}))
		stop()
	}
	b.ReportMetric(float64(b.N*batches*size)/b.Elapsed().Seconds(), "messages/s")
}
