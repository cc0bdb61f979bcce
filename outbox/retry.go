package outbox

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"
	"uuid"

	"golang.org/x/sync/errgroup"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/audit"
	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/retry"
)

const (
	// requestPollPeriod is how soon an operator's request is noticed.
	requestPollPeriod = 500 * time.Millisecond
	maxTopicRetries   = 8
	// A topic's first round is a probe. Rounds grow while they succeed.
	probeRows     = 32
	maxRetryRows  = 1024
	maxRetryBytes = 1 << 20
)

// retryParked is the lane of parked events. Each topic with due rows gets a
// worker, beside the main lane, so that a slow retry delays nothing else.
func (t *term) retryParked(stop, ctx context.Context) error {
	workers, stop := errgroup.WithContext(stop)
	slots := make(chan struct{}, maxTopicRetries)
	var busy sync.Map
	work := func(topic string) error {
		defer signal(t.wakeRetries)
		defer busy.Delete(topic)
		// A topic that takes nothing is probed, not tried with all its rows.
		for failures := 1; ; failures++ {
			slots <- struct{}{}
			stuck, err := t.retryTopic(stop, ctx, topic)
			<-slots
			if err != nil || !stuck || !retry.Sleep(stop, retry.Delay(failures, firstRetryDelay, maxOutageDelay)) {
				return err
			}
		}
	}
	workers.Go(func() error {
		for wait := time.Duration(0); pause(stop, wait, t.wakeRetries); {
			wait = requestPollPeriod
			var idle bool
			t.topics.change(func() { idle = len(t.topics.open) == 0 })
			if idle {
				continue
			}
			topics, err := t.refreshTopics(ctx)
			if err != nil {
				return err
			}
			for _, topic := range topics {
				if topic.Seconds == nil {
					continue
				}
				if *topic.Seconds > 0 {
					wait = min(wait, time.Duration(*topic.Seconds*float64(time.Second)))
				} else if _, taken := busy.LoadOrStore(topic.Name, true); !taken {
					workers.Go(func() error { return work(topic.Name) })
				}
			}
		}
		return nil
	})
	return workers.Wait()
}

// retryTopic works through a topic's due rows until none is left, or until it
// is stuck: a round closed or quarantined none of them.
func (t *term) retryTopic(stop, ctx context.Context, topic string) (stuck bool, err error) {
	for limit := probeRows; stop.Err() == nil; limit = min(4*limit, maxRetryRows) {
		rows, due, err := t.db.dueRows(ctx, topic, limit)
		if err != nil || due == 0 {
			return false, err
		}
		if len(rows) == 0 {
			continue
		}
		records, stalled := mapped(rows, recordOf), false
		outage := t.publish(ctx, sending{records: records, stalled: func(string) { stalled = true }})
		if err := t.settle(ctx, rows, records, outage != nil); err != nil || outage != nil {
			return false, errors.Join(outage, err)
		}
		passed := slices.ContainsFunc(records, func(r *record) bool { return r.result.Err == nil })
		if stalled {
			t.topics.stall(topic)
		} else if passed {
			t.topics.change(func() { delete(t.topics.stalled, topic) })
		}
		if !passed && !slices.ContainsFunc(records, func(r *record) bool { return errors.Is(r.result.Err, bus.ErrRejected) }) {
			return true, nil
		}
	}
	return false, nil
}

// dueRows returns the rows of a round, and how many were due.
func (db *database) dueRows(ctx context.Context, topic string, limit int) (rows []*parked.Row, due int, err error) {
	b := db.begin()
	b.parked().Due(topic, limit, maxRetryBytes, &rows, &due)
	err = b.commit(ctx)
	return rows, due, err
}

func givenUp(row *parked.Row) bool {
	return row.Message == nil || row.Request == deadletter.ActionWaive || row.State == deadletter.Waived
}

// recordOf returns what goes out for a parked row: its event, as repaired, or its marker.
func recordOf(row *parked.Row) *record {
	event, err := row.Event(parkedForm.Decode)
	r := &record{Event: event, position: row.Turn}
	if givenUp(row) {
		r.Event = event.Marker()
		return r
	}
	if err == nil {
		err = event.Validate(math.MaxInt)
	}
	if err != nil {
		r.result.Err = fmt.Errorf("%w as repaired: %w", bus.ErrRejected, err)
	}
	return r
}

// settle saves the results of a round. An operator may have changed a row
// meanwhile: what was published stays published, and a failure gives way to
// the newer request.
func (t *term) settle(ctx context.Context, tried []*parked.Row, records []*record, outage bool) error {
	at, current := time.Now(), tried
	for {
		var s settlement
		for i, r := range records {
			if err := r.result.Err; current[i] != nil &&
				(err == nil || !outage && !errors.Is(err, bus.ErrNotAttempted) && current[i].Revision == tried[i].Revision) {
				s.decide(tried[i], *current[i], r, at)
			}
		}
		if len(s.ids) == 0 {
			return nil
		}
		err := t.ledger.save(ctx, progress{accepted: s.accepted, also: s.add})
		if err == nil {
			t.report(ctx, s.changes)
			t.report(ctx, s.postponed)
		}
		if pg.Code(err) != parked.CodeRowChanged {
			return err
		}
		fresh, err := t.db.letters(ctx, mapped(tried, func(row *parked.Row) uuid.UUID { return row.ID }))
		if err != nil {
			return err
		}
		current = mapped(tried, func(row *parked.Row) *parked.Row { return fresh[row.ID] })
	}
}

// settlement is the changes that one round makes to stored rows.
type settlement struct {
	progress
	ids       []uuid.UUID
	revisions int64
	// postponed are waives whose marker must be tried again.
	changes, postponed []*parked.Change
}

func (s *settlement) decide(tried *parked.Row, row parked.Row, r *record, at time.Time) {
	s.ids, s.revisions = append(s.ids, row.ID), s.revisions+row.Revision
	err, c := r.result.Err, &parked.Change{Row: row}
	switch {
	case givenUp(tried) && unavailable(err):
		s.postponed = append(s.postponed, afterFailure(row, err))
		return
	case givenUp(tried):
		// A rejected marker closes the row too, or nothing ever could.
		c.Row.State, c.Failure = deadletter.Waived, err
		if err != nil {
			c.Outcome = audit.Unmarked
		}
	case err != nil:
		s.changes = append(s.changes, afterFailure(row, err))
		return
	default:
		c.Row.State, c.Outcome = deadletter.Resolved, "published"
		if tried.Repair != nil {
			c.RepairedDigest = new(r.Digest())
		}
	}
	c.Row.InLine = false
	s.changes = append(s.changes, c)
	s.accept(r, at)
}

func (s *settlement) add(b *batch) {
	steps := b.parked()
	steps.LockUnchanged(s.ids, s.revisions)
	for _, c := range s.postponed {
		steps.Postpone(c)
	}
	steps.Save(s.changes)
}
