package outbox

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
)

// The lease only keeps relays from doing the same work. What keeps two of them
// safe is the fence on the checkpoint.

var errLeaseLost = errors.New("another relay has taken the lease")

func (r *Relay) leasePeriod() time.Duration { return min(time.Second, r.config.LeaseDuration/4) }

// claim takes or renews the lease, by the database's clock. It also reports
// whether a republish is due, to spare an idle relay a query.
//
// The lease tells [Admin.Prune] how the relay keeps events. A one-off drain may
// have been given no settings, so it can only make that stricter.
func (r *Relay) claim(ctx context.Context, holder pgtype.UUID) (held, republishDue bool, err error) {
	err = r.db.poll(ctx, func(rows pgx.Rows) error {
		if held = rows.Next(); held {
			return rows.Scan(&republishDue)
		}
		return rows.Err()
	}, `
		UPDATE waybill.lease SET holder = $1::uuid, expires_at = clock_timestamp() + $2::interval,
			archives = $3::bool OR archives AND $5::bool, replay_window = greatest($4::interval, CASE WHEN $5::bool THEN replay_window END)
		WHERE holder IS NULL OR holder = $1::uuid OR expires_at < clock_timestamp()
		RETURNING EXISTS (SELECT FROM waybill.republishes WHERE due_at <= now())`,
		holder, r.config.LeaseDuration, r.config.Archive != nil, r.config.ReplayWindow, !r.running.Load())
	return held, republishDue, err
}

func (t *term) keepLease(stop, ctx context.Context) error {
	for pause(stop, t.leasePeriod(), nil) {
		// Cancelled halfway, a renewal could land after the release.
		held, republishDue, err := t.claim(ctx, t.ledger.holder)
		if err != nil {
			return err
		}
		if !held {
			return errLeaseLost
		}
		if republishDue {
			signal(t.wakeRepublish)
		}
	}
	return nil
}

// release lets another relay take over at once. One that stays to try again
// still counts as live. If this fails, the lease runs out by itself.
func (r *Relay) release(ctx context.Context, holder pgtype.UUID, staying bool) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	err := r.db.exec(ctx, `
		UPDATE waybill.lease SET holder = NULL, expires_at = CASE WHEN $2::bool THEN expires_at ELSE now() END
		WHERE holder = $1::uuid`, holder, staying)
	if err != nil {
		r.config.Logger.DebugContext(ctx, "outbox relay could not release its lease", "error", err)
	}
}
