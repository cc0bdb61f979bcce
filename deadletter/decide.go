package deadletter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/internal/audit"
	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/retry"
)

// Ticket names a decision that was recorded. The letter's owner carries it
// out when it next runs, and [Registry.Await] waits for that.
type Ticket struct {
	LetterID string `json:"letterId"`
	ReplayID string `json:"replayId"`
}

// ConflictError means that a letter can take no decision now: it is closed, it
// has one pending, or its handler is running. Nothing was changed.
type ConflictError struct {
	LetterID string
	State    State
	// Request is the pending decision, if there is one.
	Request Action
}

func (e *ConflictError) Error() string {
	switch {
	case !e.State.Open():
		return fmt.Sprintf("letter %s is already %s", e.LetterID, e.State)
	case e.Request != "":
		return fmt.Sprintf("letter %s already has a %s pending: wait for its outcome", e.LetterID, e.Request)
	}
	return fmt.Sprintf("letter %s is being handled right now: wait for the outcome", e.LetterID)
}

// Repair corrects how an event was encoded. Its zero fields keep what the
// original has. A changed business fact needs a new event instead.
type Repair struct {
	// Body, unless nil, stands in for the message's body. It cannot be empty.
	Body []byte `json:"body,omitzero"`
	// Version, unless 0, stands in for the event's version.
	Version int `json:"version,omitzero"`
	// Headers are laid over the message's headers.
	Headers map[string]string `json:"headers,omitempty"`
}

func (r Repair) check(maxBytes int) error {
	size := len(r.Body)
	for name, value := range r.Headers {
		if name == "" {
			return audit.Invalid("a repaired header needs a name")
		}
		size += len(name) + len(value)
	}
	switch {
	case r.Body == nil && r.Version == 0 && len(r.Headers) == 0:
		return audit.Invalid("the repair changes nothing: give a body, a version or headers, or replay instead")
	case r.Body != nil && len(r.Body) == 0:
		// It is what a failed shell pipeline leaves, and some codecs would apply it as zeros.
		return audit.Invalid("the repaired body is empty: give the whole body, or none to keep the original")
	case r.Version < 0 || r.Version > math.MaxInt32:
		return audit.Invalid("the repaired version is %d; it must be from 1 to %d", r.Version, math.MaxInt32)
	case size > maxBytes:
		return audit.Invalid("the repair has more than the %d bytes that an event may have", maxBytes)
	}
	return nil
}

// Replay asks a letter's owner for one more attempt, through its normal path
// and with the same event ID. If that fails, the letter is parked again.
func (r *Registry) Replay(ctx context.Context, decision Decision, letterID string) (Ticket, error) {
	return r.decide(ctx, decision, ActionReplay, letterID, nil)
}

// Waive gives an open letter up for good, so that its stream can go on without
// it. The decision must have a reason.
func (r *Registry) Waive(ctx context.Context, decision Decision, letterID string) (Ticket, error) {
	return r.decide(ctx, decision, ActionWaive, letterID, nil)
}

// Repair replays a letter with a correction, which replaces any earlier one.
// The original is kept, and a redelivery of it is a duplicate. The owner
// quarantines a repair that changes the event's ID, stream or sequence.
func (r *Registry) Repair(ctx context.Context, decision Decision, letterID string, repair Repair) (Ticket, error) {
	return r.decide(ctx, decision, ActionRepair, letterID, &repair)
}

// decidable is what a row must be to take a decision.
const decidable = `p.state IN ('waiting', 'retrying', 'quarantined') AND p.request IS NULL
	AND NOT (p.state = 'retrying' AND p.cause = 'RUNNING' AND p.due_at > clock_timestamp())`

// request checks a decision and returns the edit that records it.
func (r *Registry) request(decision Decision, action Action, repair *Repair) (parked.Edit, error) {
	if action == ActionWaive {
		if err := audit.NeedReason(action, decision.Reason); err != nil {
			return parked.Edit{}, err
		}
	}
	var correction *parked.Repair
	if repair != nil {
		if err := repair.check(r.maxEventBytes); err != nil {
			return parked.Edit{}, err
		}
		correction = &parked.Repair{Headers: repair.Headers, Body: repair.Body, Version: repair.Version}
	}
	return parked.Request(decision.Actor, decision.Reason, action, correction), nil
}

