package outbox

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/google/uuid"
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

// dueRows returns the due rows that are first in their line, each followed by
// some that wait behind it, and how many rows were due. A due row further back
// has a request, which it keeps until its turn.
func (db *database) dueRows(ctx context.Context, topic string, limit int) (rows []*parked.Row, due int, err error) {
	const dueSQL = `
		WITH due AS MATERIALIZED (
			SELECT id, line, turn, line IS NULL OR turn = (SELECT min(turn) FROM waybill.parked WHERE line = d.line) AS first
			FROM waybill.parked AS d
			WHERE ` + relayRows + ` AND topic = $1::text AND coalesce(due_at, 'infinity') <= now()
			ORDER BY coalesce(due_at, 'infinity') LIMIT $2::int4
		)`
	b := db.begin()
	b.add(dueSQL+`, early AS (
			UPDATE waybill.parked SET due_at = NULL WHERE id = ANY (ARRAY(SELECT id FROM due WHERE NOT first))
		)
		SELECT count(*) FROM due`, topic, limit).QueryRow(into(&due))
	b.add(dueSQL+`
		SELECT `+parked.Columns+` FROM (
			SELECT p.*, sum(coalesce(octet_length(p.message) + octet_length(p.body) + coalesce(octet_length(p.repair_body), 0), 0))
				OVER (ORDER BY p.turn ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS before
			FROM due CROSS JOIN LATERAL (
				(SELECT * FROM waybill.parked WHERE id = due.id AND due.line IS NULL)
				UNION ALL
				(SELECT * FROM waybill.parked WHERE line = due.line AND turn >= due.turn ORDER BY turn
					LIMIT $2::int4 / greatest((SELECT count(*) FROM due WHERE first), 1))
			) AS p
			WHERE due.first
		) AS p
		WHERE coalesce(before, 0) < $3::int8 ORDER BY p.turn`, topic, limit, maxRetryBytes).Query(pg.Into(&rows, parked.Scan))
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
		if pg.Code(err) != codeRowChanged {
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
	// Revisions only rise, so their sum shows whether any has changed.
	b.add(`
		SELECT CASE WHEN sum(revision) IS DISTINCT FROM $2::int8 THEN waybill.fail('WB012', 'a parked row has changed') END
		FROM (SELECT revision FROM waybill.parked WHERE id = ANY ($1::uuid[]) ORDER BY id FOR UPDATE) AS locked`,
		keys(s.ids), s.revisions)
	for _, c := range s.postponed {
		// A Change answers its row's request, and this one must stay open.
		failure := *c
		failure.Row.Request = ""
		failure.Queue(&b.Batch, b.db.schema)
		b.add(`UPDATE waybill.parked SET request = nullif($2::text, '') WHERE id = $1::uuid`, parked.UUID(c.Row.ID), string(c.Row.Request))
	}
	addChanges(b, s.changes)
}
