package outbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/audit"
	"github.com/parcelflow/waybill/internal/escaped"
	"github.com/parcelflow/waybill/internal/parked"
)

const (
	pruneRows      = 1000
	archiveTimeout = time.Minute
)

// PruneRequest says what [Admin.Prune] deletes.
type PruneRequest struct {
	// OlderThan is how long ago an event must have been published. The default
	// is the [RelayConfig.ReplayWindow] that a relay last ran with, or else 7 days.
	OlderThan time.Duration `json:"olderThan,omitzero"`
	// ByAgeAlone goes by the time of the append, and deletes events that no
	// relay has published. It is for an outbox that only change data capture
	// reads, and is refused while a relay is live or has parked events.
	ByAgeAlone bool `json:"byAgeAlone,omitzero"`
	// DryRun only counts.
	DryRun bool `json:"dryRun,omitzero"`
	// Archive takes the events first. It is required if the relay has one.
	Archive Archive `json:"-"`
}

// Pruned is the result of [Admin.Prune].
type Pruned struct {
	// Events is how many were deleted, or in a dry run would be.
	Events int64 `json:"events"`
}

// Prune deletes old events now, in small batches, as a running relay does by
// itself. It needs authority over all tenants and, unless it is a dry run, a
// reason. With an error it returns what it had deleted by then.
func (a *Admin) Prune(ctx context.Context, decision deadletter.Decision, request PruneRequest) (Pruned, error) {
	entry := audit.Entry[deadletter.Action]{Actor: decision.Actor, Reason: decision.Reason, Action: deadletter.ActionPrune, Subject: "outbox events"}
	if err := a.gate.Authorize(ctx, entry); err != nil {
		return Pruned{}, err
	}
	if request.OlderThan == 0 {
		var err error
		if request.OlderThan, err = a.db.replayWindow(ctx); err != nil {
			return Pruned{}, a.gate.Explain(ctx, err)
		}
	}
	entry.Subject = fmt.Sprintf("outbox events published over %s ago", request.OlderThan)
	if request.ByAgeAlone {
		entry.Subject = fmt.Sprintf("outbox events appended over %s ago, published or not", request.OlderThan)
	}
	if err := a.db.mayPrune(ctx, request); err != nil {
		return Pruned{}, a.gate.Explain(ctx, err)
	}
	if !request.DryRun {
		if err := audit.NeedReason(entry.Action, entry.Reason); err != nil {
			return Pruned{}, err
		}
		// First, since each batch commits by itself.
		if err := a.gate.Record(ctx, a.db.pool, entry, audit.Requested); err != nil {
			return Pruned{}, err
		}
	}
	pass := &pruning{PruneRequest: request, db: a.db}
	err := pass.run(ctx)
	if err == nil && !request.DryRun {
		entry.Subject += fmt.Sprintf(": %d deleted", pass.count)
		err = a.gate.Record(ctx, a.db.pool, entry, audit.Done)
	}
	return Pruned{Events: pass.count}, err
}

// replayWindow returns the one that a relay last ran with.
func (db *database) replayWindow(ctx context.Context) (time.Duration, error) {
	window, err := one(ctx, db, pgx.RowTo[*time.Duration], `
		SELECT coalesce(replay_window, CASE WHEN expires_at <= now() THEN $1::interval END) FROM waybill.lease`, DefaultReplayWindow)
	if err != nil {
		return 0, err
	}
	if window == nil {
		return 0, errors.New("outbox: the active relay is of an older build, which does not tell its replay window: set PruneRequest.OlderThan")
	}
	return *window, nil
}

func (db *database) mayPrune(ctx context.Context, request PruneRequest) error {
	var archives, relayed, subscribed bool
	b := db.begin()
	b.add(`SELECT EXISTS (SELECT FROM waybill.subscribers() WHERE awaited)`).QueryRow(into(&subscribed))
	b.add(`SELECT archives, expires_at > now() OR EXISTS (SELECT FROM waybill.parked_topics()) FROM waybill.lease`).QueryRow(into(&archives, &relayed))
	switch err := b.commit(ctx); {
	case err != nil:
		return err
	case request.OlderThan < 0:
		return audit.Invalid("PruneRequest.OlderThan must not be negative")
	case request.ByAgeAlone && relayed:
		return errors.New("outbox: a relay is live or has parked events, so pruning by age alone could lose events: prune without it")
	case request.ByAgeAlone && subscribed:
		return errors.New("outbox: a consumer reads this outbox with no broker, so pruning by age alone could lose events: prune without it")
	case archives && request.Archive == nil && !request.DryRun:
		return errors.New("outbox: the relay archives events before it deletes them: leave pruning to it, or set PruneRequest.Archive")
	}
	return nil
}

// maintain is the lane of retention. Its failures are only logged: a full
// archive must not stop publishing.
func (t *term) maintain(stop, _ context.Context) error {
	window := t.config.ReplayWindow
	for wait := time.Duration(0); pause(stop, wait, nil); wait = min(window/4, time.Minute) {
		healErr, moveErr := t.db.healSequence(stop), t.moveToBroker(stop)
		began, pass := time.Now(), &pruning{OlderThan: window, Archive: t.config.Archive, db: t.db}
		err := pass.run(stop)
		t.telemetry.pruned.Add(stop, pass.count, t.telemetry.schema)
		if err == nil {
			// Only as far as events have gone: without its repair, an event would be republished as a marker.
			_, err = parked.Expire(stop, t.db.pool, t.db.schema, deadletter.RelayOwner, pass.began.Sub(pass.before)+time.Since(began))
		}
		err = errors.Join(healErr, moveErr, err, t.db.forgetRepublishes(stop, window))
		if err != nil && stop.Err() == nil {
			t.config.Logger.WarnContext(stop, "outbox retention failed", "error", escaped.Text(err.Error()))
		}
	}
	return nil
}

