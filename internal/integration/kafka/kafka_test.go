package kafka_test

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/sasl"
	"github.com/segmentio/kafka-go/sasl/plain"
	"github.com/segmentio/kafka-go/sasl/scram"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/adapters/kafka"
	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/bustest"
	"github.com/parcelflow/waybill/internal/integration/servers"
	"github.com/parcelflow/waybill/internal/kafkatest"
)

func scramLogin(t *testing.T, algorithm scram.Algorithm, password string) sasl.Mechanism {
	mechanism, err := scram.Mechanism(algorithm, servers.KafkaUser, password)
	require.NoError(t, err)
	return mechanism
}

func overTLS(mechanism sasl.Mechanism) kafka.Config {
	return kafka.Config{Brokers: []string{broker.SASLAddr()}, TLS: broker.TLS(), SASL: mechanism}
}

func TestKitWithSCRAMOverTLS(t *testing.T) {
	bustest.Run(t, func(t *testing.T) bustest.Broker {
		b := kafkatest.Connect(t, overTLS(scramLogin(t, scram.SHA512, servers.KafkaPassword)))
		return bustest.Broker{
			Publisher: b, Subscriber: b, MaxMessageBytes: 1_048_588, // Kafka's default
			CreateTopic: func(topic string, _ []string) error { return broker.CreateTopic(t.Context(), topic, 3, nil) },
			Interrupt: func() func() {
				require.NoError(t, broker.Stop(t.Context()))
				return func() { require.NoError(t, broker.Start(t.Context())) }
			},
			WrongLogin: func() (bus.Publisher, bus.Subscriber, error) {
				b := kafkatest.Connect(t, overTLS(scramLogin(t, scram.SHA512, "wrong")))
				return b, b, nil
			},
		}
	})
}

func TestBrokerIsKilledUnderLoad(t *testing.T) {
	topic, b := newTopic(t, 6, nil), connect(t)
	var journal kafkatest.Journal
	for range 2 {
		kafkatest.Subscribe(t, connect(t), journal.Handle, topic, topic)
	}
	const batch, keys = 100, 40
	var sent, pending []bus.Message
	var outages int
	loading, stopLoad := context.WithTimeout(t.Context(), 5*kafkatest.Patience)
	var load sync.WaitGroup
	defer load.Wait()
	defer stopLoad()
	load.Go(func() {
		for ; loading.Err() == nil; time.Sleep(20 * time.Millisecond) {
			if len(pending) == 0 {
				pending = kafkatest.Messages(topic, len(sent), batch, keys)
				sent = append(sent, pending...)
			}
			var failed []bus.Message
			for i, result := range b.Publish(t.Context(), pending) {
				if result.Err != nil {
					assert.NotErrorIs(t, result.Err, bus.ErrRejected)
					failed = append(failed, pending[i])
				}
				if errors.Is(result.Err, bus.ErrBrokerDown) {
					outages++
				}
			}
			pending = failed
		}
	})

	journal.Await(t, 20*batch)
	broker.Kill()
	require.NoError(t, broker.Start(t.Context()))
	journal.Await(t, len(journal.Await(t, 0))+20*batch)
	stopLoad()
	load.Wait()
	kafkatest.Relay(t, b, pending)

	assert.Positive(t, outages)
	journal.Expect(t, sent)
	awaitNoLag(t, topic, topic, 6)
}

// awaitNoLag waits until the group has committed the end of every partition.
func awaitNoLag(t *testing.T, group, topic string, partitions int) {
	t.Helper()
	transport := new(kafkago.Transport)
	defer transport.CloseIdleConnections()
	client := kafkago.Client{Addr: kafkago.TCP(broker.Addr()), Transport: transport}
	var ends []kafkago.OffsetRequest
	for p := range partitions {
		ends = append(ends, kafkago.LastOffsetOf(p))
	}
	kafkatest.Eventually(t, func() bool {
		committed, err := client.ConsumerOffsets(t.Context(), kafkago.TopicAndGroup{Topic: topic, GroupId: group})
		require.NoError(t, err)
		listed, err := client.ListOffsets(t.Context(), &kafkago.ListOffsetsRequest{Topics: map[string][]kafkago.OffsetRequest{topic: ends}})
		require.NoError(t, err)
		require.Len(t, listed.Topics[topic], partitions)
		return !slices.ContainsFunc(listed.Topics[topic], func(p kafkago.PartitionOffsets) bool { return committed[p.Partition] != p.LastOffset })
	}, "the group has no lag")
}

