package watermill_test

import (
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/adapters/watermill"
	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/bustest"
	"github.com/parcelflow/waybill/internal/integration/servers"
	"github.com/parcelflow/waybill/internal/integration/wiring"
)

// saramaConfig is what watermill-kafka needs in order to lose nothing and keep order.
func saramaConfig() (*sarama.Config, kafka.MarshalerUnmarshaler) {
	config := kafka.DefaultSaramaSyncPublisherConfig()
	config.Version = sarama.V3_6_0_0
	config.Producer.RequiredAcks = sarama.WaitForAll
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	return config, kafka.NewWithPartitioningMarshaler(watermill.PartitionKey)
}

// kafkaClients is [saramaConfig] with short pauses, which only make the tests quick.
func kafkaClients(addr string, change func(*sarama.Config)) (func() (*kafka.Publisher, error), opener) {
	config, marshaler := saramaConfig()
	config.Producer.Retry.Max = 2
	config.Metadata.Retry.Backoff = 50 * time.Millisecond
	config.Consumer.Retry.Backoff = 100 * time.Millisecond
	config.Consumer.MaxWaitTime = 100 * time.Millisecond
	config.Consumer.Group.Heartbeat.Interval = 200 * time.Millisecond
	config.Consumer.Group.Rebalance.Retry.Backoff = 100 * time.Millisecond
	change(config)
	newPublisher := func() (*kafka.Publisher, error) {
		return kafka.NewPublisher(kafka.PublisherConfig{Brokers: []string{addr}, Marshaler: marshaler, OverwriteSaramaConfig: config}, nil)
	}
	return newPublisher, func(group string) (message.Subscriber, error) {
		return kafka.NewSubscriber(kafka.SubscriberConfig{
			Brokers: []string{addr}, Unmarshaler: marshaler, OverwriteSaramaConfig: config, ConsumerGroup: group,
		}, nil)
	}
}

func TestKafka(t *testing.T) {
	t.Parallel()
	server := servers.NewKafka(t, servers.KafkaConfig{Secure: true})

	t.Run("UnsafeSettings", func(t *testing.T) {
		for _, acks := range []sarama.RequiredAcks{sarama.NoResponse, sarama.WaitForLocal} {
			newPublisher, open := kafkaClients(server.Addr(), func(config *sarama.Config) {
				config.Producer.RequiredAcks = acks
				config.Consumer.Offsets.Initial = sarama.OffsetNewest
			})
			publisher, err := newPublisher()
			require.NoError(t, err)
			expectUnsafePublisher(t, publisher, "WaitForAll")
			expectUnsafeSubscriber(t, open, "OffsetOldest")
		}
	})

	bustest.Run(t, func(t *testing.T) bustest.Broker {
		newPublisher, open := kafkaClients(server.Addr(), func(*sarama.Config) {})
		publisher, err := newPublisher()
		require.NoError(t, err)
		return bustest.Broker{
			Publisher:   adaptPublisher(t, publisher),
			Subscriber:  adaptSubscriber(t, open),
			CreateTopic: func(topic string, _ []string) error { return server.CreateTopic(t.Context(), topic, 4, nil) },
			Interrupt: func() func() {
				require.NoError(t, server.Stop(t.Context()))
				return func() { require.NoError(t, server.Start(t.Context())) }
			},
			WrongLogin: func() (bus.Publisher, bus.Subscriber, error) {
				newPublisher, open := kafkaClients(server.SASLAddr(), func(config *sarama.Config) {
					config.Net.TLS.Enable, config.Net.TLS.Config = true, server.TLS()
					config.Net.SASL.Enable, config.Net.SASL.User, config.Net.SASL.Password = true, servers.KafkaUser, "wrong"
				})
				require.ErrorIs(t, subscribeBriefly(t, adaptSubscriber(t, open)), sarama.ErrSASLAuthenticationFailed)
				_, err := newPublisher()
				require.ErrorIs(t, err, sarama.ErrSASLAuthenticationFailed)
				return nil, nil, err
			},
			MaxMessageBytes: wiring.MaxMessageBytes,
		}
	})
}
