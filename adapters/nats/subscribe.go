package nats

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"regexp"

	"github.com/cenkalti/backoff/v5"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/internal/pump"
)

// priorityGroup is where the server pins the one member that reads.
const priorityGroup = "waybill"

// Subscribe implements [bus.Subscriber]. It fails on a refused login, a stream
// that can lose messages, and a consumer that the server will not create.
func (b *Bus) Subscribe(ctx context.Context, sub bus.Subscription, handle func(context.Context, []bus.Message) error) error {
	err := pump.Subscribe(ctx, sub, b.log, func(ctx context.Context, topic string) error {
		r, err := b.newReader(ctx, sub.Group, topic)
		if err == nil {
			err = r.run(ctx, handle)
		}
		if isPermanent(err) {
			return backoff.Permanent(err)
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("nats: subscribe to %q: %w", sub.Topics, err)
	}
	return nil
}

var errOldServer = errors.New("the server cannot pin a consumer to one client: use NATS 2.11 or newer")

func isPermanent(err error) bool {
	if api, ok := errors.AsType[*jetstream.APIError](err); ok {
		return api.Code == http.StatusBadRequest && api.ErrorCode != codeNoPeers
	}
	return errors.Is(err, nats.ErrAuthorization) || errors.Is(err, nats.ErrConnectionClosed) ||
		errors.Is(err, errBadTopic) || errors.Is(err, errLossy) || errors.Is(err, errOldServer)
}

func (b *Bus) newReader(ctx context.Context, group, topic string) (*reader, error) {
	if err := b.disconnected(); err != nil {
		return nil, err
	}
	stream, err := b.streamOf(ctx, topic)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	consumer, err := stream.CreateOrUpdateConsumer(ctx, jetstream.ConsumerConfig{
		Durable:        consumerName(group, topic),
		FilterSubject:  topic,
		DeliverPolicy:  jetstream.DeliverAllPolicy,
		AckPolicy:      jetstream.AckAllPolicy,
		AckWait:        b.ackWait,
		MaxDeliver:     -1,
		MaxAckPending:  2 * b.maxBatch, // One batch arrives while another is handled.
		PriorityPolicy: jetstream.PriorityPolicyPinned,
		PriorityGroups: []string{priorityGroup},
		PinnedTTL:      b.ackWait,
	})
	if err != nil {
		return nil, err
	}
	if len(consumer.CachedInfo().Config.PriorityGroups) == 0 {
		return nil, errOldServer
	}
	return &reader{Bus: b, stream: stream, consumer: consumer, window: newWindow()}, nil
}

var notInNames = regexp.MustCompile(`[^A-Za-z0-9_-]`)

// consumerName is readable, and its hash keeps apart names that read the same.
func consumerName(group, topic string) string {
	hash := sha256.Sum256(fmt.Appendf(nil, "%q %q", group, topic))
	return fmt.Sprintf("%.100s_%x", notInNames.ReplaceAllString(group+"_"+topic, "_"), hash[:8])
}
