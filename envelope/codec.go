package envelope

import (
	"strconv"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/internal/ident"
)

// UnreadableTenant is the TenantID that a [Codec] returns, with an error, when
// it cannot tell whose a message is. It is not empty, so no default tenant
// replaces it, and it is not an identifier, so no tenant has it.
const UnreadableTenant = "\x1a"

// Codec is a wire format: it turns an event into a message and back. The
// default is [CloudEvents]. A codec is safe for concurrent use.
type Codec interface {
	// Encode should start from [Event.Message].
	Encode(event Event) (bus.Message, error)
	// Decode need not check limits or fill in a default tenant: the consumer
	// does both. With an error it returns the fields that it could read, so
	// that the dead letter has a tenant and holds its place in its stream.
	// A tenant that is in doubt must be [UnreadableTenant].
	Decode(message bus.Message) (Event, error)
}

// IDKeeper is a [Codec] whose readers may know an event by its message's ID.
type IDKeeper interface {
	// KeepsMessageID reports whether a republished event must go under the ID
	// that Encode gives it. Otherwise it gets a new one, for brokers that drop repeats.
	KeepsMessageID() bool
}

// Message returns e's data, addressed to its topic, keyed by tenant and
// aggregate, with an ID made from its identity, and with no headers.
func (e Event) Message() bus.Message {
	sequence := strconv.AppendInt(make([]byte, 0, 20), e.AggregateSequence, 10)
	return bus.Message{
		ID:    ident.Of(e.Topic, e.Source, e.TenantID, e.EventID, e.EventType, string(sequence)).String(),
		Topic: e.Topic,
		Key:   e.TenantID + "/" + e.AggregateID,
		Body:  e.Data,
	}
}
