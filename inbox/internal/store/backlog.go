package store

import (
	"context"
	"time"
	"uuid"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/parcelflow/waybill/inbox/internal/work"
	"github.com/parcelflow/waybill/internal/escaped"
	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
)

// Loaded is an event, and where it is stored.
type Loaded struct {
	Event *work.Event
	Place Place
}

// Place is the row of a stored event.
type Place struct {
	// Stream and Tenant are what the row is filed under.
	Stream uuid.UUID
	Tenant string
	// A backlog row has the next three. server is the one that had the row before the event ran.
	turn   int64
	id     uuid.UUID
	server int64
}

// InBacklog reports whether the row is one of the backlog's, and not a parked one.
func (p Place) InBacklog() bool { return p.id != uuid.Nil() }

// PlaceOf returns where [Store.SetAside] would put an event that is about to run.
func (s *Store) PlaceOf(e *work.Event) Place {
	return Place{Stream: e.Key(), Tenant: e.TenantID, turn: e.Sequence(), id: e.LetterID, server: s.Server().startedAt}
}

// Stored is what [Store.SetAside] has done.
type Stored struct {
	// Added counts the events that were not in the backlog yet.
	Added int
	// Since is a time on the database's clock that is not after any of their rows'.
	Since time.Time
}

// SetAside stores events in the backlog, unless they are there, and leases the
// given streams. It takes no position's lock, so it never waits for a handler.
func (s *Store) SetAside(ctx context.Context, events []*work.Event, lease []uuid.UUID) (Stored, error) {
	if len(events) <= 1 || bytesOf(events) <= storeBytes {
		stored, err := s.setAside(ctx, events, lease)
		switch {
		case !pg.IsBadContent(err):
			return stored, err
		case len(events) == 1:
			// The database cannot take the event's names. Its message can be stored all the same.
			return s.setAside(ctx, []*work.Event{events[0].Unstorable(err)}, lease)
		}
	}
	stored, err := s.SetAside(ctx, events[:len(events)/2], lease)
	if err != nil {
		return stored, err
	}
	rest, err := s.SetAside(ctx, events[len(events)/2:], nil)
	return Stored{stored.Added + rest.Added, stored.Since}, err
}

// storeBytes is about the most that one statement stores. Sending it takes several times as much memory.
const storeBytes = 1 << 20

func bytesOf(events []*work.Event) (total int) {
	for _, e := range events {
		total += e.Bytes()
	}
	return total
}

func (s *Store) setAside(ctx context.Context, events []*work.Event, lease []uuid.UUID) (stored Stored, err error) {
	batch, c := &pgx.Batch{}, columnsOf(events)
	batch.Queue(`SELECT now(), ` + durably + `, ` + planOnce).QueryRow(func(row pgx.Row) error { return row.Scan(&stored.Since, nil, nil) })
	// The order keeps two replicas that store the same events from a deadlock.
	batch.Queue(s.sql(`
		INSERT INTO waybill.backlog (consumer, stream, turn, id, tenant_id, aggregate_id, source, topic, appended_at,
			event_id, event_type, event_version, closes_stream, digest, size, message, body)
		SELECT $1::text, stream, turn, id, tenant, aggregate, source, topic, appended_at, event_id, event_type, version, closes, digest, size,
			CASE WHEN NOT erased THEN message END, CASE WHEN NOT erased THEN body END
		FROM (
			SELECT *, EXISTS (SELECT FROM waybill.erasures WHERE tenant_id = ANY ($5::text[]) AND erased_at >= ANY ($9::timestamptz[]))
				AND waybill.is_erased(tenant, aggregate, source, topic, appended_at) AS erased
			FROM unnest($2::uuid[], $3::int8[], $4::uuid[], $5::text[], $6::text[], $7::text[], $8::text[], $9::timestamptz[],
				$10::text[], $11::text[], $12::int4[], $13::bool[], $14::bytea[], $15::int4[], $16::text[], $17::bytea[])
				AS e(stream, turn, id, tenant, aggregate, source, topic, appended_at, event_id, event_type, version, closes, digest, size, message, body)
			ORDER BY stream, turn, id) AS e
		ON CONFLICT DO NOTHING`),
		s.config.Consumer, c.keys, c.sequences, c.letters, c.tenants, c.aggregates, c.sources, c.topics, c.appended, c.ids,
		column(events, func(e *work.Event) string { return e.EventType }),
		column(events, func(e *work.Event) int { return e.EventVersion }),
		column(events, func(e *work.Event) bool { return e.ClosesStream }),
		c.digests, column(events, (*work.Event).Bytes),
		column(events, func(e *work.Event) string { return escaped.Message(*e.Message) }),
		column(events, func(e *work.Event) []byte { return e.Message.Body }),
	).Exec(func(tag pgconn.CommandTag) error {
		stored.Added = int(tag.RowsAffected())
		return nil
	})
	if len(lease) > 0 {
		s.queueLeaseTurn(batch)
		s.queueLease(batch, uuids(lease))
	}
	err = s.send(ctx, batch)
	return stored, err
}

