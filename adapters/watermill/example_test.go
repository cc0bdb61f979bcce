package watermill_test

import (
	"context"
	"fmt"
	"log"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"

	"github.com/parcelflow/waybill/adapters/watermill"
	"github.com/parcelflow/waybill/bus"
)

func Example() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	pubSub := gochannel.NewGoChannel(gochannel.Config{Persistent: true}, nil)
	defer pubSub.Close()

	publisher, err := watermill.NewPublisher(pubSub, watermill.PublisherConfig{})
	if err != nil {
		log.Panic(err)
	}
	subscriber, err := watermill.NewSubscriber(func(group string) (message.Subscriber, error) {
		return pubSub, nil
	}, watermill.SubscriberConfig{})
	if err != nil {
		log.Panic(err)
	}

	publisher.Publish(ctx, []bus.Message{{Topic: "orders", Key: "ord-701", Body: []byte("accepted")}})
	sub := bus.Subscription{Group: "billing", Topics: []string{"orders"}}
	err = subscriber.Subscribe(ctx, sub, func(_ context.Context, batch []bus.Message) error {
		fmt.Println(batch[0].Key, string(batch[0].Body))
		stop()
		return nil
	})
	fmt.Println(err)
	// Output:
	// ord-701 accepted
	// <nil>
}

func ExampleHandler() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	pubSub := gochannel.NewGoChannel(gochannel.Config{Persistent: true}, nil)
	defer pubSub.Close()
	if err := pubSub.Publish("orders", message.NewMessage("1", []byte("accepted"))); err != nil {
		log.Panic(err)
	}

	// In a service, this is an inbox consumer's Deliver method.
	deliver := func(_ context.Context, batch []bus.Message) error {
		fmt.Println(batch[0].Topic, string(batch[0].Body))
		stop()
		return nil
	}
	router, err := message.NewRouter(message.RouterConfig{}, nil)
	if err != nil {
		log.Panic(err)
	}
	router.AddConsumerHandler("billing", "orders", pubSub, watermill.Handler(deliver))
	fmt.Println(router.Run(ctx))
	// Output:
	// orders accepted
	// <nil>
}

func ExampleNewPublisher_unsafe() {
	_, err := watermill.NewPublisher(gochannel.NewGoChannel(gochannel.Config{}, nil), watermill.PublisherConfig{})
	fmt.Println(err)
	// Output: watermill: *gochannel.GoChannel: these settings can lose or strand messages: set Persistent, or a message with no subscriber is dropped
}
