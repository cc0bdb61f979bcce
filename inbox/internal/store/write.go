package store

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/parcelflow/waybill/inbox/internal/decide"
	"github.com/parcelflow/waybill/inbox/internal/work"
	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
)

// Record takes a group in which no handler runs through its whole transaction.
func (s *Store) Record(ctx context.Context, g *decide.Group, rules *decide.Rules) error {
	ctx, cancel := context.WithTimeout(ctx, pg.Timeout)
	defer cancel()
	conn, err := s.pool().Acquire(ctx)
	if err != nil {
		return err
	}
	defer conn.Release()

	var lock, write pgx.Batch
	lock.Queue(`BEGIN ISOLATION LEVEL READ COMMITTED`)
	s.queueFacts(&lock, g)
	if err = conn.SendBatch(ctx, &lock).Close(); err == nil {
		rules.Plan(g, time.Now())
		s.QueueWrites(&write, g)
		write.Queue(`COMMIT`)
		err = conn.SendBatch(ctx, &write).Close()
	}
	if err != nil {
		pg.Abort(ctx, conn.Conn(), err)
	}
	return err
}

// QueueWrites stores whatever a planned group has that locking did not assume.
// It comes before the handlers, which may switch to a role that cannot see our tables.
func (s *Store) QueueWrites(batch *pgx.Batch, g *decide.Group) {
	var unclaimed, ended []*work.Event
	var begun []run
	for _, step := range g.Steps {
		switch {
		case !step.Facts.Claimed:
		case !step.Verdict.Consumes:
			unclaimed = append(unclaimed, step.Event)
		case step.Verdict.Result != step.LikelyResult():
			batch.Queue(s.sql(`
				UPDATE waybill.receipts SET result = $5::text
				WHERE event_id = $1::text AND consumer = $2::text AND tenant_id = $3::text AND source = $4::text`),
				step.EventID, s.config.Consumer, step.TenantID, step.Source, string(step.Verdict.Result))
		}
		if step.Change != nil {
			step.Change.Queue(batch, s.config.Schema)
		}
		switch {
		case step.Action == decide.StartCall:
			begun = append(begun, run{step.Event, step.Facts.Deaths, decide.CallLease(step.Route.Handler)})
		case step.EndsRun():
			ended = append(ended, step.Event)
		}
	}
	s.queueUnclaim(batch, unclaimed)
	s.queueRuns(batch, begun)
	s.queueEndRuns(batch, ended)
	s.queueCorrectPositions(batch, g.Streams)
	for _, stream := range g.Streams {
		if stream.Wakes {
			parked.QueueWake(batch, s.config.Schema, stream.Line, stream.Position).Exec(func(tag pgconn.CommandTag) error {
				stream.Woke = tag.RowsAffected() > 0
				return nil
			})
		}
	}
}

func (s *Store) queueUnclaim(batch *pgx.Batch, events []*work.Event) {
	if len(events) == 0 {
		return
	}
	c := columnsOf(events)
	batch.Queue(s.sql(`
		DELETE FROM waybill.receipts WHERE ctid = ANY (ARRAY(
			SELECT (SELECT ctid FROM waybill.receipts WHERE event_id = e.id AND consumer = $1::text AND tenant_id = e.tenant AND source = e.source)
			FROM unnest($2::text[], $3::text[], $4::text[]) AS e(id, tenant, source)))`),
		s.config.Consumer, c.ids, c.tenants, c.sources)
}

// queueCorrectPositions is for the streams that did not end where locking put them, or that have closed.
func (s *Store) queueCorrectPositions(batch *pgx.Batch, streams []*decide.Stream) {
	streams = slices.DeleteFunc(slices.Clone(streams), func(stream *decide.Stream) bool {
		highest := stream.Last.Sequence()
		return highest == 0 || stream.Position == max(highest, stream.LockedAt) && !stream.Closes
	})
	if len(streams) == 0 {
		return
	}
	batch.Queue(s.sql(`
		UPDATE waybill.positions
		SET last_sequence = ($2::int8[])[array_position($1::uuid[], line)],
			closed_at = CASE WHEN ($3::bool[])[array_position($1::uuid[], line)] THEN now() ELSE closed_at END
		WHERE line = ANY ($1::uuid[])`),
		column(streams, func(s *decide.Stream) pgtype.UUID { return parked.UUID(s.Line) }),
		column(streams, func(s *decide.Stream) int64 { return s.Position }),
		column(streams, func(s *decide.Stream) bool { return s.Closes }))
}
