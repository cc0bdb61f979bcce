package envelope_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
)

func ExampleDefine() {
	type OrderAcceptedV1 struct {
		Cents int `json:"cents"`
	}
	OrderAccepted := envelope.Define[OrderAcceptedV1]("orders", "OrderAccepted", 1)
	draft := OrderAccepted.New(envelope.Key{Tenant: "tn-a", Aggregate: "ord-701"}, OrderAcceptedV1{Cents: 1250})

	// A writer seals the draft when it appends it, and a consumer decodes the event for its handler.
	event, err := draft.Seal(context.Background(), "order-service", "")
	if err != nil {
		log.Fatal(err)
	}
	handled, err := OrderAccepted.Decode(event)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(event.Stream(), string(event.Data), handled.Data.Cents)
	// Output: order-service/orders/tn-a/ord-701 {"cents":1250} 1250
}

func ExampleDefinition_WithValidation() {
	Refunded := envelope.Define[int]("payments", "Refunded", 1).WithValidation(func(cents int) error {
		if cents <= 0 {
			return errors.New("a refund must be positive")
		}
		return nil
	})
	_, err := Refunded.New(envelope.Key{Tenant: "tn-a", Aggregate: "pay-1"}, -5).Seal(context.Background(), "billing", "")
	fmt.Println(err)
	// Output: invalid event: data: a refund must be positive
}

func ExampleCloudEvents() {
	event, err := envelope.CloudEvents{}.Decode(bus.Message{Topic: "orders", Body: []byte(`{
		"specversion": "1.0", "id": "evt-1", "source": "/shop", "type": "OrderAccepted",
		"time": "2026-03-04T10:36:07+05:30", "tenantId": "tn-a", "subject": "ord-701",
		"data": {"cents": 1250}
	}`)})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(event.TenantID, event.AggregateID, event.OccurredAt, string(event.Data))
	// Output: tn-a ord-701 2026-03-04 05:06:07 +0000 UTC {"cents": 1250}
}

func ExampleWatermill() {
	codec := envelope.Watermill{Source: "order-service", TenantKey: "org"}
	event, err := codec.Decode(bus.Message{Topic: "orders", Body: []byte(`{"cents":1250}`), Headers: map[string]string{
		"_watermill_message_uuid": "evt-1", "name": "shop.OrderAccepted", "org": "tn-a", "actor": "zoe",
	}})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(event.EventID, event.EventType, event.TenantID, event.Metadata)
	// Output: evt-1 shop.OrderAccepted tn-a map[actor:zoe]
}

func ExampleFieldError() {
	event, err := envelope.CloudEvents{}.Decode(bus.Message{Headers: map[string]string{
		"ce_specversion": "1.0", "ce_id": "evt-1", "ce_time": "2026-03-04 05:06:07",
	}})
	if problem, ok := errors.AsType[*envelope.FieldError](err); ok {
		fmt.Printf("%s: %s: %v\n", event.EventID, problem.Field, problem.Err)
	}
	// Output: evt-1: time: "2026-03-04 05:06:07" is not an ISO 8601 time with an offset
}
