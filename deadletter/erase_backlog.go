package deadletter

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
)

// coveredBacklog selects the rows of the consumers' backlog, named t, that have
// content from before the cut-off.
const coveredBacklog = receivedInScope + ` AND t.message IS NOT NULL AND @cut_off::timestamptz >=
	CASE WHEN ` + stampedByProducer + ` THEN coalesce(appended_at, stored_at) ELSE least(appended_at, stored_at) END`

// spentBacklog selects the rows whose events have a receipt or a letter already.
// Such a row is a redelivery, or was left by a consumer that stopped.
const spentBacklog = `(
	EXISTS (SELECT FROM waybill.receipts r
		WHERE r.event_id = t.event_id AND r.consumer = t.consumer AND r.tenant_id = t.tenant_id AND r.source = t.source
			AND r.digest = t.digest OFFSET 0)
	OR EXISTS (SELECT FROM waybill.parked p WHERE p.id = t.id OFFSET 0))`

// walkBacklog visits the covered rows, a piece at a time.
func (s *site) walkBacklog(ctx context.Context, visit func(piece) error) error {
	if !s.hasInbox {
		return nil
	}
	return s.stretches(ctx, backlogTable, func(p piece) error { return visit(piece{p.where + ` AND ` + coveredBacklog, p.args}) })
}

// searchBacklog looks for events that a consumer has acknowledged and has yet to run.
func (s *site) searchBacklog(ctx context.Context, f *search) error {
	return s.walkBacklog(ctx, func(p piece) error {
		return f.await(ctx, func() ([]Unapplied, error) {
			return query(ctx, s.store, scanUnapplied, `
				SELECT consumer, source, topic, tenant_id, aggregate_id, turn, event_id, '', ''
				FROM waybill.backlog t
				WHERE `+p.where+` AND NOT `+spentBacklog+` AND NOT `+buried+`
				ORDER BY stream, turn LIMIT @most::int4`, p.args)
		})
	})
}

func (s *site) countBacklog(ctx context.Context) error {
	return s.walkBacklog(ctx, func(p piece) error {
		counts, err := query(ctx, s.store, pgx.RowTo[int64], `SELECT count(*) FROM waybill.backlog t WHERE `+p.where, p.args)
		if err == nil {
			s.erased.Events += counts[0]
		}
		return err
	})
}

// wipeBacklog leaves each row without its content, so that it still takes its turn.
// It spares one that can still take effect, unless told otherwise, since that may
// have arrived after the search. It waits for no lock, so it cannot deadlock with a consumer.
func (s *site) wipeBacklog(ctx context.Context, dropUnapplied bool, deadline time.Time) error {
	return s.walkBacklog(ctx, func(p piece) error {
		if !dropUnapplied {
			p.where += ` AND (` + spentBacklog + ` OR ` + buried + `)`
		}
		done, err := await(ctx, deadline, func() (bool, error) { return s.wipeUnlocked(ctx, p) })
		if err == nil && !done {
			return errors.New("a long transaction has locked rows of the backlog")
		}
		return err
	})
}

// wipeUnlocked reports whether no locked row is left either.
func (s *site) wipeUnlocked(ctx context.Context, p piece) (done bool, err error) {
	type tally struct{ Wiped, Seen int64 }
	for {
		// One stream's rows are one piece, however many they are.
		tallies, err := query(ctx, s.store, pgx.RowToStructByPos[tally], `
			WITH wiped AS (
				UPDATE waybill.backlog SET message = NULL, body = NULL
				WHERE ctid = ANY (ARRAY(SELECT ctid FROM waybill.backlog t WHERE `+p.where+` LIMIT @rows::int4 FOR UPDATE SKIP LOCKED))
				RETURNING true
			)
			SELECT (SELECT count(*) FROM wiped), (SELECT count(*) FROM (SELECT FROM waybill.backlog t WHERE `+p.where+` LIMIT @rows::int4) seen)`, p.args)
		if err != nil {
			return false, err
		}
		s.erased.Events += tallies[0].Wiped
		if tallies[0].Wiped < pieceRows {
			return tallies[0].Wiped == tallies[0].Seen, nil
		}
	}
}
