package outbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/audit"
	"github.com/parcelflow/waybill/internal/escaped"
	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/retry"
)

// Selection picks published events. An empty field matches all.
type Selection struct {
	Tenant    string `json:"tenantId,omitzero"`
	Source    string `json:"source,omitzero"`
	Topic     string `json:"topic,omitzero"`
	Aggregate string `json:"aggregateId,omitzero"`
	// Since and Until bound the time of the append. Until is not included.
	Since time.Time `json:"since,omitzero"`
	Until time.Time `json:"until,omitzero"`
}

// RepublishRequest says what [Admin.Republish] sends again.
type RepublishRequest struct {
	Selection
	// DryRun only counts.
	DryRun bool `json:"dryRun,omitzero"`
}

// Republication is a request to republish, and its progress.
type Republication struct {
	// ID is empty after a dry run.
	ID string `json:"id,omitzero"`
	Selection
	RequestedAt time.Time `json:"requestedAt,omitzero"`
	FinishedAt  time.Time `json:"finishedAt,omitzero"`
	// Events is how many were selected. Of those, Rejected were refused by the
	// broker for good, and skipped.
	Events    int64 `json:"events"`
	Published int64 `json:"published"`
	Rejected  int64 `json:"rejected"`
	// Failures counts the tries in a row that met an unavailable topic.
	Failures int `json:"failures,omitzero"`

	// remaining is the positions that are still to be looked at.
	remaining span
}

const republicationColumns = `id::text, tenant_id, source, topic, aggregate_id, since, until, requested_at, finished_at,
	events, published, rejected, failures, next_position, end_position`

func scanRepublication(row pgx.CollectableRow) (r Republication, err error) {
	err = row.Scan(&r.ID, &r.Tenant, &r.Source, &r.Topic, &r.Aggregate, pg.UTC(&r.Since), pg.UTC(&r.Until), pg.UTC(&r.RequestedAt), pg.UTC(&r.FinishedAt),
		&r.Events, &r.Published, &r.Rejected, &r.Failures, &r.remaining.from, &r.remaining.to)
	return r, err
}

func (s Selection) check() error {
	for field, value := range map[string]string{"tenantId": s.Tenant, "source": s.Source, "topic": s.Topic, "aggregateId": s.Aggregate} {
		if err := audit.CheckIdentifier(field, value); value != "" && err != nil {
			return err
		}
	}
	if !s.Until.IsZero() && !s.Since.Before(s.Until) {
		return audit.Invalid("the selection's Since must be before its Until")
	}
	return nil
}

func (s Selection) args(more ...any) []any {
	since := pgtype.Timestamptz{Time: s.Since, Valid: !s.Since.IsZero()}
	until := pgtype.Timestamptz{Time: s.Until, Valid: !s.Until.IsZero()}
	return append([]any{s.Tenant, s.Source, s.Topic, s.Aggregate, since, until}, more...)
}

// describe is for the audit trail.
func (s Selection) describe() string {
	text := fmt.Sprintf("events of %s/%s/%s/%s", cmp.Or(s.Source, "*"), cmp.Or(s.Topic, "*"), s.Tenant, cmp.Or(s.Aggregate, "*"))
	if !s.Since.IsZero() {
		text += " since " + s.Since.UTC().Format(time.RFC3339Nano)
	}
	if !s.Until.IsZero() {
		text += " until " + s.Until.UTC().Format(time.RFC3339Nano)
	}
	return text
}

// Republish asks the active relay to publish retained events again, in order,
// to fill a new consumer or make up for a broker's loss. They keep their event
// IDs, so a consumer that has applied one ignores it. An event that was waived
// or erased goes as its marker. One that is pending or parked is left to its turn.
//
// The request is stored, and survives restarts. [Admin.Status] shows its progress.
func (a *Admin) Republish(ctx context.Context, decision deadletter.Decision, request RepublishRequest) (Republication, error) {
	r := Republication{Selection: request.Selection}
	r.Tenant = cmp.Or(r.Tenant, deadletter.AllTenants)
	entry := audit.Entry[deadletter.Action]{
		Actor: decision.Actor, Reason: decision.Reason, Action: deadletter.ActionRepublish, Tenant: r.Tenant, Subject: r.describe(),
	}
	if err := cmp.Or(a.gate.Authorize(ctx, entry), r.check()); err != nil {
		return Republication{}, err
	}
	frontier, err := one(ctx, a.db, pgx.RowTo[int64], `SELECT frontier FROM waybill.checkpoint ORDER BY id DESC LIMIT 1`)
	for rest := (span{0, frontier}); err == nil && rest.from < rest.to; {
		var found []int64
		if found, rest.from, err = a.db.selected(ctx, r.Selection, rest); len(found) > 0 {
			r.Events += int64(len(found))
			r.remaining = span{cmp.Or(r.remaining.from, found[0]), found[len(found)-1] + 1}
		}
	}
	if err != nil || request.DryRun {
		return r, a.gate.Explain(ctx, err)
	}
	r.ID = uuid.NewString()
	entry.Subject += ", as request " + r.ID
	err = a.gate.Decide(ctx, entry, func(tx pgx.Tx) error {
		return tx.QueryRow(ctx, a.db.schema.SQL(`
			INSERT INTO waybill.republishes (tenant_id, source, topic, aggregate_id, since, until, id, next_position, end_position, events)
			VALUES ($1::text, $2::text, $3::text, $4::text, $5::timestamptz, $6::timestamptz, $7::text::uuid, $8::int8, $9::int8, $10::int8)
			RETURNING requested_at`), r.args(r.ID, r.remaining.from, r.remaining.to, r.Events)...).Scan(pg.UTC(&r.RequestedAt))
	})
	if err != nil {
		return Republication{}, err
	}
	return r, nil
}

