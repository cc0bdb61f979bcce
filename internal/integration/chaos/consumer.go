package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/integration/chaos/check"
	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/retry"
)

const (
	poisonExitCode = 42
	handlerTimeout = 4 * time.Second
)

// effectSQL takes the stream's next turn under a row lock, so turns are in the order of commit.
const effectSQL = `
	WITH taken AS (INSERT INTO turns AS t VALUES ($2, 1) ON CONFLICT (stream) DO UPDATE SET turn = t.turn + 1 RETURNING turn)
	INSERT INTO effects SELECT $1::text, $2::text, $3::int8, $4::int8, turn FROM taken`

// callSQL is a provider that has an effect once for each idempotency key. A repeat writes too, so that it waits for the standby.
const callSQL = `
	WITH counted AS (INSERT INTO keys AS k VALUES ($5, 1) ON CONFLICT (key) DO UPDATE SET calls = k.calls + 1 RETURNING calls),
		taken AS (INSERT INTO turns AS t SELECT $2, 1 FROM counted WHERE calls = 1 ON CONFLICT (stream) DO UPDATE SET turn = t.turn + 1 RETURNING turn)
	INSERT INTO effects SELECT $1::text, $2::text, $3::int8, $4::int8, turn FROM taken`

func effectOf(e envelope.DomainEvent[change]) []any {
	return []any{e.EventID, e.Source + "/" + e.TenantID + "/" + e.AggregateID, e.Data.Version, e.Data.Amount}
}

func (r role) consume(ctx context.Context, pool *pgxpool.Pool, broker bus.Subscriber) error {
	config := inbox.Config{
		Name: r.Database, HandlerTimeout: handlerTimeout, ShutdownTimeout: 3 * time.Second,
		// So few attempts that a healthy event which is charged for outages becomes a dead letter.
		Retry:     inbox.RetryPolicy{MaxAttempts: 3, FirstDelay: 100 * time.Millisecond, MaxDelay: time.Second},
		Retention: inbox.Retention{Receipts: r.Receipts, ReplayWindow: replayWindow, ClosedLetters: replayWindow},
	}
	// One consumer queues its statements, and one of its replicas has tenants share transactions. The other has the defaults.
	queues := r.Database == consumers[0]
	if r.Name == consumers[0]+"-1" {
		config.MaxBatch, config.MixTenants = 500, true
	}
	consumer, err := inbox.NewConsumer(pool, config)
	if err != nil {
		return err
	}
	provider, err := r.connect(ctx, r.Database)
	if err != nil {
		return err
	}
	apply := func(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[change]) error {
		if _, err := tx.Exec(ctx, effectSQL, effectOf(e)...); err != nil {
			return err
		}
		return e.Data.wait(ctx)
	}
	if queues {
		inbox.HandleQueued(consumer, changed, func(ctx context.Context, batch *pgx.Batch, e envelope.DomainEvent[change]) error {
			batch.Queue(effectSQL, effectOf(e)...)
			return e.Data.wait(ctx)
		})
	} else {
		inbox.Handle(consumer, changed, apply)
	}
	inbox.HandleExternal(consumer, called, func(ctx context.Context, key string, e envelope.DomainEvent[change]) error {
		if err := e.Data.wait(ctx); err != nil {
			return err
		}
		// The provider shares the database that fails over, and must not forget what it has answered.
		return inbox.Transient(pg.CommitOnStandby(ctx, provider, callSQL, append(effectOf(e), key)...))
	})
	inbox.Handle(consumer, poisoned, func(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[change]) error {
		// It writes before it fails, so that a failure which commits shows.
		if err := apply(ctx, tx, e); err != nil || e.Data.Victim != r.Database {
			return err
		}
		var mended bool
		if err := tx.QueryRow(ctx, `SELECT EXISTS (SELECT FROM mended WHERE event_id = $1)`, e.EventID).Scan(&mended); err != nil || mended {
			return err
		}
		return succumb(ctx, e.Data.Poison)
	}, inbox.WithTimeout(500*time.Millisecond))
	return consumer.Run(ctx, broker)
}

func (c change) wait(ctx context.Context) error {
	if d := max(c.Takes, time.Until(c.HangsUntil)); d > 0 && !retry.Sleep(ctx, d) {
		return ctx.Err()
	}
	return nil
}

func succumb(ctx context.Context, poison check.Poison) error {
	switch poison {
	case check.Panics:
		panic("planted")
	case check.Exits:
		os.Exit(poisonExitCode)
	case check.Hangs:
		if rand.IntN(2) == 0 {
			time.Sleep(3 * time.Second)
			return nil // too late to count
		}
		<-ctx.Done()
		return ctx.Err()
	}
	return errors.New("planted")
}
