package watermill

import (
	"context"
	"log/slog"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/parcelflow/waybill/bus"
)

// Handler makes a router handler of an inbox consumer's Deliver method.
//
// The inbox keeps what it cannot apply, so deliver fails only when it cannot
// reach its database. The handler then logs to [slog.Default] and tries again
// until the message's context ends, since a broker may drop a message that is
// refused too often. Do not put it behind middleware that acknowledges a failed
// message, such as InstantAck or PoisonQueue.
//
// The router owns the subscriber, so its settings are not checked.
func Handler(deliver func(context.Context, []bus.Message) error) message.NoPublishHandlerFunc {
	return func(msg *message.Message) error {
		ctx := msg.Context()
		return deliverAll(ctx, slog.Default(), deliver, message.SubscribeTopicFromCtx(ctx), msg)
	}
}
