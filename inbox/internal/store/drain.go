package store

import (
	"context"
	"uuid"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
)

// Draining is for a caller that waits until nothing is left. It takes no
// leases, and leaves only the streams that are in an outside call.

var (
	noCall = func(stream string) string { return notHeld("runs", stream, "'00000000-0000-0000-0000-000000000000'") }

	drainAllSQL = backlogFront(`
		SELECT DISTINCT stream, $2::int8 FROM (
			SELECT stream FROM waybill.backlog b WHERE consumer = $1::text AND ` + noCall("b.stream") + `
			ORDER BY tenant_id, stored_at LIMIT $2::int8) AS oldest`)
	drainSomeSQL = backlogFront(`SELECT stream, $2::int8 FROM unnest($1::uuid[]) AS asked(stream) WHERE ` + noCall("asked.stream"))
	drainDueSQL  = `
		SELECT ARRAY(
			SELECT id FROM waybill.parked d
			WHERE ` + isDue + ` AND ` + noCall("coalesce(d.line, d.id)") + `
				AND (cardinality($2::uuid[]) = 0 OR coalesce(line, id) IN (SELECT unnest($2::uuid[])))
			ORDER BY due_at LIMIT $3::int8)`
)

// drainRows is how many backlog rows are loaded of each stream, and about of how many streams.
const drainRows = 100

// Drain deletes the finished rows of the backlog, and returns some more stored
// events that could run now. It keeps to the given streams, if there are any.
func (s *Store) Drain(ctx context.Context, only []uuid.UUID, finished []Place) (events []Loaded, err error) {
	var first, wakes, second pgx.Batch
	s.queueFinish(&first, finished)
	if len(only) == 0 {
		s.queueWakeUnstarted(&first)
		s.queueFindHandled(&first, &wakes)
	}
	if first.Len() > 0 {
		if err := s.send(ctx, &first); err != nil {
			return nil, err
		}
	}

	var due []pgtype.UUID
	wakes.Queue(s.sql(drainDueSQL), s.config.Consumer, uuids(only), dueRows).QueryRow(func(row pgx.Row) error { return row.Scan(&due) })
	collect := func(rows pgx.Rows) error {
		front, err := pgx.CollectRows(rows, s.scanBacklog)
		for _, row := range front {
			if row.Event != nil {
				events = append(events, row)
			}
		}
		return err
	}
	if len(only) == 0 {
		wakes.Queue(s.sql(drainAllSQL), s.config.Consumer, drainRows, loadBytes).Query(collect)
	} else {
		wakes.Queue(s.sql(drainSomeSQL), uuids(only), drainRows, loadBytes).Query(collect)
	}
	if err := s.send(ctx, &wakes); err != nil || len(due) == 0 {
		return events, err
	}
	s.queueLoadDue(&second, due, &events)
	err = s.send(ctx, &second)
	return events, err
}
