package parked

import (
	"context"
	"uuid"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/schema"
)

// These are a consumer's steps, besides [Change]. A wake makes rows due, so that
// the consumer looks at them again.

// DeleteAllOf deletes the rows of a consumer that is dropped.
func DeleteAllOf(ctx context.Context, pool *pgxpool.Pool, s *schema.Schema, consumer string) error {
	return pg.DeleteAll(ctx, pool, s.SQL("waybill.parked"), "owner", consumer)
}

// QueueWake is for a locked stream whose position, or the front of whose line,
// has changed. It wakes the rows that the position has passed, a waived one
// whose turn has come, and the first open one if it was only waiting.
func QueueWake(batch *pgx.Batch, s *schema.Schema, line uuid.UUID, position int64) *pgx.QueuedQuery {
	return batch.Queue(s.SQL(`
		UPDATE waybill.parked SET due_at = now()
		WHERE id = ANY (ARRAY(
			SELECT id FROM waybill.parked
			WHERE line = $1::uuid AND turn <= $2::int8 + 1
				AND (state = 'waived' OR turn <= $2::int8 AND cause NOT IN ('SEQUENCE_FORK', 'RUNNING'))
			UNION ALL
			SELECT id FROM waybill.parked
			WHERE line = $1::uuid
				AND turn = (SELECT turn FROM waybill.parked WHERE line = $1::uuid AND state <> 'waived' ORDER BY turn LIMIT 1)
				AND (state = 'waiting' AND cause = 'BEHIND' OR cause = 'SEQUENCE_GAP' AND expected_sequence <> $2::int8 + 1)))`),
		UUID(line), position)
}

// QueueWakeForks is for a stream whose position was moved back. It wakes the forks above it.
func QueueWakeForks(batch *pgx.Batch, s *schema.Schema, line uuid.UUID, position int64) {
	batch.Queue(s.SQL(`
		UPDATE waybill.parked SET due_at = now() WHERE line = $1::uuid AND cause = 'SEQUENCE_FORK' AND turn > $2::int8`), UUID(line), position)
}

// QueueWakePaused wakes what was parked during the pause of one tenant, or of "*".
func QueueWakePaused(batch *pgx.Batch, s *schema.Schema, consumer, tenant string) {
	batch.Queue(s.SQL(`
		UPDATE waybill.parked SET due_at = now()
		WHERE owner = $1::text AND state = 'waiting' AND cause = 'PAUSED' AND $2::text IN ('*', tenant_id)
			AND parked_at > '-infinity' /* for the operators' index */`), consumer, tenant)
}

// QueueWakeUnstarted wakes some of the streams that wait for their first event.
func QueueWakeUnstarted(batch *pgx.Batch, s *schema.Schema, consumer string) {
	batch.Queue(s.SQL(`
		UPDATE waybill.parked SET due_at = now() WHERE id = ANY (ARRAY(
			SELECT id FROM waybill.parked
			WHERE state = 'quarantined' AND cause = 'SEQUENCE_GAP' AND owner = $1::text AND parked_at > '-infinity'
				AND expected_sequence = 1 AND due_at IS NULL
			LIMIT 10000 FOR UPDATE SKIP LOCKED))`), consumer)
}

// UnhandledRows is the FROM clause of consumer $1's rows that wait for a handler to be deployed.
const UnhandledRows = `waybill.parked WHERE owner = $1::text AND state = 'quarantined' AND cause IN ('UNHANDLED_TYPE', 'UNSUPPORTED_VERSION')`

// QueueWakeUnhandled wakes some of those rows, of one kind. An older replica
// that gets to one first leaves it in quarantine, for the next round.
func QueueWakeUnhandled(batch *pgx.Batch, s *schema.Schema, consumer, topic, eventType string, version int) {
	batch.Queue(s.SQL(`
		UPDATE waybill.parked SET due_at = now() WHERE id = ANY (ARRAY(
			SELECT id FROM (
				SELECT id, due_at FROM `+UnhandledRows+` AND topic = $2::text AND event_type = $3::text AND event_version = $4::int4
				LIMIT 10000 FOR UPDATE SKIP LOCKED) AS kind
			WHERE due_at IS NULL))`), consumer, topic, eventType, version)
}
