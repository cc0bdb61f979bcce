package outbox

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/escaped"
	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/retry"
)

// republishPart is a row of republishes. A request starts as one part. Each
// topic that fails becomes another, with its own progress and backoff.
type republishPart struct {
	id, request string
	Selection
	topicsApart []string
	// remaining is the positions that are still to be looked at.
	remaining span
	// failures counts the tries in a row that met an unavailable topic.
	failures int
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

// republishPiece advances the part that has been due longest, if one is.
func (t *term) republishPiece(ctx context.Context) (worked bool, err error) {
	part, err := t.db.duePart(ctx)
	if errors.Is(err, pgx.ErrNoRows) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	records, next, err := t.db.nextPiece(ctx, part)
	if err != nil {
		return false, err
	}
	outage := t.publish(ctx, sending{records: records, repeat: part.request})

	// A topic goes on from its first event that must be tried again.
	var done tally
	var failed []*record
	if outage == nil && part.Topic == "" {
		for _, records := range byTopic(records) {
			if first := done.countUntilFailure(records); first != nil {
				failed = append(failed, first)
			}
		}
	} else if first := done.countUntilFailure(records); first != nil {
		next = first.position
		if outage == nil && (unavailable(first.result.Err) || done == tally{}) {
			done.failures = part.failures + 1
			t.logWaitingRepublish(ctx, part, first)
		}
	}
	for _, first := range failed {
		if unavailable(first.result.Err) {
			t.logWaitingRepublish(ctx, part, first)
		}
	}
	return true, cmp.Or(outage, t.db.advancePart(ctx, part, next, done, failed))
}

func (t *term) logWaitingRepublish(ctx context.Context, part republishPart, failed *record) {
	t.config.Logger.WarnContext(ctx, "outbox republish must wait", "request", part.request, "topic", failed.Topic,
		"error", escaped.Text(failed.result.Err.Error()))
}

// tally is what one piece came to.
type tally struct {
	published, rejected int64
	failures            int
}

// countUntilFailure returns the first record that must be tried again, if any.
func (t *tally) countUntilFailure(records []*record) *record {
	for _, r := range records {
		switch err := r.result.Err; {
		case err == nil:
			t.published++
		case errors.Is(err, bus.ErrRejected):
			t.rejected++
		default:
			return r
		}
	}
	return nil
}

func (db *database) duePart(ctx context.Context) (republishPart, error) {
	return one(ctx, db, func(row pgx.CollectableRow) (p republishPart, err error) {
		err = row.Scan(&p.id, &p.request, &p.Tenant, &p.Source, &p.Topic, &p.Aggregate, pg.UTC(&p.Since), pg.UTC(&p.Until),
			&p.topicsApart, &p.remaining.from, &p.remaining.to, &p.failures)
		return p, err
	}, `
		SELECT id::text, coalesce(part_of, id)::text, tenant_id, source, topic, aggregate_id, since, until,
			topics_apart, next_position, end_position, failures
		FROM waybill.republishes WHERE due_at <= now() ORDER BY due_at LIMIT 1`)
}

// nextPiece returns the part's next events, and the position that follows them.
func (db *database) nextPiece(ctx context.Context, part republishPart) (records []*record, next int64, err error) {
	positions, next, err := db.selected(ctx, part.Selection, part.remaining, part.topicsApart...)
	if err != nil || len(positions) == 0 {
		return nil, next, err
	}
	if part.failures > 0 {
		// Only the event that failed, or each try would repeat all that follow it.
		positions = positions[:1]
	}
	if records, err = db.asPublished(ctx, positions); len(records) == 0 { // pruned meanwhile
		return nil, positions[len(positions)-1] + 1, err
	}
	return records, records[len(records)-1].position + 1, err
}

// advancePart saves a piece, unless another relay has. Each of the failed
// records starts a part for its topic. The last part to finish says so in the
// audit trail. Cancelling sets end_position to 0, so nothing here revives a request.
func (db *database) advancePart(ctx context.Context, part republishPart, next int64, done tally, failed []*record) error {
	var delay time.Duration
	if done.failures > 0 {
		delay = retry.Delay(done.failures, firstRetryDelay, maxRetryDelay)
	}
	return db.exec(ctx, `
		WITH advanced AS (
			UPDATE waybill.republishes SET next_position = $3::int8, published = published + $4::int8, rejected = rejected + $5::int8,
				failures = $6::int4, topics_apart = topics_apart || $8::text[],
				due_at = CASE WHEN $3::int8 < end_position THEN now() + $7::interval END,
				finished_at = CASE WHEN $3::int8 >= end_position THEN now() END
			WHERE id = $1::text::uuid AND next_position = $2::int8
			RETURNING *
		), parted AS (
			INSERT INTO waybill.republishes (id, part_of, requested_at, tenant_id, source, topic, aggregate_id, since, until,
				next_position, end_position, events, failures)
			SELECT gen_random_uuid(), id, requested_at, tenant_id, source, failed.topic, aggregate_id, since, until,
				failed.position, end_position, 0, failed.unavailable::int4
			FROM advanced, unnest($8::text[], $9::int8[], $11::bool[]) AS failed (topic, position, unavailable) WHERE NOT cancelled
			RETURNING id
		)
		INSERT INTO waybill.audit (actor, action, tenant_id, subject, outcome, replay_id)
		SELECT 'relay', 'outcome', tenant_id, 'republish request ' || $10::text, 'done', $10::text::uuid FROM advanced
		WHERE finished_at IS NOT NULL AND NOT cancelled AND NOT EXISTS (SELECT FROM parted) AND NOT EXISTS (
			SELECT FROM waybill.republishes AS other
			WHERE $10::text::uuid IN (other.id, other.part_of) AND other.id <> advanced.id AND other.finished_at IS NULL)`,
		part.id, part.remaining.from, next, done.published, done.rejected, done.failures, delay,
		mapped(failed, func(r *record) string { return r.Topic }), positionsOf(failed), part.request,
		mapped(failed, func(r *record) bool { return unavailable(r.result.Err) }))
}

// forgetRepublishes deletes the requests whose parts all finished over window ago.
func (db *database) forgetRepublishes(ctx context.Context, window time.Duration) error {
	return db.exec(ctx, `
		DELETE FROM waybill.republishes AS r WHERE part_of IS NULL AND finished_at < now() - $1::interval AND NOT EXISTS (
			SELECT FROM waybill.republishes WHERE part_of = r.id AND (finished_at IS NULL OR finished_at >= now() - $1::interval))`, window)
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
	return records, db.amend(ctx, records)
}

// amend replaces each record that an operator has repaired or waived at the relay.
func (db *database) amend(ctx context.Context, records []*record) error {
	letters, err := db.letters(ctx, mapped(records, (*record).letterID))
	for i, r := range records {
		if row := letters[r.letterID()]; row != nil && !r.erased && (row.State == deadletter.Waived || row.Request == deadletter.ActionWaive || row.Repair != nil) {
			records[i] = recordOf(row)
		}
	}
	return err
}
