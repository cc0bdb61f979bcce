// Package events is all that ParcelFlow's services share: the events that pass between them.
package events

import "github.com/parcelflow/waybill/envelope"

// The topics. In each, an order is one stream.
const (
	Orders       = "orders"
	Fulfillments = "fulfillments"
)

// The events.
var (
	OrderAccepted        = envelope.Define[OrderAcceptedV1](Orders, "OrderAccepted", 1)
	ExpressOrderAccepted = envelope.Define[OrderAcceptedV2](Orders, "OrderAccepted", 2)
	OrderCancelled       = envelope.Define[OrderCancelledV1](Orders, "OrderCancelled", 1)
	FulfillmentStarted   = envelope.Define[FulfillmentStartedV1](Fulfillments, "FulfillmentStarted", 1)
)

// OrderAcceptedV1 says that an order has its stock and its payment.
type OrderAcceptedV1 struct {
	SKU      string `json:"sku"`
	Quantity int    `json:"quantity"`
	Country  string `json:"country"`
	Email    string `json:"email"`
}

// OrderAcceptedV2 adds express delivery.
type OrderAcceptedV2 struct {
	OrderAcceptedV1
	Express bool `json:"express"`
}

// OrderCancelledV1 says that the customer withdrew an order.
type OrderCancelledV1 struct {
	Actor string `json:"actor"`
}

// FulfillmentStartedV1 says that a depot has taken an order on.
type FulfillmentStartedV1 struct {
	FulfillmentID string `json:"fulfillmentId"`
}
