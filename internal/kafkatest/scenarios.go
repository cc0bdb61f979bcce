package kafkatest

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/parcelflow/waybill/adapters/kafka"
	"github.com/parcelflow/waybill/bus"
)

// Peer returns a client of another library, which closes with the test.
func Peer(t testing.TB, brokers []string, options ...kgo.Opt) *kgo.Client {
	t.Helper()
	client, err := kgo.NewClient(append(options, kgo.SeedBrokers(brokers...))...)
	require.NoError(t, err)
	t.Cleanup(client.Close)
	return client
}

// Produce has a peer write messages.
func Produce(t testing.TB, peer *kgo.Client, messages []bus.Message) {
	t.Helper()
	var records []*kgo.Record
	for _, m := range messages {
		r := &kgo.Record{Topic: m.Topic, Key: []byte(m.Key), Value: m.Body}
		for name, value := range m.Headers {
			r.Headers = append(r.Headers, kgo.RecordHeader{Key: name, Value: []byte(value)})
		}
		records = append(records, r)
	}
	require.NoError(t, peer.ProduceSync(t.Context(), records...).FirstErr())
}

// Transactions interleaves committed and aborted transactions with plain
// messages on a topic of one partition. The group named like the topic reads
// along, and another reads afterwards. Both must get the committed ones alone.
func Transactions(t testing.TB, brokers []string, topic string) {
	t.Helper()
	b := Connect(t, kafka.Config{Brokers: brokers})
	live := Record(t, b, topic, topic)
	alice := Peer(t, brokers, kgo.TransactionalID(topic+"-alice"))
	bob := Peer(t, brokers, kgo.TransactionalID(topic+"-bob"))
	next := 0
	three := func() []bus.Message {
		next += 3
		return Messages(topic, next, 3, 1)
	}
	begin := func(peer *kgo.Client) []bus.Message {
		require.NoError(t, peer.BeginTransaction())
		messages := three()
		Produce(t, peer, messages)
		return messages
	}
	end := func(peer *kgo.Client, how kgo.TransactionEndTry) {
		require.NoError(t, peer.EndTransaction(t.Context(), how))
	}

	want := three()
	Relay(t, b, want)
	live.Expect(t, want)

	begin(alice)
	want = slices.Concat(want, begin(bob), three())
	Relay(t, b, want[len(want)-3:])
	Produce(t, alice, three())
	end(bob, kgo.TryCommit)
	end(alice, kgo.TryAbort)

	want = append(want, begin(alice)...) // an abort does not taint its producer
	begin(bob)
	end(alice, kgo.TryCommit)
	end(bob, kgo.TryAbort)
	live.Expect(t, want)

	want = append(want, three()...)
	Relay(t, b, want[len(want)-3:])
	begin(alice)
	end(alice, kgo.TryAbort) // the log ends with a marker
	live.Expect(t, want)
	Record(t, b, topic+"-late", topic).Expect(t, want)
}

// MorePartitions grows a topic from one partition to three, under a publisher
// and the group named like the topic. Both must take up the new ones.
func MorePartitions(t testing.TB, brokers []string, topic string) {
	t.Helper()
	b := Connect(t, kafka.Config{Brokers: brokers})
	journal := Record(t, b, topic, topic)
	sent := Messages(topic, 0, 20, 20)
	Relay(t, b, sent)
	journal.Expect(t, sent)

	request := kmsg.NewPtrCreatePartitionsRequest()
	request.Topics = []kmsg.CreatePartitionsRequestTopic{{Topic: topic, Count: 3}}
	response, err := request.RequestWith(t.Context(), Peer(t, brokers))
	require.NoError(t, err)
	require.Zero(t, response.Topics[0].ErrorCode)

	Eventually(t, func() bool {
		more := Messages(topic, len(sent), 1, len(sent)+1) // a new key, since old ones move
		sent = append(sent, more...)
		return strings.HasPrefix(Accepted(t, b, more)[0], topic+"/2/")
	}, "the publisher uses a new partition")
	journal.Expect(t, sent)
}
