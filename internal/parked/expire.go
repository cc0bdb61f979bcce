package parked

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/schema"
)

// stripContent is the SET list that takes the payload, and all text that may
// quote it, out of a row. Expiry and erasure share it.
const stripContent = `revision = revision + 1,
	message = NULL, body = NULL, repair_headers = NULL, repair_body = NULL,
	history = (SELECT coalesce(jsonb_agg(entry - 'error'), '[]') FROM jsonb_array_elements(history) AS entry)`

// ExpiredRows is the FROM clause of what [Expire] touches, for owner $1 and window $2.
const ExpiredRows = `waybill.parked
	WHERE owner = $1::text AND closed_at < now() - $2::interval
		AND (message IS NOT NULL OR (state = 'resolved' AND NOT repaired))`

// Expire removes the content of an owner's rows that closed more than keep ago,
// and returns how many it touched. A resolved row goes altogether. A waived or
// repaired one stays as a summary, which is what recognises a redelivery.
func Expire(ctx context.Context, pool *pgxpool.Pool, s *schema.Schema, owner string, keep time.Duration) (int64, error) {
	return pg.InBatches(ctx, pool, s.SQL(`
		WITH old AS (
			SELECT id, state = 'resolved' AND NOT repaired AS forgettable
			FROM `+ExpiredRows+`
			ORDER BY closed_at LIMIT 1000
			FOR UPDATE SKIP LOCKED
		), deleted AS (
			DELETE FROM waybill.parked WHERE id = ANY (ARRAY(SELECT id FROM old WHERE forgettable))
		), stripped AS (
			UPDATE waybill.parked SET `+stripContent+`
			WHERE id = ANY (ARRAY(SELECT id FROM old WHERE NOT forgettable))
		)
		SELECT count(*) FROM old`), owner, keep)
}
