package nats

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/internal/pump"
)

// keysInFlight is how many keys of one topic are published at once.
const keysInFlight = 256

// The server's error codes that the client has no names for.
const (
	codeNoPeers         jetstream.ErrorCode = 10005
	codeUnavailable     jetstream.ErrorCode = 10008
	codeMessageTooLarge jetstream.ErrorCode = 10054
	codeHeaderTooLarge  jetstream.ErrorCode = 10097
)

// Publish implements [bus.Publisher].
func (b *Bus) Publish(ctx context.Context, messages []bus.Message) []bus.Result {
	// A caller who allows more time is not held to the default. Half is left for other messages.
	timeout := requestTimeout
	if deadline, ok := ctx.Deadline(); ok {
		timeout = max(timeout, time.Until(deadline)/2)
	}
	vet := map[string]func() error{}
	for _, m := range messages {
		if vet[m.Topic] == nil {
			vet[m.Topic] = sync.OnceValue(func() error { return b.vet(ctx, m.Topic) })
		}
	}
	return pump.Publish(ctx, messages, keysInFlight, func(ctx context.Context, m bus.Message) bus.Result {
		if err := vet[m.Topic](); err != nil {
			return b.failure(m.Topic, err)
		}
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		ack, err := b.js.PublishMsg(ctx, toNATS(m))
		if err != nil {
			b.vetted.Delete(m.Topic) // The stream may be gone, and come back different.
			return b.failure(m.Topic, err)
		}
		return bus.Result{BrokerMessageID: brokerMessageID(ack.Stream, ack.Sequence)}
	})
}

func (b *Bus) vet(ctx context.Context, topic string) error {
	if err := b.disconnected(); err != nil {
		return err
	}
	if _, ok := b.vetted.Load(topic); ok {
		return nil
	}
	if _, err := b.streamOf(ctx, topic); err != nil {
		return err
	}
	b.vetted.Store(topic, true)
	return nil
}

func (b *Bus) failure(topic string, err error) bus.Result {
	var code jetstream.ErrorCode
	if api, ok := errors.AsType[*jetstream.APIError](err); ok {
		code = api.ErrorCode
	}
	switch why := b.disconnected(); {
	case why != nil:
		err = fmt.Errorf("%w: %w", bus.ErrBrokerDown, why)
	case code == codeUnavailable, errors.Is(err, nats.ErrNoResponders),
		errors.Is(err, jetstream.ErrJetStreamNotEnabled), errors.Is(err, jetstream.ErrJetStreamNotEnabledForAccount):
		err = fmt.Errorf("%w: JetStream is off or has no leader: %w", bus.ErrBrokerDown, err)
	case code == codeMessageTooLarge, code == codeHeaderTooLarge, errors.Is(err, nats.ErrMaxPayload), errors.Is(err, errBadTopic):
		err = fmt.Errorf("%w: %w", bus.ErrRejected, err)
	}
	return bus.Result{Err: fmt.Errorf("nats: publish to %q: %w", topic, err)}
}
