package outbox

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strconv"
	"sync"
	"time"
	"uuid"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/escaped"
	"github.com/parcelflow/waybill/internal/ident"
	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/retry"
)

const (
	firstRetryDelay = 250 * time.Millisecond
	maxRetryDelay   = 30 * time.Second
)

// parkedForm is how a parked event is stored, whatever the relay's codec.
var parkedForm envelope.CloudEvents

func (r *record) letterID() uuid.UUID {
	return ident.Of(deadletter.RelayOwner, r.Source, r.EventID, strconv.FormatInt(r.position, 10))
}

func (r *record) line() uuid.UUID { return parked.Line(deadletter.RelayOwner, r.Stream()) }

// parked returns the steps that b can take on the parked table.
func (b *batch) parked() parked.RelaySteps {
	return parked.RelaySteps{Batch: &b.Batch, Schema: b.db.schema}
}

// parkedTopics is all that the relay remembers of parked rows. Which streams
// they hold is asked of the database, so memory does not grow with them.
type parkedTopics struct {
	mu sync.Mutex
	// open has at least the topics with open rows. stalled has those that took
	// long to fail: their new events are parked untried, to delay no others.
	open, stalled map[string]bool
}

func (p *parkedTopics) change(f func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	f()
}

func (p *parkedTopics) stall(topic string) { p.change(func() { p.stalled[topic] = true }) }

type topicDue struct {
	Name string
	// Seconds is nil if nothing in the topic has a due time.
	Seconds *float64
}

func (t *term) refreshTopics(ctx context.Context) (topics []topicDue, err error) {
	// Or it could forget a topic that was parked while it asked.
	t.ledger.saving.Lock()
	defer t.ledger.saving.Unlock()
	err = t.db.poll(ctx, pg.Into(&topics, pgx.RowToStructByPos[topicDue]), `SELECT name, due_in FROM waybill.parked_topics()`)
	if err != nil {
		return nil, err
	}
	t.topics.change(func() {
		t.topics.open = map[string]bool{}
		for _, topic := range topics {
			t.topics.open[topic.Name] = true
		}
	})
	return topics, nil
}

// holdBack gives a result to each record that must not be published now.
func (t *term) holdBack(ctx context.Context, records []*record) error {
	byLine := map[uuid.UUID][]*record{}
	t.topics.change(func() {
		for _, r := range records {
			if t.topics.stalled[r.Topic] {
				r.result.Err = bus.ErrNotAttempted
			}
			if t.topics.open[r.Topic] && r.sequenced() {
				line := r.line()
				byLine[line] = append(byLine[line], r)
			}
		}
	})
	if len(byLine) == 0 {
		return nil
	}
	var held []uuid.UUID
	b := t.db.begin()
	b.parked().HeldLines(slices.Collect(maps.Keys(byLine)), &held)
	err := b.commit(ctx)
	for _, line := range held {
		for _, r := range byLine[line] {
			r.result.Err = errBehind
		}
	}
	return err
}

// park stores failed records in the checkpoint that takes them out of the pending set.
func (t *term) park(ctx context.Context, done progress, failed []*record) error {
	changes := make([]*parked.Change, len(failed))
	for i, r := range failed {
		message, _ := parkedForm.Encode(r.Event) // binary mode always encodes
		changes[i] = afterFailure(parked.Row{
			ID: r.letterID(), Owner: deadletter.RelayOwner, InLine: r.sequenced(), Turn: r.position,
			Header: r.Header, Digest: r.Digest(), Message: &message,
		}, r.result.Err)
	}
	done.also = func(b *batch) {
		b.parked().Save(changes)
		t.topics.change(func() {
			for _, r := range failed {
				t.topics.open[r.Topic] = true
			}
		})
	}
	if err := t.ledger.save(ctx, done); err != nil {
		return err
	}
	signal(t.wakeRetries)
	t.report(ctx, changes)
	return nil
}

// afterFailure decides what becomes of an event that was not published.
func afterFailure(row parked.Row, err error) *parked.Change {
	c := &parked.Change{Row: row}
	switch {
	case errors.Is(err, errBehind):
		c.Row.State, c.Row.Cause = deadletter.Waiting, deadletter.Behind
	case errors.Is(err, bus.ErrNotAttempted):
		c.Row.State, c.Row.Cause = deadletter.Retrying, deadletter.PublishFailed
	case errors.Is(err, bus.ErrRejected):
		c.Row.State, c.Row.Cause, c.Failure = deadletter.Quarantined, deadletter.PublishRejected, err
		c.Row.Attempts++
	default: // unavailability spends no attempt
		c.Row.State, c.Row.Cause, c.Failure = deadletter.Retrying, deadletter.PublishFailed, err
		c.Row.Deferrals++
		c.DueIn = retry.Delay(c.Row.Deferrals, firstRetryDelay, maxRetryDelay)
	}
	return c
}

// report tells the log and the hook about committed changes.
func (t *term) report(ctx context.Context, changes []*parked.Change) {
	logged := map[string]bool{}
	for _, c := range changes {
		if c.Failure == nil {
			continue
		}
		h, failure := &c.Row.Header, escaped.Text(c.Failure.Error())
		if c.Row.State == deadletter.Quarantined {
			notice := c.Row.Notice()
			t.config.Logger.WarnContext(ctx, "event quarantined", "cause", notice.Cause, "letter", notice.LetterID,
				"stream", notice.Stream.String(), "sequence", notice.Sequence, "event", notice.EventID, "error", failure)
			t.telemetry.quarantined(ctx)
			t.notify(ctx, notice)
		} else if !logged[h.Topic] {
			logged[h.Topic] = true
			t.config.Logger.WarnContext(ctx, "outbox events could not be published", "topic", h.Topic, "error", failure)
		}
	}
}

func (t *term) notify(ctx context.Context, notice deadletter.Notice) {
	if t.config.OnQuarantine == nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, pg.Timeout)
	defer cancel()
	defer func() {
		if cause := recover(); cause != nil {
			t.config.Logger.ErrorContext(ctx, "outbox OnQuarantine hook panicked", "panic", cause)
		}
	}()
	t.config.OnQuarantine(ctx, notice)
}

// letters returns the parked rows with these IDs that exist.
func (db *database) letters(ctx context.Context, ids []uuid.UUID) (map[uuid.UUID]*parked.Row, error) {
	var rows []*parked.Row
	b := db.begin()
	b.parked().Load(ids, &rows)
	err := b.commit(ctx)
	byID := make(map[uuid.UUID]*parked.Row, len(rows))
	for _, row := range rows {
		byID[row.ID] = row
	}
	return byID, err
}
