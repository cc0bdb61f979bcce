package store

import (
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
)

// A lease tells other replicas to leave a stream's stored work to its holder.
// Nothing goes wrong without one, since the stream's position has a lock.

// leaseTime is how long a dead replica's streams wait.
const leaseTime = 5 * time.Second

// queueLeaseTurn makes the replicas change leases one after another. So they
// neither deadlock nor pick the same streams.
func (s *Store) queueLeaseTurn(batch *pgx.Batch) {
	batch.Queue(`SELECT pg_advisory_xact_lock(hashtextextended($1::text, hashtext($2::text)))`, s.config.Consumer, s.config.Schema.Name())
}

// takeLeases is the statement that leases what a query returns, for consumer
// $1 and holder $2, and for the time $3. It leaves out what others hold.
func takeLeases(streams string) string {
	return `
		INSERT INTO waybill.leases AS l (stream, consumer, holder, expires_at)
		SELECT DISTINCT stream, $1::text, $2::uuid, now() + $3::interval FROM (` + streams + `) AS wanted(stream)
		ON CONFLICT (stream) DO UPDATE SET holder = excluded.holder, expires_at = excluded.expires_at
		WHERE l.holder = excluded.holder OR l.expires_at < now()`
}

func (s *Store) queueLease(batch *pgx.Batch, streams []pgtype.UUID) {
	if len(streams) > 0 {
		batch.Queue(s.sql(takeLeases(`SELECT unnest($4::uuid[])`)), s.config.Consumer, s.holder, leaseTime, streams)
	}
}

func (s *Store) queueRelease(batch *pgx.Batch, streams []pgtype.UUID) {
	if len(streams) > 0 {
		batch.Queue(s.sql(`DELETE FROM waybill.leases WHERE stream = ANY ($1::uuid[]) AND holder = $2::uuid`), streams, s.holder)
	}
}

// notHeld is the condition that no replica but the given one has a stream in
// the given table, which is leases or runs.
func notHeld(table, stream, holder string) string {
	return `(SELECT true FROM waybill.` + table + ` h WHERE h.stream = ` + stream + ` AND h.holder <> ` + holder + ` AND h.expires_at > now() LIMIT 1) IS NULL`
}

// isFree is the condition that holder $2 may take a stream.
func isFree(stream string) string {
	return notHeld("leases", stream, "$2::uuid") + ` AND ` + notHeld("runs", stream, "$2::uuid")
}
