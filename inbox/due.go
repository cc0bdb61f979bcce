package inbox

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/retry"
	"github.com/parcelflow/waybill/internal/schema"
)

// A parked row is looked at again when it is due. Its due time comes from a
// retry, an operator's request, a wake, or a replica that has its handler.
const (
	dueRows  = 1000
	dueBytes = 4 << 20
	// dueJobs is how many loads of due rows are in work at once, so that one
	// hung handler does not stop all retries.
	dueJobs = 4
)

// Drain deals with every parked event that is due now, and returns. It is for
// tests and short-lived programs; [Consumer.Run] does this all the time.
func (c *Consumer) Drain(ctx context.Context) error {
	if err := c.enroll(ctx); err != nil {
		return err
	}
	if err := c.drain(ctx, nil); err != nil {
		return fmt.Errorf("inbox: drain: %w", err)
	}
	return nil
}

// drain works off the due rows of the given streams, or of all.
func (c *Consumer) drain(ctx context.Context, lines []uuid.UUID) error {
	for {
		deliveries, err := c.loadDue(ctx, lines, nil, lines == nil)
		if err != nil || len(deliveries) == 0 {
			return err
		}
		if _, err := c.process(ctx, ctx, deliveries); err != nil {
			return err
		}
	}
}

func (c *Consumer) poke() {
	select {
	case c.poked <- struct{}{}:
	default:
	}
}

// pokeIn is for a retry that is due too soon to wait for the next poll.
func (c *Consumer) pokeIn(delay time.Duration) {
	if delay < 5*beatInterval {
		time.AfterFunc(delay, c.poke)
	}
}

// runParked works off due rows until ctx ends.
func (c *Consumer) runParked(ctx context.Context) {
	graced, cancel := retry.WithGrace(ctx, c.config.ShutdownTimeout)
	defer cancel()
	var jobs sync.WaitGroup
	defer jobs.Wait()
	// busy has the streams of each running job, by the job's first delivery.
	busy, finished := map[*delivery][]uuid.UUID{}, make(chan *delivery, dueJobs)
	polls := time.Tick(beatInterval)

	for isPoll := true; ; {
		if len(busy) < dueJobs {
			var skip []uuid.UUID
			for _, lines := range busy {
				skip = append(skip, lines...)
			}
			deliveries, err := c.loadDue(ctx, nil, skip, isPoll)
			c.warn(ctx, "load parked events", err)
			if len(deliveries) > 0 {
				busy[deliveries[0]] = keysOf(deliveries)
				jobs.Go(func() {
					if _, err := c.process(graced, ctx, deliveries); err != nil {
						c.warn(ctx, "apply parked events", err)
						retry.Sleep(ctx, beatInterval)
					}
					finished <- deliveries[0]
				})
			}
		}
		isPoll = false
		select {
		case <-ctx.Done():
			return
		case job := <-finished:
			delete(busy, job)
		case <-c.poked:
		case <-polls:
			isPoll = true
		}
	}
}

// keysOf returns each row's stream, or its own ID if it has no place in one.
func keysOf(deliveries []*delivery) []uuid.UUID {
	keys := make([]uuid.UUID, len(deliveries))
	for i, d := range deliveries {
		if keys[i] = d.letterID; d.row.InLine {
			keys[i] = d.row.Line()
		}
	}
	return slices.Compact(keys)
}

// loadDue returns due rows, and the rows that wait right behind them so that a
// long line drains in groups. It keeps to the streams in only, if that is not
// nil, and leaves out the keys in skip. With release it first makes due what
// was quarantined for want of a handler that this replica has.
func (c *Consumer) loadDue(ctx context.Context, only, skip []uuid.UUID, release bool) ([]*delivery, error) {
	batch := &pgx.Batch{}
	var handled []kind
	if release {
		c.queueHandledKinds(batch, &handled)
	}
	var deliveries []*delivery
	batch.Queue(c.schema.SQL(`
		WITH due AS (
			SELECT id, line, turn, state FROM waybill.parked d
			WHERE owner = $1::text AND due_at <= now()
				AND (cardinality($2::uuid[]) = 0 OR coalesce(line, id) IN (SELECT unnest($2::uuid[])))
				AND coalesce(line, id) NOT IN (SELECT unnest($3::uuid[]))
				-- A locked retry is running in another replica. Waiting for it would hold
				-- up a worker, and count its end as a crash if it was a recorded run.
				AND (state <> 'retrying' OR (SELECT true FROM waybill.parked WHERE id = d.id FOR KEY SHARE SKIP LOCKED))
			ORDER BY due_at LIMIT $4::int8
		), heads AS (
			SELECT line, max(turn) AS turn FROM due WHERE line IS NOT NULL AND state <> 'retrying' GROUP BY line
		), followers AS (
			SELECT f.id FROM heads CROSS JOIN LATERAL (
				SELECT id, cause FROM waybill.parked WHERE line = heads.line AND turn > heads.turn
				ORDER BY turn LIMIT $4::int8 / (SELECT count(*) FROM heads)) f
			WHERE f.cause IN ('BEHIND', 'SEQUENCE_GAP')
		), sized AS (
			SELECT *, sum(coalesce(octet_length(body), 0) + coalesce(octet_length(message), 0))
				OVER (ORDER BY turn, id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS bytes_before
			FROM waybill.parked WHERE id = ANY (ARRAY(SELECT id FROM due UNION SELECT id FROM followers))
		)
		SELECT `+parked.Columns+` FROM sized p WHERE coalesce(bytes_before, 0) < $5::int8 ORDER BY p.line, p.turn, p.parked_at`),
		c.config.Name, asUUIDs(only), asUUIDs(skip), dueRows, dueBytes,
	).Query(func(rows pgx.Rows) error {
		loaded, err := pgx.CollectRows(rows, parked.Scan)
		for _, row := range loaded {
			deliveries = append(deliveries, c.fromRow(row))
		}
		return err
	})
	if err := pg.Send(ctx, c.pool, batch); err != nil {
		return nil, err
	}
	if len(handled) == 0 {
		return deliveries, nil
	}
	if err := c.release(ctx, handled); err != nil {
		return nil, err
	}
	return c.loadDue(ctx, only, skip, false)
}

func asUUIDs(ids []uuid.UUID) []pgtype.UUID {
	converted := make([]pgtype.UUID, len(ids))
	for i, id := range ids {
		converted[i] = parked.UUID(id)
	}
	return converted
}

// queueWake makes due the rows of a locked stream that its new position or a
// change at the front of its line may have freed: those that the position has
// passed, a waived one whose turn has come, and the first open one if it was
// only waiting.
func queueWake(batch *pgx.Batch, s *schema.Schema, line uuid.UUID, position int64) *pgx.QueuedQuery {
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
		parked.UUID(line), position)
}
