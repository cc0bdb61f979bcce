package store

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/parcelflow/waybill/inbox/internal/work"
	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
)

// These steps are for the usual event, which is new and next in its stream.

// Screen returns the position of each event's stream, or -1 if the event has a
// receipt, or anything else might stand in its way. It takes no lock.
func (s *Store) Screen(ctx context.Context, conn *pgx.Conn, events []*work.Event) (positions []int64, err error) {
	ctx, cancel := context.WithTimeout(ctx, pg.Timeout)
	defer cancel()
	c := columnsOf(events)
	err = conn.QueryRow(ctx, s.sql(`
		SELECT waybill.screen_events($1::text, $2::uuid, $3::uuid[], $4::uuid[], $5::text[], $6::text[], $7::text[], $8::text[], $9::timestamptz[])`),
		s.config.Consumer, s.holder, c.letters, c.keys, c.ids, c.sources, c.topics, c.tenants, c.appended).Scan(&positions)
	return positions, err
}

const claimNextSQL = `SELECT waybill.claim_next($1::text, $2::uuid, $3::uuid, $4::int8, $5::text, $6::text, $7::text, $8::text,
	$9::text, $10::bytea, $11::timestamptz, $12::bool, $13::text, $14::text)`

// QueueClaim begins a screened event's transaction, and sets claimed once that
// is ready for the handler. It fails if the screen has been overtaken.
func (s *Store) QueueClaim(batch *pgx.Batch, e *work.Event, claimed *bool) {
	batch.Queue(s.begin)
	batch.Queue(s.claimNext, s.config.Consumer, parked.UUID(e.LetterID), parked.UUID(e.Line), e.Sequence(), e.EventID, e.Source,
		e.Topic, e.TenantID, e.AggregateID, e.Digest[:], parked.AppendedAt(&e.Header), e.ClosesStream, string(e.LikelyResult()), s.idleLimit,
	).Exec(func(pgconn.CommandTag) error {
		*claimed = true
		return nil
	})
}

// QueueGuard makes any COMMIT but that of [QueueCommit] fail. The receipt is
// claimed before the handler runs, so the handler's own could lose the event. A
// held cursor is run at a commit, and this one fails under any role.
func QueueGuard(batch *pgx.Batch) {
	batch.Queue(`DECLARE waybill_commit_guard CURSOR WITH HOLD FOR SELECT pg_catalog.concat('a handler must not commit')::int4`)
}

// QueueCommit ends a transaction in which handlers have run, and sets committed.
func QueueCommit(batch *pgx.Batch, guarded bool, committed *bool) {
	if guarded {
		batch.Queue(`CLOSE waybill_commit_guard`) // it fails if a handler has rolled back
	}
	batch.Queue(`COMMIT`).Exec(func(tag pgconn.CommandTag) error {
		if *committed = tag.String() == "COMMIT"; !*committed {
			return pgx.ErrTxCommitRollback
		}
		return nil
	})
}

// HaveReceipts reports, for each event, whether its receipt has committed.
func (s *Store) HaveReceipts(ctx context.Context, events []*work.Event) ([]bool, error) {
	c := columnsOf(events)
	return pg.Collect(ctx, s.pool(), pgx.RowTo[bool], s.sql(`
		SELECT (
			SELECT digest = e.digest FROM waybill.receipts
			WHERE event_id = e.id AND consumer = $1::text AND tenant_id = e.tenant AND source = e.source) IS TRUE
		FROM unnest($2::text[], $3::text[], $4::text[], $5::bytea[]) WITH ORDINALITY AS e(id, tenant, source, digest, n) ORDER BY n`),
		s.config.Consumer, c.ids, c.tenants, c.sources, c.digests)
}
