package inbox

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/inbox/internal/engine"
	"github.com/parcelflow/waybill/inbox/internal/observe"
	"github.com/parcelflow/waybill/inbox/internal/store"
	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/retry"
	"github.com/parcelflow/waybill/internal/schema"
)

// Consumer applies each event once, in its stream's order. Register its
// handlers, then call [Consumer.Run] in every replica. It is safe for
// concurrent use.
type Consumer struct {
	pool     *pgxpool.Pool
	config   Config
	schema   *schema.Schema
	routes   routes
	observer *observe.Observer

	// freeze ends registration, and sets the next three.
	freeze  func() error
	decoder decoder
	store   *store.Store
	engine  *engine.Engine

	enrolled, running, ready atomic.Bool
}

// NewConsumer checks the config. It does not touch the database.
func NewConsumer(pool *pgxpool.Pool, config Config) (*Consumer, error) {
	if pool == nil {
		return nil, errors.New("inbox: the pool is nil")
	}
	config = config.withDefaults()
	if err := config.validate(); err != nil {
		return nil, err
	}
	if config.MixTenants && config.MaxBatch == 1 {
		config.Logger.Warn("Config.MixTenants does nothing, since each event has its own transaction: set Config.MaxBatch too")
	}
	s, err := schema.New(config.Schema)
	if err != nil {
		return nil, fmt.Errorf("inbox: %w", err)
	}
	observer, err := observe.New(observe.Config{
		Consumer: config.Name, Schema: s.Name(),
		Logger: config.Logger, TracerProvider: config.TracerProvider, MeterProvider: config.MeterProvider,
	})
	if err != nil {
		return nil, fmt.Errorf("inbox: %w", err)
	}
	c := &Consumer{
		pool: pool, config: config, schema: s, observer: observer,
		routes: routes{byKind: map[kind]*route{}, ignoreOthers: config.IgnoreOtherTypes},
	}
	c.freeze = sync.OnceValue(c.assemble)
	return c, nil
}

// Apply runs messages through the consumer with no broker, and returns an
// outcome for each. Before it returns, it also applies the parked events that
// these ones released. After an error, call it again with the same messages.
//
// Retries, replays and retention need [Consumer.Run] or [Consumer.Drain].
func (c *Consumer) Apply(ctx context.Context, messages ...bus.Message) ([]Outcome, error) {
	if err := c.enroll(ctx); err != nil {
		return nil, err
	}
	events := c.decoder.fromMessages(messages)
	if err := c.engine.Apply(ctx, events); err != nil {
		return nil, fmt.Errorf("inbox: apply: %w", err)
	}
	outcomes := make([]Outcome, len(events))
	for i, e := range events {
		outcomes[i] = outcomeOf(e)
	}
	return outcomes, nil
}

// Deliver is what [Consumer.Run] gives its subscriber. Use it where something
// else does the subscribing, such as a Watermill router, beside Run with a nil
// subscriber. It rides out outages, and returns nil when the messages may be
// acknowledged: each has an outcome, or is stored for Run to finish.
func (c *Consumer) Deliver(ctx context.Context, messages []bus.Message) error {
	if err := c.persist(ctx, "start", c.enroll); err != nil {
		return err
	}
	// A paused consumer leaves its events with the broker.
	for c.engine.IsPaused() {
		if !retry.Sleep(ctx, store.BeatInterval/4) {
			return ctx.Err()
		}
	}
	return c.persist(ctx, "apply events", func(ctx context.Context) error {
		return c.engine.Deliver(ctx, c.decoder.fromMessages(messages))
	})
}

// Drain deals with every stored event that is due now, and returns. It is for
// tests and short-lived programs; [Consumer.Run] does this all the time.
func (c *Consumer) Drain(ctx context.Context) error {
	if err := c.enroll(ctx); err != nil {
		return err
	}
	if err := c.engine.Drain(ctx); err != nil {
		return fmt.Errorf("inbox: drain: %w", err)
	}
	return nil
}

// enqueue stores messages in the backlog, and runs no handler.
func (c *Consumer) enqueue(ctx context.Context, messages []bus.Message) error {
	if err := c.enroll(ctx); err != nil {
		return err
	}
	return c.engine.Enqueue(ctx, c.decoder.fromMessages(messages))
}

// persist repeats fn until it succeeds, ctx ends, or it finds wrong wiring.
func (c *Consumer) persist(ctx context.Context, what string, fn func(context.Context) error) error {
	if err := c.freeze(); err != nil {
		return err
	}
	for failures := 1; ; failures++ {
		err := fn(ctx)
		if err == nil || errors.Is(err, schema.ErrMismatch) {
			return err
		}
		c.observer.Warn(ctx, what, err)
		if !retry.Sleep(ctx, retry.Delay(failures, 50*time.Millisecond, 2*time.Second)) {
			return ctx.Err()
		}
	}
}

// enroll checks the tables and records the consumer in them, once.
func (c *Consumer) enroll(ctx context.Context) error {
	if err := c.freeze(); err != nil || c.enrolled.Load() {
		return err
	}
	if err := c.checkTables(ctx); err != nil {
		return err
	}
	err := c.store.Enroll(ctx, c.config.Retention.Receipts, c.config.Retention.ClosedLetters)
	c.enrolled.Store(err == nil)
	return err
}

func (c *Consumer) checkTables(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, pg.Timeout)
	defer cancel()
	return c.schema.Check(ctx, c.pool, tables...)
}
