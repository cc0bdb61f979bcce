package inbox

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/semaphore"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/retry"
	"github.com/parcelflow/waybill/internal/schema"
)

// Consumer applies each event once, in its stream's order. Register its
// handlers, then call [Consumer.Run] in every replica. It is safe for
// concurrent use.
type Consumer struct {
	pool      *pgxpool.Pool
	config    Config
	schema    *schema.Schema
	routes    routes
	telemetry *telemetry

	workers, turn, poolShare *semaphore.Weighted
	pace                     pace
	outages                  outages
	suspicion                suspicion

	freeze   func() error
	enrolled atomic.Bool
	// poked tells Run that parked rows may be due.
	poked   chan struct{}
	replica atomic.Pointer[replica]
}

// NewConsumer checks the config. It does not touch the database.
func NewConsumer(pool *pgxpool.Pool, config Config) (*Consumer, error) {
	if pool == nil {
		return nil, errors.New("inbox: the pool is nil")
	}
	config = config.withDefaults(int(pool.Stat().MaxConns()))
	if err := config.validate(); err != nil {
		return nil, err
	}
	s, err := schema.New(config.Schema)
	if err != nil {
		return nil, fmt.Errorf("inbox: %w", err)
	}
	telemetry, err := newTelemetry(config)
	if err != nil {
		return nil, fmt.Errorf("inbox: %w", err)
	}
	c := &Consumer{
		pool: pool, config: config, schema: s, telemetry: telemetry,
		routes:  routes{byKind: map[kind]*route{}, ignoreOthers: config.IgnoreOtherTypes},
		workers: semaphore.NewWeighted(int64(config.Workers)), turn: semaphore.NewWeighted(1), poolShare: shareOf(pool),
		pace: pace{workers: config.Workers, size: min(firstGroupSize, config.MaxBatch), maxSize: config.MaxBatch},
		outages: outages{
			threshold: config.OutageThreshold, logger: config.Logger,
			streaks: map[*handler]int{}, circuits: map[circuitKey]*circuit{},
		},
		poked: make(chan struct{}, 1),
	}
	c.freeze = sync.OnceValue(c.routes.freeze)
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
	deliveries := c.fromMessages(messages)
	woken, err := c.process(ctx, ctx, deliveries)
	if err == nil && len(woken) > 0 {
		err = c.drain(ctx, woken)
	}
	if err != nil {
		return nil, fmt.Errorf("inbox: apply: %w", err)
	}
	outcomes := make([]Outcome, len(deliveries))
	for i, d := range deliveries {
		outcomes[i] = d.outcome
	}
	return outcomes, nil
}

// Deliver is what [Consumer.Run] gives its subscriber. Use it where something
// else does the subscribing, such as a Watermill router, beside Run with a nil
// subscriber. It rides out outages, and returns nil when the messages may be
// acknowledged.
func (c *Consumer) Deliver(ctx context.Context, messages []bus.Message) error {
	if err := c.persist(ctx, "start", c.enroll); err != nil {
		return err
	}
	// A paused consumer leaves its backlog with the broker.
	for c.isPaused() {
		if !retry.Sleep(ctx, beatInterval/4) {
			return ctx.Err()
		}
	}
	deliveries := c.fromMessages(messages)
	graced, cancel := retry.WithGrace(ctx, c.config.ShutdownTimeout)
	defer cancel()
	return c.persist(ctx, "apply events", func(ctx context.Context) error {
		woken, err := c.process(graced, ctx, deliveries)
		if len(woken) > 0 {
			c.poke()
		}
		return err
	})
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
		c.warn(ctx, what, err)
		if !retry.Sleep(ctx, retry.Delay(failures, 50*time.Millisecond, 2*time.Second)) {
			return ctx.Err()
		}
	}
}

// warn logs an error of the consumer's own, unless a shutdown explains it.
func (c *Consumer) warn(ctx context.Context, what string, err error) {
	if err != nil && ctx.Err() == nil {
		c.config.Logger.WarnContext(ctx, "could not "+what+"; will try again", "error", err)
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
	batch := &pgx.Batch{}
	batch.Queue(c.schema.SQL(healAudit))
	batch.Queue(c.schema.SQL(`
		INSERT INTO waybill.consumers (name, topics, keep_receipts, keep_closed_letters)
		VALUES ($1::text, $2::text[], $3::interval, $4::interval)
		ON CONFLICT (name) DO UPDATE
		SET topics = excluded.topics, keep_receipts = excluded.keep_receipts, keep_closed_letters = excluded.keep_closed_letters`),
		c.config.Name, c.routes.topics, c.config.Retention.Receipts, c.config.Retention.ClosedLetters)
	err := pg.Send(ctx, c.pool, batch)
	c.enrolled.Store(err == nil)
	return err
}

func (c *Consumer) checkTables(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, pg.Timeout)
	defer cancel()
	return c.schema.Check(ctx, c.pool, tables...)
}
