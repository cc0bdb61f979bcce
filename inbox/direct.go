package inbox

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
)

// Direct stands in for a broker. Give it to the relay as its publisher and to
// each consumer as its subscriber. It stores each message in the database of
// every consumer of its topic, where [Consumer.Run] picks it up, so a slow or
// failing handler holds up neither the relay nor another consumer.
//
// It keeps no history, and delivers only to the consumers in the active relay's
// build. So a new or renamed consumer, or a consumer's new topic, is sure to get
// only what is published after the rollout has finished. For the rest, run
// "waybill republish" then.
//
// A consumer's replicas share the work by row locks, and do not add speed.
type Direct struct {
	consumers []*Consumer
}

// NewDirect returns a bus to the given consumers, which may be on any databases.
func NewDirect(consumers ...*Consumer) *Direct { return &Direct{consumers: slices.Clone(consumers)} }

// Publish implements [bus.Publisher]. A database that cannot be reached counts
// as a broker outage, and a topic with no consumer as a missing one.
func (b *Direct) Publish(ctx context.Context, messages []bus.Message) []bus.Result {
	var consumers errgroup.Group
	for _, c := range b.consumers {
		consumers.Go(func() error { return c.enqueue(ctx, messages) })
	}
	err := consumers.Wait()

	results := make([]bus.Result, len(messages))
	for i, m := range messages {
		if err != nil {
			results[i].Err = fmt.Errorf("%w: %w", bus.ErrBrokerDown, err)
		} else if !slices.ContainsFunc(b.consumers, func(c *Consumer) bool { return c.subscribesTo(m.Topic) }) {
			results[i].Err = fmt.Errorf("no consumer handles topic %q: register a handler for it, or inbox.Ignore its types", m.Topic)
		}
	}
	return results
}

// Subscribe implements [bus.Subscriber]. It only waits, since the messages are
// in the consumer's database already.
func (b *Direct) Subscribe(ctx context.Context, sub bus.Subscription, _ func(context.Context, []bus.Message) error) error {
	if !slices.ContainsFunc(b.consumers, func(c *Consumer) bool { return c.config.Name == sub.Group }) {
		return fmt.Errorf("consumer %q would get nothing: pass it to inbox.NewDirect", sub.Group)
	}
	<-ctx.Done()
	return nil
}

func (c *Consumer) subscribesTo(topic string) bool { return slices.Contains(c.routes.topics, topic) }

// enqueue parks messages as due. It takes no position's lock, so it never waits for a handler.
func (c *Consumer) enqueue(ctx context.Context, messages []bus.Message) error {
	if err := c.enroll(ctx); err != nil {
		return err
	}
	batch := &pgx.Batch{}
	batch.Queue(`SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'`)
	for i := range messages {
		if c.subscribesTo(messages[i].Topic) {
			change := parked.Change{Row: c.fromMessage(&messages[i]).asRow(c.config.Name)}
			change.Row.State, change.Row.Cause, change.Row.InLine = deadletter.Waiting, deadletter.Queued, change.Row.Turn != 0
			change.QueueUnlessParked(batch, c.schema)
		}
	}
	if batch.Len() == 1 {
		return nil
	}
	defer c.poke()
	return pg.Send(ctx, c.pool, batch)
}