// selected looks at the first rows of a span. It returns the positions of the
// published events that match, and where to go on.
func (db *database) selected(ctx context.Context, s Selection, within span) (positions []int64, next int64, err error) {
	b := db.begin()
	b.add(`
		WITH piece AS (
			SELECT position, tenant_id, source, topic, aggregate_id, appended_at FROM waybill.events
			WHERE position >= $7::int8 AND position < $8::int8 ORDER BY position LIMIT $9::int4
		), matching AS (
			SELECT position FROM piece
			WHERE $1::text IN ('*', tenant_id) AND $2::text IN ('', source) AND $3::text IN ('', topic) AND $4::text IN ('', aggregate_id)
				AND appended_at <@ tstzrange($5::timestamptz, $6::timestamptz)
		)
		SELECT coalesce((SELECT max(position) + 1 FROM piece), $8::int8), ARRAY(
			SELECT position FROM matching
			INTERSECT
			SELECT block + unnest(offsets) FROM waybill.publications
			WHERE block > (SELECT min(position) FROM matching) - $10::int8 AND block <= (SELECT max(position) FROM matching)
			ORDER BY 1)`, s.args(within.from, within.to, maxReadRows, blockSize)...).QueryRow(into(&next, &positions))
	err = b.commit(ctx)
	return positions, next, err
}

// republish is the lane of operators' requests. It rests as long as it works,
// which leaves the database and the broker to live events half of the time.
func (t *term) republish(stop, ctx context.Context) error {
	for wait := time.Duration(0); pause(stop, wait, t.wakeRepublish); {
		began := time.Now()
		worked, err := t.republishPiece(ctx)
		if err != nil {
			return err
		}
		if wait = time.Hour; worked {
			wait = time.Since(began)
		}
	}
	return nil
}

// republishPiece advances the request that has been due longest, if one is.
func (t *term) republishPiece(ctx context.Context) (worked bool, err error) {
	request, err := one(ctx, t.db, scanRepublication,
		`SELECT `+republicationColumns+` FROM waybill.republishes WHERE due_at <= now() ORDER BY due_at LIMIT 1`)
	if errors.Is(err, pgx.ErrNoRows) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	positions, next, err := t.db.selected(ctx, request.Selection, request.remaining)
	if err != nil {
		return false, err
	}
	if request.Failures > 0 {
		// Only the event that failed, or each try would repeat all that follow it.
		positions = positions[:min(len(positions), 1)]
	}
	records, err := t.db.asPublished(ctx, positions)
	if err != nil {
		return false, err
	}
	if len(records) > 0 {
		next = records[len(records)-1].position + 1
	} else if len(positions) > 0 { // pruned meanwhile
		next = positions[len(positions)-1] + 1
	}
	outage := t.publish(ctx, sending{records: records, repeat: request.ID})

	// It goes on from the first event that must be tried again.
	before := request.Published + request.Rejected
	var failure error
	for _, r := range records {
		if err := r.result.Err; err != nil && !errors.Is(err, bus.ErrRejected) {
			next, failure = r.position, err
			break
		}
		if r.result.Err == nil {
			request.Published++
		} else {
			request.Rejected++
		}
	}
	failures, delay := 0, time.Duration(0)
	if failure != nil && outage == nil && (unavailable(failure) || request.Published+request.Rejected == before) {
		failures = request.Failures + 1
		delay = retry.Delay(failures, firstRetryDelay, maxRetryDelay)
		t.config.Logger.WarnContext(ctx, "outbox republish must wait", "request", request.ID, "error", escaped.Text(failure.Error()))
	}
	return true, cmp.Or(outage, t.db.exec(ctx, `
		UPDATE waybill.republishes SET next_position = $3::int8, published = $4::int8, rejected = $5::int8, failures = $6::int4,
			due_at = CASE WHEN $3::int8 < end_position THEN now() + $7::interval END,
			finished_at = CASE WHEN $3::int8 >= end_position THEN now() END
		WHERE id = $1::text::uuid AND next_position = $2::int8`,
		request.ID, request.remaining.from, next, request.Published, request.Rejected, failures, delay))
}

// asPublished reads the first of some events in the form in which they went
// out, which for one that was parked may be a repair or a marker.
func (db *database) asPublished(ctx context.Context, positions []int64) ([]*record, error) {
	if len(positions) == 0 {
		return nil, nil
	}
	records, err := db.read(ctx, spansOf(positions), maxReadRows, "")
	if err != nil {
		return nil, err
	}
	letters, err := db.letters(ctx, mapped(records, (*record).letterID))
	for i, r := range records {
		if row := letters[r.letterID()]; row != nil && !r.erased && (row.State == deadletter.Waived || row.Repair != nil) {
			records[i] = recordOf(row)
		}
	}
	return records, err
}