// queueFinish deletes the rows of events whose outcomes have committed. After a
// failover such an outcome may be gone, so the rows stay and are looked at again.
func (s *Store) queueFinish(batch *pgx.Batch, places []Place) {
	if len(places) == 0 {
		return
	}
	batch.Queue(s.sql(`
		DELETE FROM waybill.backlog WHERE ctid = ANY (ARRAY(
			SELECT (SELECT ctid FROM waybill.backlog WHERE stream = e.stream AND turn = e.turn AND id = e.id FOR UPDATE SKIP LOCKED)
			FROM unnest($1::uuid[], $2::int8[], $3::uuid[], $4::int8[]) AS e(stream, turn, id, server)
			WHERE e.server = (SELECT `+serverStart+`)))`),
		column(places, func(p Place) pgtype.UUID { return parked.UUID(p.Stream) }),
		column(places, func(p Place) int64 { return p.turn }),
		column(places, func(p Place) pgtype.UUID { return parked.UUID(p.id) }),
		column(places, func(p Place) int64 { return p.server }))
}

// loadBytes is about the most that one statement loads.
const loadBytes = 2 << 20

// backlogFront selects the first rows of streams. The given query returns each
// stream, and the most rows for it. Of those past $3 bytes it tells only the stream.
func backlogFront(streams string) string {
	return `
		SELECT stream, fits, turn, id, ` + serverStart + `, tenant_id, source, topic, aggregate_id, event_id, event_type, event_version,
			closes_stream, appended_at, digest, CASE WHEN fits THEN message END, CASE WHEN fits THEN body END
		FROM (
			SELECT b.*, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size < $3::int8 AS fits
			FROM (` + streams + `) AS wanted(stream, most)
			CROSS JOIN LATERAL (SELECT * FROM waybill.backlog WHERE stream = wanted.stream ORDER BY turn, id LIMIT most) AS b) AS front`
}

// scanBacklog reads a row of [backlogFront]. Its event is nil if it did not fit.
func (s *Store) scanBacklog(row pgx.CollectableRow) (Loaded, error) {
	var (
		l            Loaded
		at           = &l.Place
		erased       = parked.Row{Owner: s.config.Consumer}
		h            = &erased.Header
		fits         bool
		message      *string
		digest, body []byte
	)
	err := row.Scan((*[16]byte)(&at.Stream), &fits, &at.turn, (*[16]byte)(&at.id), &at.server, &at.Tenant, &h.Source, &h.Topic, &h.AggregateID,
		&h.EventID, &h.EventType, &h.EventVersion, &h.ClosesStream, pg.UTC(&h.AppendedAt), &digest, &message, &body)
	if err != nil || !fits {
		return l, err
	}
	if message == nil {
		erased.ID, h.TenantID, h.AggregateSequence = at.id, at.Tenant, at.turn
		copy(erased.Digest[:], digest)
		l.Event = s.config.Reader.FromRow(&erased)
		l.Event.Row = nil // it only lent its columns
		return l, nil
	}
	parsed, err := escaped.ParseMessage(*message, body)
	l.Event = s.config.Reader.FromBacklog(&parsed)
	return l, err
}
