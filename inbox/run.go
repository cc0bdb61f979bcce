package inbox

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/parcelflow/waybill/bus"
)

// Run consumes from subscriber until ctx ends. It also carries out retries,
// releases and operators' decisions, and prunes. With a nil subscriber it does
// only those, for events that come through [Consumer.Apply] or [Consumer.Deliver].
//
// The running consumers of one pool open up to four connections beside it, with
// its settings, so that a busy pool stops no heartbeat and no acknowledgement.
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
	if !c.running.CompareAndSwap(false, true) {
		return errors.New("inbox: this consumer is already running: call Run once per Consumer")
	}
	defer c.running.Store(false)
	disconnect, err := c.store.Connect(ctx)
	if err != nil {
		return fmt.Errorf("inbox: %w", err)
	}
	defer disconnect()

	// No handler may run before a crash would leave a trace.
	startedAt := time.Now()
	err = c.persist(ctx, "join", func(ctx context.Context) error { return c.engine.Beat(ctx, startedAt) })
	defer c.engine.KeepBeating(ctx, startedAt)()
	if err != nil {
		return nil //nolint:nilerr // joining fails only when ctx has ended
	}
	c.ready.Store(true)
	defer c.ready.Store(false)

	loops, ctx := errgroup.WithContext(ctx)
	settled := c.engine.Start(ctx)
	loops.Go(func() error { settled(); return nil })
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
	if !c.ready.Load() {
		return errNotRunning
	}
	return c.checkTables(ctx)
}

// Healthy is for a liveness probe. It returns nil while [Consumer.Run] runs,
// also through an outage, since a restart would not end that. It does no I/O.
func (c *Consumer) Healthy() error {
	if !c.running.Load() {
		return errNotRunning
	}
	return nil
}
