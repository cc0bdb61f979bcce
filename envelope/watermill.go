package envelope

import (
	"cmp"
	"strings"

	"github.com/parcelflow/waybill/bus"
)

// watermillUUIDHeader is where watermill-kafka and watermill-amqp put a message's UUID.
const watermillUUIDHeader = "_watermill_message_uuid"

// Watermill is a [Codec] for topics that Watermill services write or read.
//
// The UUID is the event ID and the payload is the data. The metadata "name"
// (of Watermill's CQRS marshalers) is the type, and "correlation_id" (of its
// middleware) is the correlation ID. Other metadata is the event's metadata.
// Such an event is version 1 and unsequenced.
//
// What it writes is also a CloudEvent, and it reads any CloudEvent as
// [CloudEvents] does. So events between two Waybill services keep their order,
// and a topic can change its format while it is in use.
type Watermill struct {
	// Source is given to events that Watermill services wrote. It is part of
	// their identity, so never change it. The default is "watermill".
	Source string
	// DefaultType is the type of a message without a name. By default such a
	// message is an error.
	DefaultType string
	// TenantKey names the metadata that holds the tenant. The default is "tenant_id".
	TenantKey string
	// AggregateKey names the metadata that holds the aggregate. The default is
	// "aggregate_id". A message without it is a stream of its own.
	AggregateKey string
	// ThroughAdapter must be set if, and only if, the bus is adapters/watermill,
	// which carries the UUID beside the headers. By default the UUID is the
	// header _watermill_message_uuid, as it is on the broker.
	ThroughAdapter bool
}

type watermillKey struct {
	name string
	attr attribute
}

func (w Watermill) keys() [6]watermillKey {
	return [...]watermillKey{
		{"name", attrType},
		{"correlation_id", attrCorrelation},
		{cmp.Or(w.TenantKey, "tenant_id"), attrTenant},
		{cmp.Or(w.AggregateKey, "aggregate_id"), attrSubject},
		{"traceparent", attrTraceParent},
		{"tracestate", attrTraceState},
	}
}

// attribute says which attribute a header holds, if it is not plain metadata.
func (w Watermill) attribute(name string) (attribute, bool) {
	for _, key := range w.keys() {
		if strings.EqualFold(name, key.name) {
			return key.attr, true
		}
	}
	if strings.EqualFold(name, watermillUUIDHeader) {
		return attrID, true
	}
	return binaryAttribute(strings.ToLower(name))
}

// Encode implements [Codec]. Metadata whose key has a meaning of its own, such
// as "name", reaches only those who read the CloudEvent.
func (w Watermill) Encode(event Event) (bus.Message, error) {
	if isStructured(event.ContentType) {
		return bus.Message{}, invalid("contentType", "a CloudEvent as data needs the CloudEvents codec")
	}
	message, err := CloudEvents{}.Encode(event)
	if err != nil {
		return message, err
	}
	for key, value := range event.Metadata {
		if _, taken := w.attribute(key); !taken {
			message.Headers[key] = value
		}
	}
	for _, key := range w.keys() {
		if value := message.Headers[binaryHeaderNames[key.attr]]; value != "" {
			message.Headers[key.name] = value
		}
	}
	switch {
	case !w.ThroughAdapter:
		message.Headers[watermillUUIDHeader] = event.EventID
	case event.EventType != MarkerType:
		message.ID = event.EventID
	}
	return message, nil
}

// KeepsMessageID implements [IDKeeper]. Through the adapter that ID is the UUID,
// by which a Watermill service tells a repeat.
func (w Watermill) KeepsMessageID() bool { return w.ThroughAdapter }

// Decode implements [Codec].
func (w Watermill) Decode(message bus.Message) (Event, error) {
	attrs := binaryAttributes(message.Headers)
	isCloudEvent := attrs.announced()
	var metadata map[string]string
	for name, value := range message.Headers {
		switch attr, known := w.attribute(name); {
		case isCloudEvent:
			// A service that copies one message's metadata to the next, and then
			// changes these, leaves two answers.
			if known && (attr == attrTenant || attr == attrType) {
				attrs.set(attr, value)
			}
		case known && (attr == attrTraceParent || attr == attrTraceState): // binaryAttributes has read it
		case known:
			attrs.set(attr, value)
		case checkMetadata(name, value) == nil: // a tracer's binary header is no reason to refuse an event
			if metadata == nil {
				metadata = map[string]string{}
			}
			metadata[name] = value
		}
	}
	if isCloudEvent {
		return attrs.cloudEvent(message)
	}
	if w.ThroughAdapter {
		attrs.setDefault(attrID, message.Origin)
	}
	attrs.setDefault(attrSource, cmp.Or(w.Source, "watermill"))
	attrs.setDefault(attrType, w.DefaultType)
	header, err := attrs.header(message.Topic)
	if metadata != nil {
		header.Metadata = metadata
	}
	switch {
	case err != nil:
	case header.EventID == "":
		err = invalid(watermillUUIDHeader, "the message has no UUID: if the bus is adapters/watermill, set ThroughAdapter")
	case header.EventType == "":
		err = invalid("name", "the message has no such metadata: set DefaultType")
	}
	return Event{Header: header, Data: message.Body}, err
}
