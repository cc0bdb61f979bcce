package membus_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/membus"
)

func Example() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	broker := membus.New()
	broker.Publish(ctx, []bus.Message{{Topic: "orders", Key: "ord-701", Body: []byte("accepted")}})

	sub := bus.Subscription{Group: "billing", Topics: []string{"orders"}}
	err := broker.Subscribe(ctx, sub, func(_ context.Context, batch []bus.Message) error {
		fmt.Println(batch[0].Origin, string(batch[0].Body))
		stop()
		return nil
	})
	fmt.Println(err, broker.Lag("billing", "orders"))
	// Output:
	// orders/0 accepted
	// <nil> 0
}

func ExampleBus_SetFaults() {
	broker := membus.New()
	broker.SetFaults(membus.Faults{Down: true})

	results := broker.Publish(context.Background(), []bus.Message{{Topic: "orders"}})
	fmt.Println(errors.Is(results[0].Err, bus.ErrBrokerDown), len(broker.Messages("orders")))
	// Output: true 0
}
