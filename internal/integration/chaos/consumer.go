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
)

const poisonExitCode = 42

// effectSQL takes the stream's next turn under a row lock, so turns are in the order of commit.
const effectSQL = `
	WITH taken AS (INSERT INTO turns AS t VALUES ($2, 1) ON CONFLICT (stream) DO UPDATE SET turn = t.turn + 1 RETURNING turn)
	INSERT INTO effects SELECT $1::text, $2::text, $3::int8, $4::int8, turn FROM taken`

func effectOf(e envelope.DomainEvent[change]) []any {
	return []any{e.EventID, e.Source + "/" + e.TenantID + "/" + e.AggregateID, e.Data.Version, e.Data.Amount}
}

func (r role) consume(ctx context.Context, pool *pgxpool.Pool, broker bus.Subscriber) error {
	// One consumer queues its statements and mixes tenants. The other has the defaults.
	queues := r.Database == consumers[0]
	consumer, err := inbox.NewConsumer(pool, inbox.Config{
		Name: r.Database, MixTenants: queues, HandlerTimeout: 4 * time.Second, ShutdownTimeout: 3 * time.Second,
		// So few attempts that a healthy event which is charged for outages becomes a dead letter.
		Retry:     inbox.RetryPolicy{MaxAttempts: 3, FirstDelay: 100 * time.Millisecond, MaxDelay: time.Second},
		Retention: inbox.Retention{Receipts: r.Receipts, ReplayWindow: replayWindow, ClosedLetters: replayWindow},
	})
	if err != nil {
		return err
	}
	apply := func(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[change]) error {
		_, err := tx.Exec(ctx, effectSQL, effectOf(e)...)
		return err
	}
	if queues {
		inbox.HandleQueued(consumer, changed, func(_ context.Context, batch *pgx.Batch, e envelope.DomainEvent[change]) error {
			batch.Queue(effectSQL, effectOf(e)...)
			return nil
		})
	} else {
		inbox.Handle(consumer, changed, apply)
	}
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
