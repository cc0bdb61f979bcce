package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/inbox/internal/decide"
	"github.com/parcelflow/waybill/inbox/internal/work"
)

// A run is recorded before it begins, and the record is deleted when it ends.
// One that another replica finds was cut short by the death of its process.

// run is one that is about to begin, of an event that has been present at so many deaths.
type run struct {
	event  *work.Event
	deaths int
	lease  time.Duration
}

func (s *Store) queueRuns(batch *pgx.Batch, runs []run) {
	if len(runs) == 0 {
		return
	}
	c := columnsOf(column(runs, func(r run) *work.Event { return r.event }))
	batch.Queue(s.sql(`
		INSERT INTO waybill.runs (stream, id, tenant_id, expires_at, deaths, holder, consumer)
		SELECT unnest($1::uuid[]), unnest($2::uuid[]), unnest($3::text[]),
			clock_timestamp() + unnest($4::int8[]) * interval '1 ms', unnest($5::int4[]) + 1, $6::uuid, $7::text
		ON CONFLICT (stream, id) DO UPDATE SET holder = excluded.holder, expires_at = excluded.expires_at, deaths = excluded.deaths`),
		c.keys, c.letters, c.tenants, column(runs, func(r run) int64 { return r.lease.Milliseconds() }),
		column(runs, func(r run) int { return r.deaths }), s.holder, s.config.Consumer)
}

// BeginSuspectRun records the run of a suspect's transactional handler. Its
// lease lasts until the transaction's locks take over.
func (s *Store) BeginSuspectRun(ctx context.Context, e *work.Event) error {
	batch := &pgx.Batch{}
	s.queueRuns(batch, []run{{e, e.Deaths, time.Second}})
	return s.send(ctx, batch)
}

// BeginRuns records that events are about to run. It leaves alone the records of earlier runs.
func (s *Store) BeginRuns(ctx context.Context, events []*work.Event) error {
	batch, c := &pgx.Batch{}, columnsOf(events)
	batch.Queue(`SELECT ` + hastily + `, ` + planOnce)
	batch.Queue(s.sql(`
		INSERT INTO waybill.runs (stream, id, tenant_id, holder, expires_at, deaths, consumer)
		SELECT *, $4::uuid, now(), $5::int4, $6::text FROM unnest($1::uuid[], $2::uuid[], $3::text[]) ORDER BY 1, 2
		ON CONFLICT DO NOTHING`), c.keys, c.letters, c.tenants, s.holder, decide.DeathsToSuspect, s.config.Consumer)
	return s.send(ctx, batch)
}

// EndRuns deletes this replica's records of runs that have ended with no outcome to commit.
func (s *Store) EndRuns(ctx context.Context, events []*work.Event) error {
	batch, c := &pgx.Batch{}, columnsOf(events)
	batch.Queue(`SELECT ` + hastily + `, ` + planOnce)
	batch.Queue(s.sql(`
		DELETE FROM waybill.runs WHERE ctid = ANY (ARRAY(
			SELECT (SELECT ctid FROM waybill.runs WHERE stream = e.stream AND id = e.id AND holder = $3::uuid FOR UPDATE SKIP LOCKED)
			FROM unnest($1::uuid[], $2::uuid[]) AS e(stream, id)))`), c.keys, c.letters, s.holder)
	return s.send(ctx, batch)
}

// queueEndRuns deletes the records of events that have an outcome, whoever made them.
func (s *Store) queueEndRuns(batch *pgx.Batch, events []*work.Event) {
	if len(events) == 0 {
		return
	}
	c := columnsOf(events)
	batch.Queue(s.sql(`
		DELETE FROM waybill.runs WHERE ctid = ANY (ARRAY(
			SELECT (SELECT ctid FROM waybill.runs WHERE stream = e.stream AND id = e.id)
			FROM unnest($1::uuid[], $2::uuid[]) AS e(stream, id)))`), c.keys, c.letters)
}
