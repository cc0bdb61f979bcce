package outbox

import (
	"cmp"
	"context"
	"time"
	"uuid"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/retry"
)

// Drain publishes what is committed now, and returns once that is recorded. It
// is for tests and one-off jobs, and needs no [Relay.Run].
//
// It also carries out operators' requests, and tries again whatever is
// retrying, due or not. An event that fails is parked, which is no error. An
// outage is one. If another relay is active, Drain only waits until that one
// has published or parked the same events.
//
// With no broker it stores the events in its consumers' databases, where their
// own Drain or Run applies them.
func (r *Relay) Drain(ctx context.Context) error {
	if err := r.db.check(ctx); err != nil {
		return err
	}
	last, err := one(ctx, r.db, pgx.RowTo[int64], `SELECT coalesce(max(position), 0) FROM waybill.events`)
	if err != nil {
		return err
	}
	if r.route == nil {
		return r.drain(ctx, last)
	}
	// The relay trails its consumers, and what it then retries or republishes is for them to read.
	fed := r.drainFeeds(ctx, last)
	if err := cmp.Or(fed, r.drain(ctx, last)); err != nil {
		return err
	}
	return r.drainFeeds(ctx, 0)
}

func (r *Relay) drain(ctx context.Context, last int64) error {
	holder := parked.UUID(uuid.New())
	defer r.release(context.WithoutCancel(ctx), holder, false)
	for tries := 1; ; tries++ {
		held, _, err := r.claim(ctx, holder)
		if err != nil {
			return err
		}
		if held {
			t, err := r.newTerm(ctx, holder)
			if err != nil {
				return err
			}
			return cmp.Or(t.run(ctx, func(stop, _ context.Context) error { return t.drain(stop, last) }), ctx.Err())
		}
		r.Wake()
		if done, err := r.dealtWith(ctx, last); done || err != nil {
			return err
		}
		if !retry.Sleep(ctx, retry.Delay(tries, 2*time.Millisecond, 100*time.Millisecond)) {
			return ctx.Err()
		}
	}
}

// dealtWith does not wait for another program's consumer, which may be down for long.
func (r *Relay) dealtWith(ctx context.Context, last int64) (bool, error) {
	return one(ctx, r.db, pgx.RowTo[bool], `
		SELECT NOT EXISTS (
			SELECT FROM (`+pendingEvents+`) AS e WHERE position <= $2::int8 AND NOT ($3::bool AND position <@ (`+lackedPositions+`)))`,
		1, last, r.route != nil)
}

// drain does the work of each lane in turn.
func (t *term) drain(ctx context.Context, last int64) error {
	b := t.db.begin()
	b.parked().RetryNow()
	if err := b.commit(ctx); err != nil {
		return err
	}
	if err := t.moveToBroker(ctx); err != nil {
		return err
	}
	for more := true; more; {
		read, err := t.reader.next(ctx)
		if err != nil {
			return err
		}
		if read.moved {
			if err := t.deliver(ctx, read); err != nil {
				return err
			}
		}
		more = len(read.records) > 0 && read.records[len(read.records)-1].position < last
	}
	topics, err := t.refreshTopics(ctx)
	if err != nil {
		return err
	}
	for _, topic := range topics {
		if _, err := t.retryTopic(ctx, ctx, topic.Name); err != nil {
			return err
		}
	}
	for more := true; more && err == nil; {
		more, err = t.republishPiece(ctx)
	}
	return err
}
