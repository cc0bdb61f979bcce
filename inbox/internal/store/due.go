package store

import (
	"cmp"
	"uuid"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/parcelflow/waybill/internal/parked"
)

// A parked row is looked at again when it is due. Its due time comes from a
// retry, an operator's request, a wake, or a replica that has its handler.

// dueRows is about the most that one statement loads.
const dueRows = 1000

// isDue is a condition on a parked row named d. A retry that is locked is running in another replica.
const isDue = `d.owner = $1::text AND d.due_at <= now()
	AND (d.state <> 'retrying' OR (SELECT true FROM waybill.parked WHERE id = d.id FOR KEY SHARE SKIP LOCKED))`

// queueLoadDue loads due rows, and the rows that wait right behind them, so
// that a long line does not take a search for each.
func (s *Store) queueLoadDue(batch *pgx.Batch, ids []pgtype.UUID, into *[]Loaded) {
	if len(ids) == 0 {
		return
	}
	batch.Queue(s.sql(`
		WITH due AS (
			SELECT id, line, turn, state FROM unnest($1::uuid[]) AS wanted(key)
			CROSS JOIN LATERAL (SELECT * FROM waybill.parked WHERE id = key LIMIT 1) AS d WHERE due_at <= now()
		), heads AS (
			SELECT line, max(turn) AS turn FROM due WHERE line IS NOT NULL AND state <> 'retrying' GROUP BY line
		), followers AS (
			SELECT f.id FROM heads CROSS JOIN LATERAL (
				SELECT id, cause FROM waybill.parked WHERE line = heads.line AND turn > heads.turn
				ORDER BY turn LIMIT $2::int8 / (SELECT count(*) FROM heads)) f
			WHERE f.cause IN ('BEHIND', 'SEQUENCE_GAP')
		), sized AS (
			SELECT *, sum(coalesce(octet_length(body), 0) + coalesce(octet_length(message), 0))
				OVER (ORDER BY due_at IS NULL, turn, id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS bytes_before
			FROM waybill.parked WHERE id = ANY (ARRAY(SELECT id FROM due UNION SELECT id FROM followers))
		)
		SELECT `+parked.Columns+` FROM sized p WHERE coalesce(bytes_before, 0) < $3::int8 ORDER BY p.turn, p.parked_at`),
		ids, dueRows, loadBytes,
	).Query(func(rows pgx.Rows) error {
		loaded, err := pgx.CollectRows(rows, parked.Scan)
		for _, row := range loaded {
			var line uuid.UUID
			if row.InLine {
				line = row.Line()
			}
			*into = append(*into, Loaded{s.config.Reader.FromRow(row), Place{Stream: cmp.Or(line, row.ID), Tenant: row.Header.TenantID}})
		}
		return err
	})
}

// queueFindHandled finds the kinds of event that wait for a handler, and adds
// to wakes those that this replica takes. It hops through the index from kind to
// kind, so its cost does not depend on how many events wait.
func (s *Store) queueFindHandled(batch, wakes *pgx.Batch) {
	batch.Queue(s.sql(`
		WITH RECURSIVE kinds AS (
			(SELECT topic, event_type, event_version FROM `+parked.UnhandledRows+` ORDER BY 1, 2, 3 LIMIT 1)
			UNION ALL
			SELECT next.* FROM kinds k CROSS JOIN LATERAL (
				SELECT topic, event_type, event_version FROM `+parked.UnhandledRows+`
					AND (topic, event_type, event_version) > (k.topic, k.event_type, k.event_version)
				ORDER BY 1, 2, 3 LIMIT 1) next
		)
		SELECT * FROM kinds`), s.config.Consumer,
	).Query(func(rows pgx.Rows) error {
		var topic, eventType string
		var version int
		_, err := pgx.ForEachRow(rows, []any{&topic, &eventType, &version}, func() error {
			if s.config.Reader.Takes(topic, eventType, version) {
				parked.QueueWakeUnhandled(wakes, s.config.Schema, s.config.Consumer, topic, eventType, version)
			}
			return nil
		})
		return err
	})
}

// queueWakeUnstarted is for streams that were parked before StartAtFirstSeen was set.
func (s *Store) queueWakeUnstarted(batch *pgx.Batch) {
	if s.config.StartAtFirstSeen {
		parked.QueueWakeUnstarted(batch, s.config.Schema, s.config.Consumer)
	}
}
