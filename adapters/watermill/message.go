package watermill

import (
	"fmt"
	"maps"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/google/uuid"

	"github.com/parcelflow/waybill/bus"
)

const (
	keyMetadata = "waybill_key"
	// uuidMetadata is refused by watermill-kafka, which keeps the UUID there.
	uuidMetadata = "_watermill_message_uuid"
	// maxUUIDLength is the width of watermill-sql's uuid column.
	maxUUIDLength = 36
)

// PartitionKey returns the [bus.Message.Key] of a message that this package
// published. It fits watermill-kafka's NewWithPartitioningMarshaler.
func PartitionKey(_ string, msg *message.Message) (string, error) {
	return msg.Metadata.Get(keyMetadata), nil
}

func toWatermill(m bus.Message) (*message.Message, error) {
	if _, taken := m.Headers[keyMetadata]; taken {
		return nil, fmt.Errorf("the header %s is reserved for the key", keyMetadata)
	}
	id := m.ID
	switch {
	case id == "":
		id = uuid.NewString()
	case len(id) > maxUUIDLength:
		id = uuid.NewSHA1(uuid.Nil, []byte(id)).String()
	}
	msg := message.NewMessage(id, m.Body)
	maps.Copy(msg.Metadata, m.Headers)
	msg.Metadata.Set(keyMetadata, m.Key)
	return msg, nil
}

func fromWatermill(topic string, msg *message.Message) bus.Message {
	headers := maps.Clone(msg.Metadata)
	delete(headers, keyMetadata)
	return bus.Message{Topic: topic, Key: msg.Metadata.Get(keyMetadata), Headers: headers, Body: msg.Payload, Origin: msg.UUID}
}

func size(msg *message.Message) int {
	n := len(msg.UUID) + len(msg.Payload)
	for name, value := range msg.Metadata {
		n += len(name) + len(value)
	}
	return n
}
