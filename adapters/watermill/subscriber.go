package watermill

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/cenkalti/backoff/v5"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/internal/pump"
)

const (
	maxBatch = 1024
	// ackGrace bounds the wait at shutdown for the last acknowledgements.
	ackGrace = 2 * time.Second
)

// SubscriberConfig tunes a [Subscriber].
type SubscriberConfig struct {
	// Logger hears of failures that are being retried. Nil means [slog.Default].
	Logger *slog.Logger
}

// Subscriber is a Watermill subscriber as a [bus.Subscriber].
type Subscriber struct {
	open func(group string) (message.Subscriber, error)
	log  *slog.Logger
}

// NewSubscriber takes a function, because Watermill fixes the group when a
// subscriber is made. Each call to open must return a new subscriber in that
// group. The adapter opens one per topic and closes it when done, unless it is
// a publisher too, as a GoChannel is.
func NewSubscriber(open func(group string) (message.Subscriber, error), config SubscriberConfig) (*Subscriber, error) {
	if open == nil {
		return nil, errors.New("watermill: NewSubscriber needs a function that opens a Watermill subscriber")
	}
	return &Subscriber{open: open, log: cmp.Or(config.Logger, slog.Default())}, nil
}

// Subscribe implements [bus.Subscriber]. It fails on a refused login, with
// [ErrUnsafe], and when open fails for any reason but an outage.
func (s *Subscriber) Subscribe(ctx context.Context, sub bus.Subscription, handle func(context.Context, []bus.Message) error) error {
	err := pump.Subscribe(ctx, sub, s.log, func(ctx context.Context, topic string) error {
		return s.read(ctx, sub.Group, topic, handle)
	})
	if err != nil {
		return fmt.Errorf("watermill: subscribe to %q: %w", sub.Topics, err)
	}
	return nil
}

// read runs one Watermill subscription from start to end.
func (s *Subscriber) read(ctx context.Context, group, topic string, handle pump.Handler) error {
	subscriber, err := s.open(group)
	if err != nil {
		return permanentIf(isRefusedLogin(err) || !isOutage(err), err)
	}

	// The subscription outlives ctx, or the last acknowledgement would be lost.
	live, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer func() {
		// Closing comes first: watermill-sql commits its offset under live.
		if _, shared := subscriber.(message.Publisher); !shared {
			if err := subscriber.Close(); err != nil {
				s.log.WarnContext(ctx, "cannot close the Watermill subscriber", "topic", topic, "error", err)
			}
		}
		cancel()
	}()
	if err := checkSubscriber(subscriber); err != nil {
		return backoff.Permanent(err)
	}
	subscribed := context.AfterFunc(ctx, cancel)
	messages, err := subscriber.Subscribe(live, topic)
	subscribed()
	if err != nil {
		return permanentIf(isRefusedLogin(err) || isForbidden(err), err)
	}
	return s.forward(ctx, topic, messages, handle)
}

func permanentIf(permanent bool, err error) error {
	if permanent {
		return backoff.Permanent(err)
	}
	return err
}

func (s *Subscriber) forward(ctx context.Context, topic string, messages <-chan *message.Message, handle pump.Handler) error {
	var acked []*message.Message
	defer func() { awaitAcks(acked) }()
	for ctx.Err() == nil {
		arrived := receive(ctx, messages)
		if len(arrived) == 0 {
			return errors.New("the subscription ended")
		}
		if err := deliverAll(ctx, s.log, handle, topic, arrived...); err != nil {
			for _, msg := range arrived {
				msg.Nack()
			}
			return err
		}
		for _, msg := range arrived {
			msg.Ack()
		}
		acked = arrived
	}
	return nil
}

func deliverAll(ctx context.Context, log *slog.Logger, handle pump.Handler, topic string, arrived ...*message.Message) error {
	var batch []bus.Message
	for _, msg := range arrived {
		// watermill-amqp can invent a blank message when its channel closes.
		if size(msg) > 0 {
			batch = append(batch, fromWatermill(topic, msg))
		}
	}
	if len(batch) == 0 {
		return nil
	}
	return pump.Deliver(ctx, log, handle, batch)
}

// receive waits for one message and adds those that are ready. It never waits
// for a second: most Pub/Subs send none until the first is acknowledged.
func receive(ctx context.Context, messages <-chan *message.Message) (arrived []*message.Message) {
	var msg *message.Message
	select {
	case msg = <-messages:
	case <-ctx.Done():
	}
	for msg != nil {
		if arrived = append(arrived, msg); len(arrived) == maxBatch {
			break
		}
		select {
		case msg = <-messages:
		default:
			msg = nil
		}
	}
	return arrived
}

// awaitAcks waits until the Pub/Sub has taken the acknowledgements, which it
// shows by ending each message's context. Closing any sooner races with them.
func awaitAcks(acked []*message.Message) {
	timeout := time.After(ackGrace)
	for _, msg := range acked {
		select {
		case <-msg.Context().Done():
		case <-timeout:
			return
		}
	}
}
