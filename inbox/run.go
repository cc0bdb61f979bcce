package inbox

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sync/errgroup"

	"github.com/parcelflow/waybill/bus"
)

// Run consumes from subscriber until ctx ends. It also carries out retries,
// releases and operators' decisions, and prunes. With a nil subscriber it does
// only those, for events that come through [Consumer.Apply] or [Consumer.Deliver].
//
// Run rides out outages. It returns nil once ctx has ended and the work in
// flight has settled, and an error only for wrong wiring or from the subscriber.
func (c *Consumer) Run(ctx context.Context, subscriber bus.Subscriber) error {
	if err := c.persist(ctx, "start", c.enroll); err != nil {
		if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
			return nil
		}
		return err
	}
	self := newReplica(c)
	if !c.replica.CompareAndSwap(nil, self) {
		return errors.New("inbox: this consumer is already running: call Run once per Consumer")
	}
	defer c.replica.Store(nil)
	defer self.keepBeating(ctx)()

	if c.persist(ctx, "look for crashed replicas", self.awaitPeers) != nil {
		return nil // ctx has ended
	}
	self.ready.Store(true)

	loops, ctx := errgroup.WithContext(ctx)
	loops.Go(func() error { c.runParked(ctx); return nil })
	loops.Go(func() error { c.runRetention(ctx); return nil })
	if subscriber != nil {
		loops.Go(func() error {
			err := subscriber.Subscribe(c.subscribing(ctx), bus.Subscription{Group: c.config.Name, Topics: c.routes.topics}, c.Deliver)
			switch {
			case ctx.Err() != nil:
				return nil
			case err == nil:
				return errors.New("inbox: the subscriber stopped before its context ended")
			}
			return fmt.Errorf("inbox: subscribe: %w", err)
		})
	}
	return loops.Wait()
}

var errNotRunning = errors.New("inbox: the consumer is not running")

// Ready is for a readiness probe. It returns nil if [Consumer.Run] has started
// and the database answers with tables that this build can use.
func (c *Consumer) Ready(ctx context.Context) error {
	if self := c.replica.Load(); self == nil || !self.ready.Load() {
		return errNotRunning
	}
	return c.checkTables(ctx)
}

// Healthy is for a liveness probe. It returns nil while [Consumer.Run] runs,
// also through an outage, since a restart would not end that. It does no I/O.
func (c *Consumer) Healthy() error {
	if c.replica.Load() == nil {
		return errNotRunning
	}
	return nil
}

func (c *Consumer) isPaused() bool {
	self := c.replica.Load()
	return self != nil && self.paused.Load()
}
