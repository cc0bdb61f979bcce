package nats_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"time"

	natsgo "github.com/nats-io/nats.go"

	"github.com/parcelflow/waybill/adapters/nats"
	"github.com/parcelflow/waybill/bus"
)

// A service can start while NATS is down. Its relay then backs off.
func ExampleConnect() {
	silentServer, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Panic(err)
	}
	defer silentServer.Close()

	broker, err := nats.Connect("nats://"+silentServer.Addr().String(), nats.Config{
		Options: []natsgo.Option{natsgo.UserInfo("order-service", "secret"), natsgo.Timeout(50 * time.Millisecond)},
	})
	if err != nil {
		log.Panic(err)
	}
	defer broker.Close()

	results := broker.Publish(context.Background(), []bus.Message{{ID: "evt-1", Topic: "orders", Key: "ord-701"}})
	fmt.Println(errors.Is(results[0].Err, bus.ErrBrokerDown))
	// Output: true
}
