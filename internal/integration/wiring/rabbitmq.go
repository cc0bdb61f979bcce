package wiring

import (
	"errors"
	"fmt"
	"math"
	"testing"

	wm "github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/adapters/watermill"
)

// RabbitMQ connects through watermill-amqp. A topic is a fanout exchange, with one queue for each group.
func RabbitMQ(t testing.TB, url string) Broker {
	t.Helper()
	amqpPublisher, err := amqp.NewPublisher(RabbitMQConfig(url, ""), wm.NopLogger{})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, amqpPublisher.Close()) })

	publisher, err := watermill.NewPublisher(amqpPublisher, watermill.PublisherConfig{
		QueuesAreBound:  true,
		MaxMessageBytes: MaxMessageBytes,
	})
	require.NoError(t, err)
	return Broker{Publisher: publisher, Subscriber: RabbitMQSubscriber(t, url), CreateTopic: func(topic string, groups []string) error {
		for _, group := range groups {
			subscriber, err := amqp.NewSubscriber(RabbitMQConfig(url, group), wm.NopLogger{})
			if err != nil {
				return err
			}
			if err := errors.Join(subscriber.SubscribeInitialize(topic), subscriber.Close()); err != nil {
				return err
			}
		}
		return nil
	}}
}

// RabbitMQSubscriber is the subscriber of [RabbitMQ] alone. It connects when Subscribe is called.
func RabbitMQSubscriber(t testing.TB, url string) *watermill.Subscriber {
	t.Helper()
	subscriber, err := watermill.NewSubscriber(func(group string) (message.Subscriber, error) {
		return amqp.NewSubscriber(RabbitMQConfig(url, group), wm.NopLogger{})
	}, watermill.SubscriberConfig{})
	require.NoError(t, err)
	return subscriber
}

// RabbitMQConfig is watermill-amqp's durable preset, with what it lacks to lose nothing and keep order.
func RabbitMQConfig(url, group string) amqp.Config {
	config := amqp.NewDurablePubSubConfig(url, amqp.GenerateQueueNameTopicNameWithSuffix(group))
	config.Publish.ConfirmDelivery = true
	config.Queue.Arguments = amqp091.Table{
		"x-queue-type":             "quorum",
		"x-single-active-consumer": true,
		"x-delivery-limit":         math.MaxInt32,
	}
	config.Marshaler = textHeaders{}
	config.TopologyBuilder = &existingExchanges{}
	return config
}

// textHeaders takes the numbers that RabbitMQ adds to a redelivery's headers.
type textHeaders struct{ amqp.DefaultMarshaler }

func (m textHeaders) Unmarshal(delivery amqp091.Delivery) (*message.Message, error) {
	for name, value := range delivery.Headers {
		delivery.Headers[name] = fmt.Sprint(value)
	}
	return m.DefaultMarshaler.Unmarshal(delivery)
}

// existingExchanges makes publishing fail until a subscriber has declared the topic.
type existingExchanges struct{ amqp.DefaultTopologyBuilder }

func (*existingExchanges) ExchangeDeclare(channel *amqp091.Channel, name string, config amqp.Config) error {
	return channel.ExchangeDeclarePassive(name, config.Exchange.Type, true, false, false, false, nil)
}