func TestLoginsPass(t *testing.T) {
	t.Parallel()
	for name, config := range map[string]kafka.Config{
		"PLAIN":         overTLS(plain.Mechanism{Username: servers.KafkaUser, Password: servers.KafkaPassword}),
		"SCRAM-SHA-256": overTLS(scramLogin(t, scram.SHA256, servers.KafkaPassword)),
		"mutual TLS":    {Brokers: []string{broker.MutualTLSAddr()}, TLS: broker.MutualTLS()},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			topic, b := newTopic(t, 2, nil), kafkatest.Connect(t, config)
			messages := kafkatest.Messages(topic, 0, 10, 3)
			kafkatest.Relay(t, b, messages)
			kafkatest.Record(t, b, topic, topic).Expect(t, messages)
		})
	}
}

func TestRefusalsAreNamedAndBlameNoMessage(t *testing.T) {
	t.Parallel()
	mutual := []string{broker.MutualTLSAddr()}
	for name, c := range map[string]struct {
		config kafka.Config
		want   string
		final  bool // whether it can be told from an outage
	}{
		"wrong password":        {overTLS(plain.Mechanism{Username: servers.KafkaUser, Password: "wrong"}), "SASL Authentication Failed", true},
		"untrusted broker":      {kafka.Config{Brokers: mutual, TLS: &tls.Config{}}, "certificate", true},
		"no client certificate": {kafka.Config{Brokers: mutual, TLS: broker.TLS()}, "", true},
		"login not expected":    {kafka.Config{Brokers: []string{broker.Addr()}, SASL: plain.Mechanism{}, AllowCleartextLogin: true}, "SASL", true},
		"no login":              {overTLS(nil), "check Config.TLS and Config.SASL", false},
		"no TLS":                {kafka.Config{Brokers: mutual}, "check Config.TLS and Config.SASL", false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := kafkatest.Connect(t, c.config)
			err := b.Publish(t.Context(), kafkatest.Messages("orders", 0, 1, 1))[0].Err
			t.Log(err)
			require.ErrorIs(t, err, bus.ErrBrokerDown)
			assert.ErrorContains(t, err, c.want)
			if c.final {
				ctx, cancel := context.WithTimeout(t.Context(), kafkatest.Patience)
				defer cancel()
				err = b.Subscribe(ctx, bus.Subscription{Group: "refused", Topics: []string{"orders"}}, new(kafkatest.Journal).Handle)
				assert.ErrorContains(t, err, "was refused")
			}
		})
	}
}

func TestAbortedTransactionsAreNeverDelivered(t *testing.T) {
	t.Parallel()
	topic := newTopic(t, 1, nil)
	kafkatest.Transactions(t, []string{broker.Addr()}, topic)
	awaitNoLag(t, topic, topic, 1)
}

func TestACompactedTopicIsReadToItsEnd(t *testing.T) {
	t.Parallel()
	topic := newTopic(t, 1, map[string]string{"cleanup.policy": "compact", "segment.ms": "50", "min.cleanable.dirty.ratio": "0"})
	b := connect(t)
	// The cleaner keeps the last batch of an idempotent producer, though it empties it.
	kafkatest.Produce(t, kafkatest.Peer(t, []string{broker.Addr()}), kafkatest.Messages(topic, 0, 10, 10))
	kafkatest.Relay(t, b, kafkatest.Messages(topic, 10, 10, 10))
	kafkatest.Relay(t, b, kafkatest.Messages(topic, 25, 5, 10)) // cuts the tail off the batch before
	want := slices.Concat(kafkatest.Messages(topic, 10, 5, 10), kafkatest.Messages(topic, 25, 5, 10))

	var group string
	kafkatest.Eventually(t, func() bool {
		// Only closed segments are compacted, and only a write closes one.
		last := bus.Message{Topic: topic, Key: rand.Text()}
		kafkatest.Relay(t, b, []bus.Message{last})
		var journal kafkatest.Journal
		want, group = append(want, last), rand.Text()
		defer kafkatest.Subscribe(t, b, journal.Handle, group, topic)()
		kafkatest.Eventually(t, func() bool {
			return slices.ContainsFunc(journal.Messages(), func(m bus.Message) bool { return m.Key == last.Key })
		}, "the last message arrives")
		return assert.ObjectsAreEqual(kafkatest.Streams(want), kafkatest.Streams(journal.Messages()))
	}, "a reader gets the newest message of each key, and no other")
	awaitNoLag(t, group, topic, 1)
}

func TestAddedPartitionsAreWrittenAndRead(t *testing.T) {
	t.Parallel()
	topic := newTopic(t, 1, nil)
	kafkatest.MorePartitions(t, []string{broker.Addr()}, topic)
}
