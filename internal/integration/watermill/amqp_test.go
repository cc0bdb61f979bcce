package watermill_test

import (
	"path"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	wm "github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/adapters/watermill"
	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/bustest"
	"github.com/parcelflow/waybill/internal/integration/servers"
	"github.com/parcelflow/waybill/internal/integration/wiring"
)

func TestRabbitMQ(t *testing.T) {
	t.Parallel()
	url := servers.RabbitMQ(t)

	t.Run("UnsafeSettings", func(t *testing.T) {
		config := amqp.NewNonDurablePubSubConfig(url, amqp.GenerateQueueNameTopicName)
		config.Publish.Transactional, config.Publish.ChannelPoolSize = true, 1
		config.Consume.NoRequeueOnNack = true
		config.Queue.AutoDelete, config.Queue.Exclusive = true, true
		config.Queue.Arguments = wiring.RabbitMQConfig(url, "").Queue.Arguments
		publisher, err := amqp.NewPublisher(config, wm.NopLogger{})
		require.NoError(t, err)
		expectUnsafePublisher(t, publisher,
			"ConfirmDelivery", "Transactional", "NotPersistentDeliveryMode", "Exchange.Durable", "ChannelPoolSize", "QueuesAreBound")
		expectUnsafeSubscriber(t, func(string) (message.Subscriber, error) { return amqp.NewSubscriber(config, wm.NopLogger{}) },
			"NoRequeueOnNack", "Queue.Durable", "AutoDelete", "Exclusive", "quorum")
	})

	t.Run("AForbiddenExchangeIsNoOutage", func(t *testing.T) {
		publisher := declaringPublisher(t, url)
		err := publisher.Publish(t.Context(), []bus.Message{{Topic: "amq.reserved"}})[0].Err
		require.ErrorContains(t, err, "ACCESS_REFUSED")
		require.NotErrorIs(t, err, bus.ErrBrokerDown)
		require.NotErrorIs(t, err, bus.ErrRejected)
		require.NoError(t, publisher.Publish(t.Context(), []bus.Message{{Topic: "allowed"}})[0].Err)
	})

	t.Run("HeadersLargerThanAFrameAreRejectedUnsent", func(t *testing.T) {
		withMetadata := func(size int) []bus.Message {
			return []bus.Message{{Topic: "framed", Headers: map[string]string{"ce_metadata": strings.Repeat("x", size)}}}
		}
		publisher := declaringPublisher(t, url)
		require.ErrorIs(t, publisher.Publish(t.Context(), withMetadata(128<<10))[0].Err, bus.ErrRejected)
		require.NoError(t, publisher.Publish(t.Context(), withMetadata(126<<10))[0].Err)
	})

	bustest.Run(t, func(t *testing.T) bustest.Broker {
		if path.Base(t.Name()) == "Reconnect" && raceDetectorIsOn() {
			t.Skip("watermill-amqp v3.0.2 has a data race of its own when it reconnects: run this check without -race")
		}
		proxied, interrupt := wiring.Proxy(t, url)
		broker := wiring.RabbitMQ(t, proxied)
		return bustest.Broker{
			Publisher:   broker.Publisher,
			Subscriber:  broker.Subscriber,
			CreateTopic: broker.CreateTopic,
			Interrupt:   interrupt,
			WrongLogin: func() (bus.Publisher, bus.Subscriber, error) {
				wrong := wiring.WithWrongPassword(t, url)
				require.ErrorContains(t, subscribeBriefly(t, wiring.RabbitMQSubscriber(t, wrong)), "403")
				_, err := amqp.NewPublisher(wiring.RabbitMQConfig(wrong, ""), wm.NopLogger{})
				require.ErrorContains(t, err, "403")
				return nil, nil, err
			},
			MaxMessageBytes: wiring.MaxMessageBytes,
		}
	})
}

// declaringPublisher declares each topic's exchange, as watermill-amqp does by default.
func declaringPublisher(t *testing.T, url string) bus.Publisher {
	t.Helper()
	config := wiring.RabbitMQConfig(url, "")
	config.TopologyBuilder = &amqp.DefaultTopologyBuilder{}
	publisher, err := amqp.NewPublisher(config, wm.NopLogger{})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, publisher.Close()) })
	adapted, err := watermill.NewPublisher(publisher, watermill.PublisherConfig{QueuesAreBound: true})
	require.NoError(t, err)
	return adapted
}

func raceDetectorIsOn() bool {
	build, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}
