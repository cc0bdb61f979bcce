package deadletter

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/retry"
)

// tombstone keeps late copies of a channel's events from coming back.
type tombstone struct {
	channel
	// final means that no such event is still to take effect, so any that arrives is skipped.
	final bool
}

// bury writes the tombstones. Its lock waits out the transactions that saw
// none, and makes new ones wait, so it is only ever asked for briefly.
func (s *site) bury(ctx context.Context, tombstones []tombstone) error {
	const tries, lockNotAvailable, deadlock = 30, "55P03", "40P01"
	for try := 1; ; try++ {
		patience := retry.Delay(try, 50*time.Millisecond, 2*time.Second)
		batch := &pgx.Batch{}
		batch.Queue(`SELECT set_config('lock_timeout', $1::text, true)`, fmt.Sprint(patience.Milliseconds()))
		batch.Queue(s.schema.SQL(`LOCK TABLE waybill.erasures IN ACCESS EXCLUSIVE MODE`))
		// This row covers no event. It tells the owners to look at the tenant's tombstones.
		batch.Queue(s.schema.SQL(`
			INSERT INTO waybill.erasures AS e (tenant_id, aggregate_id, erased_at) VALUES (@tenant::text, chr(10), @cut_off::timestamptz)
			ON CONFLICT (tenant_id, aggregate_id) DO UPDATE SET erased_at = greatest(e.erased_at, excluded.erased_at)`), s.args)
		for _, t := range tombstones {
			batch.Queue(s.schema.SQL(`
				INSERT INTO waybill.tombstones AS t (tenant_id, aggregate_id, source, topic, final, erased_at)
				VALUES (@tenant::text, @aggregate::text, @source::text, @topic::text, @final::bool, @cut_off::timestamptz)
				ON CONFLICT (tenant_id, aggregate_id, source, topic, final) DO UPDATE SET erased_at = greatest(t.erased_at, excluded.erased_at)`),
				s.with(pgx.NamedArgs{"source": t.Source, "topic": t.Topic, "final": t.final}))
		}
		err := s.send(ctx, batch)
		if code := pg.Code(err); code != lockNotAvailable && code != deadlock {
			return err
		}
		if try == tries || !retry.Sleep(ctx, patience) {
			return fmt.Errorf("a long transaction or a backup holds the erasures table: %w", err)
		}
	}
}

// settledLetters selects the rows, named p, that have taken effect or were given up.
const settledLetters = `(p.closed_at IS NOT NULL OR p.request IS NOT DISTINCT FROM 'waive')`

// erasableEvents selects the outbox's rows, named t, that have content from before the cut-off.
const erasableEvents = `t.appended_at <= @cut_off::timestamptz AND NOT t.erased`

// buried selects the rows, named p, that a tombstone keeps from ever taking effect.
const buried = `waybill.is_erased(p.tenant_id, p.aggregate_id, p.source, p.topic, p.appended_at)`

// erasableLetters spares an open letter that can still take effect, unless told
// otherwise, since one may have been parked after the search for them.
func (s *site) erasableLetters(open bool) sweep {
	return sweep{
		store: s.store,
		where: coveredLetters + ` AND (@open::bool OR ` + settledLetters + ` OR ` + buried + `)
			AND (p.message IS NOT NULL OR p.trace_id <> '' OR jsonb_path_exists(p.history, '$[*].error'))`,
		edit: parked.EraseContent(),
		args: s.with(pgx.NamedArgs{"open": open}),
	}
}

func (s *site) count(ctx context.Context) (err error) {
	if s.erased.Letters, err = s.erasableLetters(true).count(ctx); err != nil {
		return err
	}
	return s.tallyEvents(ctx, func(where string) string { return `SELECT count(*) FROM waybill.events t WHERE ` + where })
}

func (s *site) removeContent(ctx context.Context, dropUnapplied bool) error {
	if err := s.erasableLetters(dropUnapplied).run(ctx, func(count int) { s.erased.Letters += int64(count) }); err != nil {
		return err
	}
	return s.tallyEvents(ctx, func(where string) string {
		return `
			WITH erased AS (
				UPDATE waybill.events t SET erased = true, data = '', metadata = '', content_type = '', occurred_at = appended_at,
					trace_id = '', trace_parent = '', trace_state = '', correlation_id = '', causation_id = ''
				WHERE ` + where + `
				RETURNING true
			)
			SELECT count(*) FROM erased`
	})
}

// tallyEvents runs a statement that returns a count on each piece of the outbox.
func (s *site) tallyEvents(ctx context.Context, statement func(where string) string) error {
	if !s.isProducer() {
		return nil
	}
	return s.walk(ctx, eventsTable, func(p piece) error {
		counts, err := query(ctx, s.store, pgx.RowTo[int64], statement(p.where+` AND `+erasableEvents), p.args)
		if err == nil {
			s.erased.Events += counts[0]
		}
		return err
	})
}
