package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/parcelflow/waybill/internal/pg"
)

const (
	// BeatInterval is how often a running replica reports.
	BeatInterval = time.Second
	// A replica that is silent for doubtAfter may have died, and after deadAfter it has.
	doubtAfter, deadAfter = 3 * time.Second, 10 * time.Second
	// watchFor is how long runs are recorded after a death.
	watchFor = 10 * time.Minute
)

// Enroll records the consumer, its topics and its retention.
func (s *Store) Enroll(ctx context.Context, keepReceipts, keepClosedLetters time.Duration) error {
	var server Server
	batch := &pgx.Batch{}
	batch.Queue(s.sql(`SELECT waybill.heal_audit()`))
	// A topic that the consumer has ever had must not count as new again.
	batch.Queue(s.sql(`
		INSERT INTO waybill.consumers AS c (name, topics, keep_receipts, keep_closed_letters)
		VALUES ($1::text, $2::text[], $3::interval, $4::interval)
		ON CONFLICT (name) DO UPDATE
		SET topics = excluded.topics, keep_receipts = excluded.keep_receipts, keep_closed_letters = excluded.keep_closed_letters,
			topics_added = (
				SELECT jsonb_object_agg(topic, CASE
					WHEN added_at > now() - c.keep_receipts THEN added_at
					WHEN added_at IS NULL AND topic <> ALL (c.topics) THEN now()
					ELSE '-infinity' END)
				FROM (SELECT unnest(c.topics || excluded.topics) UNION SELECT jsonb_object_keys(c.topics_added)) AS t(topic),
					LATERAL (SELECT (c.topics_added ->> topic)::timestamptz AS added_at) AS known)
		RETURNING `+serverState), s.config.Consumer, s.config.Topics, keepReceipts, keepClosedLetters,
	).QueryRow(func(row pgx.Row) error { return row.Scan(&server.startedAt, &server.hasStandby) })
	if err := s.send(ctx, batch); err != nil {
		return err
	}
	s.server.Store(&server)
	return nil
}

// Counts is what a replica has done since its last beat.
type Counts struct {
	Duplicates int64
	// Lag is that of the event applied last. It is null if none was.
	Lag pgtype.Interval
}

// Pulse is what a beat learns.
type Pulse struct {
	Paused bool
	// FoundDead says that this beat has found a replica that did not stop cleanly.
	FoundDead bool
	// Watchful says that one has died lately, or may have.
	Watchful bool
}

// Beat keeps the row of a replica that began to run so long ago. It is a single
// statement, to keep an idle consumer cheap.
func (s *Store) Beat(ctx context.Context, uptime time.Duration, counts Counts) (pulse Pulse, err error) {
	ctx, cancel := context.WithTimeout(ctx, pg.Timeout)
	defer cancel()
	conn, err := s.pool().Acquire(ctx)
	if err != nil {
		return pulse, err
	}
	defer conn.Release()
	var server Server
	err = conn.QueryRow(ctx, s.sql(`
		WITH beat AS (
			INSERT INTO waybill.replicas (id, consumer, seen_at) VALUES ($1::uuid, $2::text, clock_timestamp())
			ON CONFLICT (id) DO UPDATE SET seen_at = excluded.seen_at
		), dead AS (
			-- If this replica was silent too, the database was away, and the others get time to come back.
			DELETE FROM waybill.replicas WHERE id IN (
				SELECT id FROM waybill.replicas
				WHERE consumer = $2::text AND id <> $1::uuid AND seen_at < now() - $6::interval
					AND NOT EXISTS (SELECT FROM waybill.replicas WHERE id = $1::uuid AND seen_at < now() - $6::interval)
				FOR UPDATE SKIP LOCKED)
			RETURNING id
		), report AS (
			UPDATE waybill.consumers SET duplicates = duplicates + $3::int8, lag = coalesce($4::interval, lag),
				last_applied_at = CASE WHEN $4::interval IS NULL THEN last_applied_at ELSE now() END,
				crashed_at = CASE WHEN EXISTS (SELECT FROM dead) THEN now() ELSE crashed_at END
			WHERE name = $2::text AND ($3::int8 > 0 OR $4::interval IS NOT NULL OR EXISTS (SELECT FROM dead))
		)
		SELECT EXISTS (SELECT FROM waybill.pauses WHERE consumer = $2::text AND tenant_id = '*'), EXISTS (SELECT FROM dead),
			EXISTS (SELECT FROM waybill.replicas WHERE consumer = $2::text AND id <> $1::uuid AND seen_at < now() - $5::interval)
				OR EXISTS (SELECT FROM waybill.consumers WHERE name = $2::text AND crashed_at > now() - $7::interval),
			`+serverState),
		s.holder, s.config.Consumer, counts.Duplicates, counts.Lag, min(uptime, doubtAfter), deadAfter, watchFor,
	).Scan(&pulse.Paused, &pulse.FoundDead, &pulse.Watchful, &server.startedAt, &server.hasStandby)
	if err != nil {
		pg.Abort(ctx, conn.Conn(), err)
		return pulse, err
	}
	s.server.Store(&server)
	return pulse, nil
}

// SignOff deletes the replica's row, which shows that it stopped cleanly.
func (s *Store) SignOff(ctx context.Context) error {
	batch := &pgx.Batch{}
	batch.Queue(s.sql(`DELETE FROM waybill.replicas WHERE id = $1::uuid`), s.holder)
	return s.send(ctx, batch)
}