// pruning is one pass of retention.
type pruning struct {
	PruneRequest
	db *database
	// It deletes what was published by before. Both times are the database's.
	began, before time.Time
	count         int64
}

func (p *pruning) run(ctx context.Context) error {
	b := p.db.begin()
	b.add(`SELECT now(), now() - $1::interval`, p.OlderThan).QueryRow(into(&p.began, &p.before))
	err := b.commit(ctx)
	if err == nil && (!p.ByAgeAlone || !p.DryRun) { // or a dry run would count events twice
		err = p.published(ctx)
	}
	if err == nil && p.ByAgeAlone {
		err = p.appended(ctx)
	}
	return err
}

// published deletes old evidence together with the events that it names. What
// is pending or parked has no evidence, so it cannot be reached from here. It
// stops at the first event that a consumer with no broker has yet to get, or
// that a republish has yet to pass. A republish is waited for a day at most.
func (p *pruning) published(ctx context.Context) error {
	type evidence struct {
		RecordedAt        time.Time
		Block, Checkpoint int64
		Offsets           []int16
		Awaited           bool
	}
	for last := (evidence{}); ; {
		rows, err := all(ctx, p.db, pgx.RowToStructByPos[evidence], `
			WITH republishing AS MATERIALIZED (
				SELECT range_agg(int8range(next_position, end_position)) AS positions FROM waybill.republishes
				WHERE finished_at IS NULL AND requested_at > now() - interval '1 day'
			)
			SELECT recorded_at, block, checkpoint, offsets, waybill.awaited_by(block, offsets) IS NOT NULL
				OR EXISTS (SELECT FROM republishing, unnest(offsets) AS n WHERE block + n <@ positions)
			FROM (
				SELECT *, sum(cardinality(offsets)) OVER (ORDER BY recorded_at, block, checkpoint) - cardinality(offsets) AS earlier
				FROM (
					SELECT recorded_at, block, checkpoint, offsets FROM waybill.publications
					WHERE recorded_at >= $2::timestamptz AND recorded_at < $1::timestamptz
						AND (recorded_at, block, checkpoint) > ($2::timestamptz, $3::int8, $4::int8)
					ORDER BY recorded_at, block, checkpoint LIMIT 200) AS oldest
			) AS counted
			WHERE earlier < $5::int4 ORDER BY recorded_at, block, checkpoint`, p.before, last.RecordedAt, last.Block, last.Checkpoint, pruneRows)
		if first := slices.IndexFunc(rows, func(row evidence) bool { return row.Awaited }); first >= 0 {
			// Letters expire up to p.before, and a repaired one closed a moment before its evidence was recorded.
			p.before, rows = rows[first].RecordedAt.Add(-time.Minute), rows[:first]
		}
		if err != nil || len(rows) == 0 {
			return err
		}
		last = rows[len(rows)-1]
		var positions []int64
		b := p.db.begin()
		for _, row := range rows {
			for _, offset := range row.Offsets {
				positions = append(positions, row.Block+int64(offset))
			}
			b.add(`DELETE FROM waybill.publications WHERE block = $1::int8 AND checkpoint = $2::int8`, row.Block, row.Checkpoint)
		}
		slices.Sort(positions)
		if err := p.remove(ctx, b, positions); err != nil {
			return err
		}
	}
}

// appended walks the log until a whole piece of it is young.
func (p *pruning) appended(ctx context.Context) error {
	for after := int64(0); ; {
		positions, err := all(ctx, p.db, pgx.RowTo[int64], `
			SELECT position FROM (
				SELECT position, appended_at FROM waybill.events WHERE position > $1::int8 ORDER BY position LIMIT $2::int4) AS piece
			WHERE appended_at < $3::timestamptz ORDER BY position`, after, pruneRows, p.before)
		if err != nil || len(positions) == 0 {
			return err
		}
		after = positions[len(positions)-1]
		if err := p.remove(ctx, p.db.begin(), positions); err != nil {
			return err
		}
	}
}

// remove archives some events, then deletes them with the rest of b.
func (p *pruning) remove(ctx context.Context, b *batch, positions []int64) error {
	if p.DryRun {
		p.count += int64(len(positions))
		return nil
	}
	if p.Archive != nil {
		if err := p.db.readAll(ctx, positions, func(records []*record) error { return p.archive(ctx, records) }); err != nil {
			return fmt.Errorf("archive events: %w", err)
		}
	}
	var count int64
	b.add(`
		WITH deleted AS (DELETE FROM waybill.events WHERE position = ANY ($1::int8[]) RETURNING position)
		SELECT count(*) FROM deleted`, positions).QueryRow(into(&count))
	if err := b.commit(ctx); err != nil {
		return err
	}
	p.count += count
	return nil
}

func (p *pruning) archive(ctx context.Context, records []*record) (err error) {
	ctx, cancel := context.WithTimeout(ctx, archiveTimeout)
	defer cancel()
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("the hook panicked: %v", cause)
		}
	}()
	return p.Archive(ctx, mapped(records, func(r *record) envelope.Event { return r.Event }))
}
