package envelope

import (
	"strings"

	"github.com/parcelflow/waybill/bus"
)

// erasedHeader holds the events table's column "erased". Only Debezium sends it.
const erasedHeader = "waybill_erased"

// Debezium is the [Codec] of a consumer whose producer runs Debezium's outbox
// Event Router, with the settings in examples/debezium, in place of a relay.
//
// Those settings make a binary-mode CloudEvent of each row. What they cannot do
// is done here: an erased row, which a snapshot may hold, becomes its marker.
// Any other message is read as [CloudEvents] reads it, so a producer can move
// between a relay and Debezium while its consumers run.
type Debezium struct{}

// Encode implements [Codec]. It writes what [CloudEvents] writes.
func (Debezium) Encode(event Event) (bus.Message, error) { return CloudEvents{}.Encode(event) }

// Decode implements [Codec].
func (Debezium) Decode(message bus.Message) (Event, error) {
	var text string
	for name, value := range message.Headers {
		if strings.EqualFold(name, erasedHeader) {
			text = max(text, strings.ToLower(value)) // of two answers, "true" is the safe one
		}
	}
	if text == "" {
		return CloudEvents{}.Decode(message)
	}
	attrs := binaryAttributes(message.Headers)
	erased, ok := parseBool(text)
	// Every row has a tenant, so none here means that the settings left it out.
	attrs.cutShort = !ok || attrs.values[attrTenant] == ""
	header, err := attrs.header(message.Topic)
	event := Event{Header: header, Data: message.Body}
	switch {
	case !ok:
		err = invalid(erasedHeader, "%.64q is not true or false: check the connector's header.converter", text)
	case err == nil && attrs.cutShort:
		err = invalid("tenantid", "is missing: check the connector's table.fields.additional.placement")
	case erased:
		event = event.Marker()
	}
	return event, err
}
