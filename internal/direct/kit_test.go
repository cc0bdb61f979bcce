package direct_test

import (
	"context"
	"encoding/json"
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/bustest"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

const kitMaxBytes = 64 << 10

func TestKeepsThePortsContractWhenFedByAppend(t *testing.T) {
	bustest.Run(t, func(t *testing.T) bustest.Broker {
		s, proxy := withOutbox(newDatabase(t)), pgtest.NewProxy(t)
		s.database = s.through(proxy.Route)
		s.config.Codec = unpacking{}
		return bustest.Broker{
			Publisher: appending{s}, Subscriber: replicas{s}, MaxMessageBytes: kitMaxBytes, NoLogin: true,
			Interrupt: func() func() {
				proxy.Refuse()
				proxy.Cut()
				return proxy.Restore
			},
		}
	})
}

// appending publishes by Append, with each message as the data of an event, and each key as a stream.
type appending struct{ *service }

func (a appending) Publish(ctx context.Context, messages []bus.Message) []bus.Result {
	results, failed := make([]bus.Result, len(messages)), map[string]bool{}
	var drafts []envelope.Draft
	for i, m := range messages {
		switch {
		case failed[m.Topic+m.Key]:
			results[i].Err = bus.ErrNotAttempted
		case len(m.Body) > kitMaxBytes:
			results[i].Err, failed[m.Topic+m.Key] = bus.ErrRejected, true
		default:
			key := envelope.Key{Tenant: "kit", Aggregate: fmt.Sprintf("key-%x", m.Key)}
			drafts = append(drafts, envelope.Define[bus.Message](m.Topic, "Packed", 1).New(key, m))
		}
	}
	err := pgx.BeginFunc(ctx, a.pool, func(tx pgx.Tx) error {
		_, err := a.writer.Append(ctx, tx, drafts...)
		return err
	})
	if err != nil {
		for i := range results {
			results[i].Err = fmt.Errorf("%w: %w", bus.ErrBrokerDown, err)
		}
	}
	return results
}

// unpacking encodes an event as the message that is its data.
type unpacking struct{ envelope.CloudEvents }

func (unpacking) Encode(e envelope.Event) (m bus.Message, err error) {
	err = json.Unmarshal(e.Data, &m)
	return m, err
}

// replicas makes each call to Subscribe as a process of its own would.
type replicas struct{ *service }

func (r replicas) Subscribe(ctx context.Context, sub bus.Subscription, handle func(context.Context, []bus.Message) error) error {
	consumer, err := inbox.NewConsumer(r.pool, inbox.Config{Name: sub.Group, Schema: r.schema, Logger: silence})
	if err != nil {
		return err
	}
	for _, topic := range sub.Topics {
		inbox.Ignore(consumer, topic, "Packed")
	}
	direct := inbox.NewDirect(consumer)
	if _, err := outbox.NewRelay(r.pool, direct, r.config); err != nil {
		return err
	}
	return direct.Subscribe(ctx, sub, handle)
}
