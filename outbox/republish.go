package outbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"
	"uuid"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/audit"
	"github.com/parcelflow/waybill/internal/pg"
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
	// WaitingFor names those topics. The others go on without them.
	WaitingFor []string `json:"waitingFor,omitempty"`
	// Cancelled is set if [Admin.CancelRepublish] finished the request.
	Cancelled bool `json:"cancelled,omitzero"`
}

// republications selects the requests, each with the sum of its parts.
const republications = `
	SELECT id::text, tenant_id, source, topic, aggregate_id, since, until, requested_at, parts.finished_at,
		events, parts.published, parts.rejected, parts.failures, parts.waiting_for, cancelled
	FROM waybill.republishes JOIN (
		SELECT coalesce(part_of, id) AS id, CASE WHEN every(finished_at IS NOT NULL) THEN max(finished_at) END AS finished_at,
			sum(published)::int8 AS published, sum(rejected)::int8 AS rejected, max(failures) AS failures,
			array_agg(topic ORDER BY topic) FILTER (WHERE failures > 0 AND topic <> '' AND finished_at IS NULL) AS waiting_for
		FROM waybill.republishes GROUP BY 1) AS parts USING (id)`

func scanRepublication(row pgx.CollectableRow) (r Republication, err error) {
	err = row.Scan(&r.ID, &r.Tenant, &r.Source, &r.Topic, &r.Aggregate, pg.UTC(&r.Since), pg.UTC(&r.Until), pg.UTC(&r.RequestedAt), pg.UTC(&r.FinishedAt),
		&r.Events, &r.Published, &r.Rejected, &r.Failures, &r.WaitingFor, &r.Cancelled)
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
// The request is stored, and survives restarts. [Admin.Status] shows its
// progress. A topic that fails is tried until [Admin.CancelRepublish], and
// stops no other.
func (a *Admin) Republish(ctx context.Context, decision deadletter.Decision, request RepublishRequest) (Republication, error) {
	r := Republication{Selection: request.Selection}
	r.Tenant = cmp.Or(r.Tenant, deadletter.AllTenants)
	entry := audit.Entry[deadletter.Action]{
		Actor: decision.Actor, Reason: decision.Reason, Action: deadletter.ActionRepublish, Tenant: r.Tenant, Subject: r.describe(),
	}
	if err := cmp.Or(a.gate.Authorize(ctx, entry), r.check()); err != nil {
		return Republication{}, err
	}
	var whole span
	frontier, err := one(ctx, a.db, pgx.RowTo[int64], `SELECT waybill.frontier()`)
	if err == nil {
		r.Events, whole, err = a.db.measure(ctx, r.Selection, span{0, frontier})
	}
	if err != nil || request.DryRun {
		return r, a.gate.Explain(ctx, err)
	}
	r.ID = uuid.New().String()
	entry.Subject += ", as request " + r.ID
	err = a.gate.Transact(ctx, func(tx pgx.Tx) error {
		err := tx.QueryRow(ctx, a.db.schema.SQL(`
			INSERT INTO waybill.republishes (tenant_id, source, topic, aggregate_id, since, until, id, next_position, end_position, events)
			VALUES ($1::text, $2::text, $3::text, $4::text, $5::timestamptz, $6::timestamptz, $7::text::uuid, $8::int8, $9::int8, $10::int8)
			RETURNING requested_at`), r.args(r.ID, whole.from, whole.to, r.Events)...).Scan(pg.UTC(&r.RequestedAt))
		if err != nil {
			return err
		}
		return a.gate.Record(ctx, tx, entry, audit.Requested)
	})
	if err != nil {
		return Republication{}, err
	}
	return r, nil
}

// CancelRepublish ends a request, and returns how far it came. What the relay is
// sending at that moment still goes out. A request that has finished is returned
// as it is. It takes the authority to republish for the request's tenant, and an
// unknown ID is [deadletter.ErrDenied].
func (a *Admin) CancelRepublish(ctx context.Context, decision deadletter.Decision, requestID string) (Republication, error) {
	id, err := uuid.Parse(requestID)
	if err != nil {
		return Republication{}, audit.Invalid("%.64q is not the ID of a republish", requestID)
	}
	const byID = republications + ` WHERE id = $1::text::uuid`
	r, err := one(ctx, a.db, scanRepublication, byID, id.String())
	if err != nil && !errors.Is(err, pgx.ErrNoRows) {
		return Republication{}, a.gate.Explain(ctx, err)
	}
	entry := audit.Entry[deadletter.Action]{
		Actor: decision.Actor, Reason: decision.Reason, Action: deadletter.ActionRepublish, Tenant: r.Tenant, Subject: "cancel request " + id.String(),
	}
	if err := a.gate.Authorize(ctx, entry); err != nil || r.ID == "" {
		return Republication{}, cmp.Or(err, deadletter.ErrDenied)
	}
	err = a.gate.Transact(ctx, func(tx pgx.Tx) error {
		// The lock comes first, so that the update sees a part that the relay is just adding.
		if _, err := tx.Exec(ctx, a.db.schema.SQL(`SELECT FROM waybill.republishes WHERE id = $1::text::uuid FOR UPDATE`), r.ID); err != nil {
			return err
		}
		ended, err := tx.Exec(ctx, a.db.schema.SQL(`
			UPDATE waybill.republishes SET cancelled = true, end_position = 0, due_at = NULL, finished_at = now()
			WHERE $1::text::uuid IN (id, part_of) AND EXISTS (
				SELECT FROM waybill.republishes WHERE $1::text::uuid IN (id, part_of) AND finished_at IS NULL)`), r.ID)
		if err != nil || ended.RowsAffected() == 0 {
			return err
		}
		return a.gate.Record(ctx, tx, entry, audit.Cancelled)
	})
	if err != nil {
		return Republication{}, err
	}
	return one(ctx, a.db, scanRepublication, byID, r.ID)
}

// measure counts the published events that match within a span, and narrows it to them.
func (db *database) measure(ctx context.Context, s Selection, within span) (events int64, narrowed span, err error) {
	for rest := within; err == nil && rest.from < rest.to; {
		var found []int64
		if found, rest.from, err = db.selected(ctx, s, rest); len(found) > 0 {
			events += int64(len(found))
			narrowed = span{cmp.Or(narrowed.from, found[0]), found[len(found)-1] + 1}
		}
	}
	return events, narrowed, err
}

// selected looks at the first rows of a span. It returns the positions of the
// published events that match, and where to go on. With no broker, one that any
// consumer has read counts as published, so that another which is down hides none.
func (db *database) selected(ctx context.Context, s Selection, within span, exceptTopics ...string) (positions []int64, next int64, err error) {
	b := db.begin()
	b.add(`
		WITH piece AS (
			SELECT position, tenant_id, source, topic, aggregate_id, appended_at FROM waybill.events
			WHERE position >= $7::int8 AND position < $8::int8 ORDER BY position LIMIT $9::int4
		), matching AS (
			SELECT position, topic FROM piece
			WHERE $1::text IN ('*', tenant_id) AND $2::text IN ('', source) AND $3::text IN ('', topic) AND $4::text IN ('', aggregate_id)
				AND appended_at <@ tstzrange($5::timestamptz, $6::timestamptz) AND topic <> ALL (coalesce($11::text[], '{}'))
		)
		SELECT coalesce((SELECT max(position) + 1 FROM piece), $8::int8), ARRAY(
			SELECT position FROM matching
			INTERSECT
			SELECT block + unnest(offsets) FROM waybill.publications
			WHERE block > (SELECT min(position) FROM matching) - $10::int8 AND block <= (SELECT max(position) FROM matching)
			UNION
			SELECT position FROM waybill.subscribers() AS s JOIN matching ON matching.topic = s.topic COLLATE "C"
			WHERE route = 'direct' AND NOT position <@ s.pending
			ORDER BY 1)`, s.args(within.from, within.to, maxReadRows, blockSize, exceptTopics)...).QueryRow(into(&next, &positions))
	err = b.commit(ctx)
	return positions, next, err
}
