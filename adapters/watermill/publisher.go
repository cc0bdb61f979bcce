package watermill

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/ThreeDotsLabs/watermill/message"
	"golang.org/x/sync/semaphore"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/internal/pump"
)

// PublisherConfig tunes a [Publisher].
type PublisherConfig struct {
	// MaxMessageBytes is the broker's size limit. A message whose metadata and
	// payload are larger is rejected, so the relay quarantines it. Zero leaves
	// it to the broker, whose refusal the relay retries.
	MaxMessageBytes int
	// Concurrency is how many keys of one topic are published at once. More is
	// faster while the Pub/Sub has connections to spare. Zero means 32.
	Concurrency int
	// QueuesAreBound says that every consumer's queue is bound before anything
	// is published. RabbitMQ confirms and drops a message that reaches no
	// queue, so a watermill-amqp publisher is refused while this is false.
	QueuesAreBound bool
}

// Publisher is a Watermill publisher as a [bus.Publisher].
type Publisher struct {
	publisher message.Publisher
	config    PublisherConfig
	// frameSize is what all of a message's metadata must fit in, or zero.
	frameSize int

	mu sync.Mutex
	// calls bounds each topic's running calls, including those given up on.
	calls map[string]*semaphore.Weighted
}

// NewPublisher wraps a Watermill publisher, which stays the caller's to close.
// It fails with [ErrUnsafe] if that publisher is seen to lose messages.
func NewPublisher(publisher message.Publisher, config PublisherConfig) (*Publisher, error) {
	if publisher == nil {
		return nil, errors.New("watermill: NewPublisher needs a Watermill publisher")
	}
	if config.MaxMessageBytes < 0 || config.Concurrency < 0 {
		return nil, errors.New("watermill: PublisherConfig.MaxMessageBytes and Concurrency must be zero or more")
	}
	if err := checkPublisher(publisher, config); err != nil {
		return nil, fmt.Errorf("watermill: %w", err)
	}
	config.Concurrency = cmp.Or(config.Concurrency, 32)
	return &Publisher{publisher: publisher, config: config, frameSize: frameSizeOf(publisher), calls: map[string]*semaphore.Weighted{}}, nil
}

// Publish implements [bus.Publisher]. A broker message ID is the Watermill
// message's UUID: [bus.Message.ID], or a UUID made from it if it is longer.
func (p *Publisher) Publish(ctx context.Context, messages []bus.Message) []bus.Result {
	return pump.Publish(ctx, messages, p.config.Concurrency, p.publish)
}

func (p *Publisher) publish(ctx context.Context, m bus.Message) bus.Result {
	msg, err := toWatermill(m)
	if err == nil {
		err = p.checkSize(msg)
	}
	if err != nil {
		return bus.Result{Err: fmt.Errorf("watermill: %w: %w", bus.ErrRejected, err)}
	}
	id := msg.UUID
	switch err := p.send(ctx, m.Topic, msg); {
	case err == nil:
		return bus.Result{BrokerMessageID: id}
	case isOutage(err) || isRefusedLogin(err) || isDisconnected(p.publisher):
		return bus.Result{Err: fmt.Errorf("watermill: %w: %w", bus.ErrBrokerDown, err)}
	case m.Headers[uuidMetadata] != "":
		return bus.Result{Err: fmt.Errorf("watermill: publish to %q: %w (set ThroughAdapter on the envelope.Watermill codec)", m.Topic, err)}
	default:
		return bus.Result{Err: fmt.Errorf("watermill: publish to %q: %w", m.Topic, err)}
	}
}

func (p *Publisher) checkSize(msg *message.Message) error {
	size := size(msg)
	if limit := p.config.MaxMessageBytes; limit > 0 && size > limit {
		return fmt.Errorf("%d bytes is over PublisherConfig.MaxMessageBytes, %d", size, limit)
	}
	// RabbitMQ would close the connection, so every try would look like an outage.
	const perHeader, perFrame = 6, 512
	if framed := size - len(msg.Payload) + perHeader*len(msg.Metadata) + perFrame; p.frameSize > 0 && framed > p.frameSize {
		return fmt.Errorf("the headers take %d bytes, and the broker's frame_max is %d: move metadata into the data", framed, p.frameSize)
	}
	return nil
}

// send returns when ctx ends, though most Pub/Subs ignore a message's context.
// It sends one message per call, since one error cannot speak for several.
func (p *Publisher) send(ctx context.Context, topic string, msg *message.Message) error {
	calls := p.callsTo(topic)
	if err := calls.Acquire(ctx, 1); err != nil {
		return err
	}
	msg.SetContext(ctx)
	answer := make(chan error, 1)
	go func() {
		defer calls.Release(1)
		answer <- p.publisher.Publish(topic, msg)
	}()
	select {
	case err := <-answer:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (p *Publisher) callsTo(topic string) *semaphore.Weighted {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.calls[topic] == nil {
		p.calls[topic] = semaphore.NewWeighted(int64(p.config.Concurrency))
	}
	return p.calls[topic]
}
