package outbox

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgtype"
	"golang.org/x/sync/errgroup"

	"github.com/parcelflow/waybill/internal/retry"
)

// term is one stretch of being the active relay, with all that is remembered
// during it. Any error ends the term, and the next starts from the checkpoint.
type term struct {
	*Relay
	ledger *ledger
	reader *reader
	topics *parkedTopics

	wakeRetries, wakeRepublish chan struct{}
	delivered                  atomic.Bool
}

// lane is one of a term's loops. It starts no new work once stop has ended, and
// does its work under ctx, which lasts longer by the shutdown timeout.
type lane func(stop, ctx context.Context) error

func (r *Relay) newTerm(ctx context.Context, holder pgtype.UUID) (*term, error) {
	if err := r.expectConsumers(ctx); err != nil {
		return nil, err
	}
	ledger, err := loadLedger(ctx, r.db, holder)
	if err != nil {
		return nil, err
	}
	t := &term{
		Relay: r, ledger: ledger, topics: &parkedTopics{stalled: map[string]bool{}},
		reader:      &reader{db: r.db, server: ledger.server, unread: ledger.pending, trails: r.route != nil},
		wakeRetries: make(chan struct{}, 1), wakeRepublish: make(chan struct{}, 1),
	}
	t.reader.maxRows.Store(firstReadRows)
	_, err = t.refreshTopics(ctx)
	return t, err
}

// run keeps the lease and the checkpoint while the lanes work. When one
// returns they all stop, and what they achieved is saved.
func (t *term) run(ctx context.Context, lanes ...lane) error {
	stop, end := context.WithCancel(ctx)
	defer end()
	work, cancel := retry.WithGrace(stop, t.config.ShutdownTimeout)
	defer cancel()

	var group errgroup.Group
	for _, lane := range append(lanes, t.keepLease, t.ledger.keepSaving) {
		group.Go(func() error {
			defer end()
			err := lane(stop, work)
			if stop.Err() != nil && errors.Is(err, context.Canceled) {
				return nil
			}
			return err
		})
	}
	return cmp.Or(group.Wait(), t.ledger.save(work, progress{}))
}

// relayLog is the main lane: it publishes what the reader finds.
func (t *term) relayLog(stop, ctx context.Context) error {
	readings := make(chan reading)
	group, stop := errgroup.WithContext(stop)
	group.Go(func() error {
		defer close(readings)
		return t.reader.follow(stop, readings, t.wake, t.config.PollInterval)
	})
	group.Go(func() error {
		for read := range readings {
			if err := t.deliver(ctx, read); err != nil {
				return err
			}
		}
		return nil
	})
	return group.Wait()
}

// deliver publishes one reading, and parks what fails.
func (t *term) deliver(ctx context.Context, read reading) error {
	// Now and not when reading: a read made ahead is older than the last failure.
	if err := t.holdBack(ctx, read.records); err != nil {
		return err
	}
	began := time.Now()
	t.publishingSince.Store(&began)
	outage := t.publish(ctx, sending{records: read.records, stalled: t.topics.stall})
	t.publishingSince.Store(nil)
	now := time.Now()
	t.reader.fit(len(read.records), now.Sub(began), t.config.PublishTimeout/5)

	done := progress{pending: read.rest, accepted: make([]acceptance, 0, len(read.records))}
	var failed []*record
	for _, r := range read.records {
		if r.result.Err == nil {
			done.accept(r, now)
		} else {
			failed = append(failed, r)
		}
	}
	if len(done.accepted) > 0 {
		t.delivered.Store(true)
	}
	switch {
	case outage != nil:
		accepted := mapped(done.accepted, func(a acceptance) int64 { return a.position })
		if len(accepted) > 0 {
			done.pending = t.ledger.currentPending().without(spansOf(accepted))
			return cmp.Or(outage, t.ledger.note(ctx, done))
		}
		return outage
	case len(failed) > 0:
		return t.park(ctx, done, failed)
	}
	return t.ledger.note(ctx, done)
}
