package bus_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/membus"
)

// The class of each result tells the relay what to do with that message.
func ExampleResult() {
	broker := membus.New()
	broker.SetFaults(membus.Faults{MaxMessageBytes: 20})

	results := broker.Publish(context.Background(), []bus.Message{
		{Topic: "orders", Key: "ord-1", Body: make([]byte, 100)},
		{Topic: "orders", Key: "ord-1"},
		{Topic: "orders", Key: "ord-2"},
	})
	for _, result := range results {
		switch {
		case result.Err == nil:
			fmt.Println("stored as", result.BrokerMessageID)
		case errors.Is(result.Err, bus.ErrRejected):
			fmt.Println("it can never pass")
		case errors.Is(result.Err, bus.ErrNotAttempted):
			fmt.Println("held back, to keep its key in order")
		default:
			fmt.Println("try later")
		}
	}
	// Output:
	// it can never pass
	// held back, to keep its key in order
	// stored as orders/0
}
