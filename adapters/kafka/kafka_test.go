package kafka_test

import (
	"crypto/tls"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/segmentio/kafka-go/compress"
	"github.com/segmentio/kafka-go/sasl/plain"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/parcelflow/waybill/adapters/kafka"
	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/bustest"
	"github.com/parcelflow/waybill/internal/kafkatest"
)

func TestKit(t *testing.T) {
	t.Parallel()
	bustest.Run(t, func(t *testing.T) bustest.Broker {
		s := newServer(t, 1, kfake.NumBrokers(3), kfake.EnableSASL(), kfake.Superuser("PLAIN", "waybill", "right"))
		login := func(password string) *kafka.Bus {
			return s.connect(kafka.Config{SASL: plain.Mechanism{Username: "waybill", Password: password}, AllowCleartextLogin: true})
		}
		b := login("right")
		return bustest.Broker{
			Publisher: b, Subscriber: b, MaxMessageBytes: 1 << 16,
			CreateTopic: func(topic string, _ []string) error {
				if s.TopicInfo(topic) != nil {
					return nil
				}
				return s.CreateTopic(topic, 4, map[string]string{"max.message.bytes": "65536"})
			},
			Interrupt: func() func() {
				s.cut(true)
				return s.restore
			},
			WrongLogin: func() (bus.Publisher, bus.Subscriber, error) {
				b := login("wrong")
				return b, b, nil
			},
		}
	})
}

func TestNewNamesTheBadSetting(t *testing.T) {
	t.Parallel()
	one := []string{"127.0.0.1:9092"}
	for want, config := range map[string]kafka.Config{
		"Brokers is empty":   {},
		"with no scheme":     {Brokers: []string{"PLAINTEXT://127.0.0.1:9092"}},
		"as host:port":       {Brokers: []string{"127.0.0.1"}},
		"at its commas":      {Brokers: []string{"127.0.0.1:9092,127.0.0.1:9093"}},
		"secret unencrypted": {Brokers: one, SASL: plain.Mechanism{Username: "waybill", Password: "secret"}},
		"Config.Compression": {Brokers: one, Compression: 9},
		"Config.Timeout":     {Brokers: one, Timeout: -1},
		"SessionTimeout":     {Brokers: one, SessionTimeout: 30},
	} {
		_, err := kafka.New(config)
		assert.ErrorContains(t, err, want)
	}
}

func TestOnlyAGivenTimeoutAsksTheRelayForMoreTime(t *testing.T) {
	t.Parallel()
	for timeout, want := range map[time.Duration]time.Duration{0: 0, 30 * time.Second: 40 * time.Second} {
		b, err := kafka.New(kafka.Config{Brokers: []string{"127.0.0.1:9092"}, Timeout: timeout})
		require.NoError(t, err)
		assert.Equal(t, want, b.Patience())
		require.NoError(t, b.Close())
	}
}

func TestEveryCodecIsSharedWithAnotherClient(t *testing.T) {
	t.Parallel()
	for ours, theirs := range map[compress.Compression]kgo.CompressionCodec{
		compress.None: kgo.NoCompression(), compress.Gzip: kgo.GzipCompression(), compress.Snappy: kgo.SnappyCompression(),
		compress.Lz4: kgo.Lz4Compression(), compress.Zstd: kgo.ZstdCompression(),
	} {
		t.Run(ours.String(), func(t *testing.T) {
			t.Parallel()
			s := newServer(t, 1)
			b := s.connect(kafka.Config{Compression: ours})
			messages := kafkatest.Messages("orders", 0, 200, 7)
			for i := range messages {
				messages[i].Headers = map[string]string{"ce_type": strings.Repeat("OrderAccepted", 80), "empty": ""}
			}
			kafkatest.Accepted(t, b, messages[:100])
			assert.Equal(t, ours != compress.None, s.PartitionInfo("orders", 0).NumBytes < 50_000, "is it compressed?")
			kafkatest.Produce(t, kafkatest.Peer(t, s.ListenAddrs(), kgo.ProducerBatchCompression(theirs)), messages[100:])

			assert.Equal(t, messages, s.stored("orders"))
			got := kafkatest.Record(t, b, "group", "orders").Await(t, len(messages))
			for i := range got {
				got[i].Origin = ""
			}
			assert.Equal(t, messages, got)
		})
	}
}

func TestSilentFirstBrokerIsPassedOver(t *testing.T) {
	t.Parallel()
	silent, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer silent.Close()
	s := newServer(t, 1)
	b := kafkatest.Connect(t, kafka.Config{Brokers: []string{silent.Addr().String(), " " + s.ListenAddrs()[0]}, Timeout: time.Hour})
	messages := kafkatest.Messages("orders", 0, 3, 1)
	kafkatest.Accepted(t, b, messages)
	kafkatest.Record(t, b, "group", "orders").Expect(t, messages)
}

func TestTLSToAPlainListenerIsAnOutage(t *testing.T) {
	t.Parallel()
	b := newServer(t, 1).connect(kafka.Config{TLS: &tls.Config{}, Timeout: 300 * time.Millisecond})
	requireAll(t, b.Publish(t.Context(), kafkatest.Messages("orders", 0, 1, 1)), bus.ErrBrokerDown)
}
