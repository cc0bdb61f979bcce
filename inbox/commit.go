package inbox

import (
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
)

// queueCommit stores whatever differs from what locking assumed, and commits.
func (g *group) queueCommit(batch *pgx.Batch) {
	var writes pgx.Batch
	for i := range g.steps {
		s := &g.steps[i]
		g.queueReceipt(&writes, s, i < g.done)
		if s.change != nil && i < g.done {
			s.change.Queue(&writes, g.schema)
		}
	}
	g.queueStreams(&writes)
	if writes.Len() > 0 {
		// Middleware may have switched to a role that cannot see our tables.
		batch.Queue(`SELECT set_config('role', $1::text, true)`, g.role)
		batch.Queue(pg.PreferIndexes)
		batch.QueuedQueries = append(batch.QueuedQueries, writes.QueuedQueries...)
	}
	// CLOSE fails in a transaction that failed, so COMMIT never turns into a quiet ROLLBACK.
	batch.Queue(`CLOSE waybill_commit_guard`)
	batch.Queue(`COMMIT`).Exec(func(pgconn.CommandTag) error {
		g.committed = true
		return nil
	})
}

func (g *group) queueReceipt(batch *pgx.Batch, s *step, done bool) {
	const thisReceipt = ` WHERE event_id = $1::text AND consumer = $2::text AND tenant_id = $3::text AND source = $4::text`
	switch e := &s.event; {
	case !s.facts.claimed:
	case !done || !s.verdict.consumes:
		batch.Queue(g.schema.SQL(`DELETE FROM waybill.receipts`+thisReceipt), e.EventID, g.config.Name, e.TenantID, e.Source)
	case s.verdict.result != s.likelyResult():
		batch.Queue(g.schema.SQL(`UPDATE waybill.receipts SET result = $5::text`+thisReceipt),
			e.EventID, g.config.Name, e.TenantID, e.Source, string(s.verdict.result))
	}
}

// queueStreams corrects the positions, and wakes the parked rows that the
// group's changes may have freed.
func (g *group) queueStreams(batch *pgx.Batch) {
	type ending struct {
		position                 int64
		closes, changed, hasLine bool
	}
	var end ending
	for i := range g.steps {
		s := &g.steps[i]
		if i == 0 || g.steps[i-1].stream != s.stream {
			end = ending{position: s.stream.lockedAt}
		}
		if i < g.done {
			end.closes = end.closes || s.verdict.consumes && s.event.ClosesStream
			end.changed = end.changed || s.isNews || s.position != end.position
			end.hasLine = end.hasLine || s.facts.hasLine || s.verdict.consumes && s.stream.firstParked != 0
			end.position = s.position
		}
		if !g.endsStream(i) {
			continue
		}
		if end.position != s.stream.written || end.closes {
			batch.Queue(g.schema.SQL(`
				UPDATE waybill.positions
				SET last_sequence = $2::int8, closed_at = CASE WHEN $3::bool THEN now() ELSE closed_at END
				WHERE line = $1::uuid`), parked.UUID(s.line), end.position, end.closes)
		}
		if end.changed && end.hasLine {
			queueWake(batch, g.schema, s.line, end.position).Exec(func(tag pgconn.CommandTag) error {
				if tag.RowsAffected() > 0 {
					g.woken = append(g.woken, s.line)
				}
				return nil
			})
		}
	}
}
