package inbox

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/retry"
	"github.com/parcelflow/waybill/internal/schema"
)

// keepLeftovers is how long a lease or a run is kept once it has expired.
const keepLeftovers = 7 * 24 * time.Hour

// Pruned counts what retention removed, or would remove.
type Pruned struct {
	Receipts  int64 `json:"receipts"`
	Positions int64 `json:"positions"`
	Letters   int64 `json:"letters"`
}

func (c *Consumer) runRetention(ctx context.Context) {
	keep := c.config.Retention
	interval := min(max(min(keep.Receipts, keep.ClosedLetters)/4, 50*time.Millisecond), time.Minute)
	for alive := true; alive; {
		began := time.Now()
		_, err := prune(ctx, c.pool, c.schema, c.config.Name, keep)
		c.observer.Warn(ctx, "prune", err)
		// While an old snapshot keeps the pruned rows, each round steps over them all.
		alive = retry.Sleep(ctx, max(interval, min(20*time.Since(began), 10*interval)))
	}
}

// A receipt must be old by the producer's clock too, or one event from the
// future would move pruned_through past healthy ones. For the same reason it must
// be older than all of the backlog, which would otherwise expire while it waits.
const oldReceipts = `waybill.receipts
	WHERE consumer = $1::text AND applied_at < now() - $2::interval AND appended_at < now() - $2::interval
		AND appended_at < (SELECT coalesce(min(appended_at), 'infinity') FROM waybill.backlog WHERE consumer = $1::text)`

const oldPositions = `waybill.positions p
	WHERE consumer = $1::text AND closed_at < now() - $2::interval
		AND (SELECT true FROM waybill.parked WHERE line = p.line ORDER BY turn LIMIT 1) IS NULL
		AND (SELECT true FROM waybill.backlog WHERE stream = p.line LIMIT 1) IS NULL`

func prune(ctx context.Context, pool *pgxpool.Pool, s *schema.Schema, consumer string, keep Retention) (pruned Pruned, err error) {
	pruned.Receipts, err = pg.InBatches(ctx, pool, s.SQL(`
		WITH gone AS (
			DELETE FROM waybill.receipts WHERE ctid = ANY (ARRAY(
				SELECT ctid FROM `+oldReceipts+` ORDER BY applied_at LIMIT 5000 FOR UPDATE SKIP LOCKED))
			RETURNING appended_at
		), noted AS (
			UPDATE waybill.consumers SET pruned_through = greatest(pruned_through, (SELECT max(appended_at) FROM gone))
			WHERE name = $1::text AND EXISTS (SELECT FROM gone)
		)
		SELECT count(*) FROM gone`), consumer, keep.Receipts)
	if err != nil {
		return pruned, err
	}
	// A position outlasts its receipts, so that pruned_through covers its events.
	pruned.Positions, err = pg.InBatches(ctx, pool, s.SQL(`
		WITH gone AS (
			DELETE FROM waybill.positions WHERE line = ANY (ARRAY(
				SELECT line FROM `+oldPositions+`
					AND (SELECT true FROM waybill.receipts WHERE line = p.line AND sequence > 0 LIMIT 1) IS NULL
				ORDER BY closed_at LIMIT 1000 FOR UPDATE SKIP LOCKED))
			RETURNING line
		)
		SELECT count(*) FROM gone`), consumer, keep.Receipts)
	if err != nil {
		return pruned, err
	}
	if pruned.Letters, err = parked.Expire(ctx, pool, s, consumer, keep.ClosedLetters); err != nil {
		return pruned, err
	}
	return pruned, pruneLeftovers(ctx, pool, s, consumer)
}

// pruneLeftovers deletes the leases and runs of replicas that died long ago. A run
// counts its event's deaths, so it stays for as long as the event is stored.
func pruneLeftovers(ctx context.Context, pool *pgxpool.Pool, s *schema.Schema, consumer string) error {
	_, err := pg.InBatches(ctx, pool, s.SQL(`
		WITH leases AS (
			DELETE FROM waybill.leases WHERE stream = ANY (ARRAY(
				SELECT stream FROM waybill.leases WHERE consumer = $1::text AND expires_at < now() - $2::interval
				LIMIT 1000 FOR UPDATE SKIP LOCKED))
			RETURNING stream
		), runs AS (
			DELETE FROM waybill.runs WHERE ctid = ANY (ARRAY(
				SELECT ctid FROM waybill.runs r WHERE consumer = $1::text AND expires_at < now() - $2::interval
					AND (SELECT true FROM waybill.backlog WHERE stream = r.stream AND id = r.id LIMIT 1) IS NULL
					AND (SELECT true FROM waybill.parked WHERE id = r.id AND closed_at IS NULL) IS NULL
				LIMIT 1000 FOR UPDATE SKIP LOCKED))
			RETURNING stream
		)
		SELECT (SELECT count(*) FROM leases) + (SELECT count(*) FROM runs)`), consumer, keepLeftovers)
	return err
}

func countPrunable(ctx context.Context, pool *pgxpool.Pool, s *schema.Schema, consumer string, keep Retention) (pruned Pruned, err error) {
	err = pool.QueryRow(ctx, s.SQL(`
		SELECT (SELECT count(*) FROM `+oldReceipts+`), (SELECT count(*) FROM `+oldPositions+`)`),
		consumer, keep.Receipts).Scan(&pruned.Receipts, &pruned.Positions)
	if err == nil {
		err = pool.QueryRow(ctx, s.SQL(`SELECT count(*) FROM `+parked.ExpiredRows), consumer, keep.ClosedLetters).Scan(&pruned.Letters)
	}
	return pruned, err
}
