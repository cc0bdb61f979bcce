package kafka_test

import (
	"context"
	"fmt"
	"log"

	"github.com/parcelflow/waybill/adapters/kafka"
	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/internal/devserver/devkafka"
)

func Example() {
	server, err := devkafka.Start(devkafka.Config{Topics: []string{"orders"}, Partitions: 1})
	if err != nil {
		log.Panic(err)
	}
	defer server.Close()
	addresses := server.ListenAddrs()

	broker, err := kafka.New(kafka.Config{Brokers: addresses})
	if err != nil {
		log.Panic(err)
	}
	defer broker.Close()

	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	results := broker.Publish(ctx, []bus.Message{{Topic: "orders", Key: "ord-701", Body: []byte("accepted")}})
	fmt.Println("stored as", results[0].BrokerMessageID)

	sub := bus.Subscription{Group: "fulfillment", Topics: []string{"orders"}}
	err = broker.Subscribe(ctx, sub, func(ctx context.Context, messages []bus.Message) error {
		fmt.Printf("%s: %s\n", messages[0].Key, messages[0].Body)
		stop()
		return nil
	})
	fmt.Println("stopped with", err)
	// Output:
	// stored as orders/0/0
	// ord-701: accepted
	// stopped with <nil>
}
