package deadletter

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/internal/audit"
)

// BulkOptions says how a decision on many letters is taken.
type BulkOptions struct {
	// DryRun only counts the letters.
	DryRun bool
	// Progress, if set, is called after each batch, on the caller's goroutine.
	Progress func(BulkResult)
}

// BulkResult says how far a decision on many letters has come.
type BulkResult struct {
	// Start is the database's time when the run began. Pass a dry run's as
	// [Filter.Until] to leave out what was parked or quarantined after it.
	Start time.Time `json:"start"`
	// Matched is how many letters matched, and could take a decision, at the start.
	Matched int64 `json:"matched"`
	// Requested is how many got this decision. The others went on by
	// themselves meanwhile, or got somebody else's.
	Requested int64 `json:"requested"`
}

// ReplayAll is [Registry.Replay] for every letter that matches filter, in
// stream order. It works in small transactions and bounded memory, and asks
// for each letter once, even if that is quarantined again meanwhile. Letters
// that were parked or quarantined after its start or [Filter.Until] are left out,
// as are those that would be a conflict.
// After an error, what the result counts stays requested.
func (r *Registry) ReplayAll(ctx context.Context, decision Decision, filter Filter, options BulkOptions) (BulkResult, error) {
	return r.decideAll(ctx, decision, ActionReplay, filter, options)
}

// WaiveAll is [Registry.Waive] for every letter that matches filter, in the
// way of [Registry.ReplayAll].
func (r *Registry) WaiveAll(ctx context.Context, decision Decision, filter Filter, options BulkOptions) (BulkResult, error) {
	return r.decideAll(ctx, decision, ActionWaive, filter, options)
}

func (r *Registry) decideAll(ctx context.Context, decision Decision, action Action, filter Filter, options BulkOptions) (BulkResult, error) {
	if len(filter.States) == 0 {
		filter.States = []State{Quarantined}
	}
	err := r.gate.Authorize(ctx, audit.Entry[Action]{
		Actor: decision.Actor, Reason: decision.Reason, Action: action, Tenant: filter.Tenant, Subject: "letters with " + filter.String(),
	})
	if err != nil {
		return BulkResult{}, err
	}
	if options.DryRun {
		decision.Reason = "dry run"
	}
	var result BulkResult
	if result.Start, err = r.now(ctx); err != nil {
		return result, err
	}
	letters, err := r.sweepOf(decision, action, filter, result.Start)
	if err != nil {
		return result, err
	}
	if result.Matched, err = letters.count(ctx); err != nil || options.DryRun {
		return result, err
	}
	// A letter that did not decode moves in the order once it does, and could be met twice.
	letters.where += ` AND (p.replay_id IS NULL OR NOT EXISTS (
		SELECT FROM waybill.audit a WHERE a.letter_id = p.id AND a.outcome = 'requested' AND a.at >= @start::timestamptz OFFSET 0))`
	err = letters.run(ctx, func(count int) {
		result.Requested += int64(count)
		if options.Progress != nil && count > 0 {
			options.Progress(result)
		}
	})
	return result, err
}

// quarantinedInTime leaves out a letter that became a dead one after it could have
// been counted, such as one that was still retrying. Each quarantine is in the history.
const quarantinedInTime = `(p.state <> 'quarantined'
	OR coalesce((p.history -> -1 ->> 'at')::timestamptz, p.parked_at) < least(@start::timestamptz, @until::timestamptz))`

func (r *Registry) sweepOf(decision Decision, action Action, filter Filter, start time.Time) (sweep, error) {
	args, err := filter.args()
	if err != nil {
		return sweep{}, err
	}
	request, err := r.request(decision, action, nil)
	if err != nil {
		return sweep{}, err
	}
	args["start"] = start
	return sweep{
		store: r.store,
		where: matchesFilter + ` AND p.parked_at <= @start::timestamptz AND ` + decidable + ` AND ` + quarantinedInTime,
		edit:  request,
		args:  args,
	}, nil
}

// now reads the database's clock.
func (s store) now(ctx context.Context) (time.Time, error) {
	times, err := query(ctx, s, pgx.RowTo[time.Time], `SELECT clock_timestamp()`, pgx.NamedArgs{})
	if err != nil {
		return time.Time{}, err
	}
	return times[0].UTC(), nil
}
