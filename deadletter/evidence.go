package deadletter

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/internal/escaped"
	"github.com/parcelflow/waybill/internal/pg"
)

// Evidence is all that is known of one letter.
type Evidence struct {
	Letter
	// Advice is that of its [Cause], while the letter is open.
	Advice string `json:"advice,omitzero"`
	// Message is the message as it came. It is nil once erased or expired.
	Message *Message `json:"message,omitzero"`
	// Repair is the latest repair, if there was one.
	Repair *Repair `json:"repair,omitzero"`
	// History is the first failure and the latest ones, oldest first.
	History []Attempt `json:"history"`
	// Ahead and Behind are the first 50 letters that come before this one in
	// its stream, and after it. The counts are of all of them.
	Ahead       []Letter `json:"ahead"`
	AheadCount  int64    `json:"aheadCount"`
	Behind      []Letter `json:"behind"`
	BehindCount int64    `json:"behindCount"`
	// Trail is the letter's latest 200 audit entries, oldest first.
	Trail []AuditEntry `json:"trail"`
}

// Message is a letter's content. Any of it may be personal data, and none of
// it need be valid text.
type Message struct {
	Topic string `json:"topic"`
	Key   string `json:"key"`
	// Origin is the broker's name for the message, if the subscriber knew it.
	Origin  string            `json:"origin,omitzero"`
	Headers map[string]string `json:"headers"`
	Body    []byte            `json:"body"`
}

// Attempt is one failure.
type Attempt struct {
	At    time.Time `json:"at"`
	Cause Cause     `json:"cause"`
	// Error is removed with the payload, since it may quote it.
	Error string `json:"error,omitzero"`
}

// Evidence returns one letter with its content, its neighbours and its trail.
func (r *Registry) Evidence(ctx context.Context, actor, letterID string) (Evidence, error) {
	letter, err := r.locate(ctx, letterID)
	if err != nil {
		return Evidence{}, err
	}
	if err := r.gate.Allow(ctx, actor, ActionRead, letter.tenant); err != nil {
		return Evidence{}, err
	}
	if !letter.exists {
		return Evidence{}, ErrNotFound
	}

	var e Evidence
	var found []Evidence
	batch := &pgx.Batch{}
	batch.Queue(r.schema.SQL(`
		SELECT `+letterColumns+`, p.message, p.body, p.repair_headers, p.repair_body, coalesce(p.repair_version, 0), p.history,
			(SELECT count(*) FROM waybill.parked ahead WHERE ahead.line = p.line AND ahead.turn < p.turn),
			(SELECT count(*) FROM waybill.parked behind WHERE behind.line = p.line AND behind.turn > p.turn)
		FROM waybill.parked p
		WHERE p.id = $1::uuid`), letter.id).Query(pg.Into(&found, scanEvidence))
	batch.Queue(r.schema.SQL(neighboursSQL("<")), letter.id).Query(pg.Into(&e.Ahead, scanLetter))
	batch.Queue(r.schema.SQL(neighboursSQL(">")), letter.id).Query(pg.Into(&e.Behind, scanLetter))
	batch.Queue(r.schema.SQL(`
		SELECT `+auditColumns+`
		FROM waybill.audit
		WHERE letter_id = $1::uuid
		ORDER BY id DESC LIMIT 200`), letter.id).Query(pg.Into(&e.Trail, scanAuditEntry))
	if err := r.send(ctx, batch); err != nil {
		return Evidence{}, err
	}
	if len(found) == 0 { // it was resolved and forgotten a moment ago
		return Evidence{}, ErrNotFound
	}
	slices.Reverse(e.Trail)
	r.withholdStrangers(ctx, actor, e.Trail)
	found[0].Ahead, found[0].Behind, found[0].Trail = e.Ahead, e.Behind, e.Trail
	return found[0], nil
}

func neighboursSQL(comparison string) string {
	return `
		SELECT ` + letterColumns + `
		FROM waybill.parked letter, LATERAL (
			SELECT * FROM waybill.parked
			WHERE line = letter.line AND turn ` + comparison + ` letter.turn
			ORDER BY turn LIMIT 50
		) p
		WHERE letter.id = $1::uuid
		ORDER BY p.turn`
}

func scanEvidence(row pgx.CollectableRow) (Evidence, error) {
	var (
		e                      Evidence
		message, repairHeaders *string
		body                   []byte
		repair                 Repair
	)
	err := row.Scan(append(e.fields(), &message, &body, &repairHeaders, &repair.Body, &repair.Version, &e.History, &e.AheadCount, &e.BehindCount)...)
	if err != nil {
		return e, err
	}
	if e.State.Open() {
		e.Advice = e.Cause.Advice()
	}
	for i := range e.History {
		e.History[i].At = e.History[i].At.UTC()
	}
	if message != nil {
		m, err := escaped.ParseMessage(*message, body)
		if err != nil {
			return e, fmt.Errorf("letter %s: stored message: %w", e.ID, err)
		}
		e.Message = &Message{Topic: m.Topic, Key: m.Key, Origin: m.Origin, Headers: m.Headers, Body: m.Body}
	}
	if repairHeaders != nil {
		m, err := escaped.ParseMessage(*repairHeaders, nil)
		if err != nil {
			return e, fmt.Errorf("letter %s: stored repair: %w", e.ID, err)
		}
		repair.Headers = m.Headers
	}
	if e.Repaired {
		e.Repair = &repair
	}
	return e, nil
}