func (r *Registry) decide(ctx context.Context, decision Decision, action Action, letterID string, repair *Repair) (Ticket, error) {
	letter, err := r.locate(ctx, letterID)
	if err != nil {
		return Ticket{}, err
	}
	// The authorizer runs with no transaction open, since it may use the pool too.
	entry := audit.Entry[Action]{
		Actor: decision.Actor, Reason: decision.Reason, Action: action,
		Tenant: letter.tenant, Subject: cmp.Or(letter.eventID, letterID), LetterID: letter.id,
	}
	if err := r.gate.Authorize(ctx, entry); err != nil {
		return Ticket{}, err
	}
	if !letter.exists {
		return Ticket{}, ErrNotFound
	}
	request, err := r.request(decision, action, repair)
	if err != nil {
		return Ticket{}, err
	}

	type standing struct {
		State     State
		Request   Action
		Decidable bool
		Empty     bool
	}
	var before []standing
	var tickets []parked.Edited
	batch := &pgx.Batch{}
	batch.Queue(r.schema.SQL(`
		SELECT p.state, coalesce(p.request, ''), `+decidable+`, p.message IS NULL
		FROM waybill.parked p WHERE p.id = $1::uuid FOR UPDATE`), letter.id).Query(pg.Into(&before, pgx.RowToStructByPos[standing]))
	request.Queue(batch, r.schema, parked.Targets{
		IDs: []string{letter.id}, Where: decidable + ` AND (p.message IS NOT NULL OR NOT @repair::bool)`,
	}, &tickets)
	switch err := r.send(ctx, batch); {
	case err != nil:
		return Ticket{}, err
	case len(tickets) > 0:
		return Ticket(tickets[0]), nil
	case len(before) == 0:
		return Ticket{}, ErrNotFound
	case before[0].Decidable && before[0].Empty:
		return Ticket{}, audit.Invalid("letter %s has no content left to repair", letter.id)
	}
	conflict := &ConflictError{LetterID: letter.id, State: before[0].State, Request: before[0].Request}
	return Ticket{}, errors.Join(conflict, r.gate.Record(ctx, r.pool, entry, OutcomeConflict))
}

// Await waits until the letter's owner has carried a decision out, and returns
// the audit entry that says what came of it: "applied" or "published" for a
// replay that worked, "quarantined" for one that failed again, and so on. It
// waits for as long as no owner runs, so give ctx a deadline.
func (r *Registry) Await(ctx context.Context, actor string, ticket Ticket) (AuditEntry, error) {
	args := pgx.NamedArgs{}
	if id, ok := canonicalID(ticket.LetterID); ok {
		args["letter"] = id
	}
	if id, ok := canonicalID(ticket.ReplayID); ok {
		args["replay"] = id
	}
	for poll := 1; ; poll++ {
		entries, err := query(ctx, r.store, scanAuditEntry, `
			SELECT `+auditColumns+`
			FROM waybill.audit
			WHERE letter_id = @letter::uuid AND replay_id = @replay::uuid
			ORDER BY id DESC LIMIT 1`, args)
		if err != nil {
			return AuditEntry{}, err
		}
		var latest AuditEntry
		if len(entries) > 0 {
			latest = entries[0]
		}
		switch {
		case !r.Allowed(ctx, actor, ActionRead, latest.Tenant):
			return AuditEntry{}, ErrDenied
		case len(entries) == 0:
			return AuditEntry{}, ErrNotFound
		case latest.Action == ActionOutcome:
			return latest, nil
		case !retry.Sleep(ctx, retry.Delay(poll, 10*time.Millisecond, 500*time.Millisecond)):
			return AuditEntry{}, fmt.Errorf("the %s is recorded, but has no outcome yet: is the letter's owner running? %w", latest.Action, ctx.Err())
		}
	}
}
