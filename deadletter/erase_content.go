package deadletter

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/internal/parked"
)

// tombstone keeps late copies of a channel's events from coming back.
type tombstone struct {
	channel
	// final means that no such event is still to take effect, so any that arrives is skipped.
	final bool
}

// bury writes the tombstones.
func (s *site) bury(ctx context.Context, tombstones []tombstone) error {
	batch := &pgx.Batch{}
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
	return s.send(ctx, batch)
}

// ownerPatience is how long the content's removal waits for a relay's or a
// consumer's transaction. It is well above a handler's default timeout.
const ownerPatience = 2 * time.Minute

// awaitOwners waits out the transactions that may have looked before the
// tombstones were there, and so may yet store a copy. Each locked erasures before
// it looked. A backup holds that lock too, for hours, and stores nothing.
func (s *site) awaitOwners(ctx context.Context, deadline time.Time) error {
	open, err := s.outwait(ctx, deadline, `l.relation = 'waybill.erasures'::regclass AND l.mode = 'AccessShareLock'
		AND a.application_name IS DISTINCT FROM 'pg_dump'`)
	if err != nil || open == "" {
		return err
	}
	return fmt.Errorf("%s began before the erasure and is still open, so it may yet store a copy: end it, or wait longer", open)
}

// settledLetters selects the rows, named p, that have taken effect or were given up.
const settledLetters = `(p.closed_at IS NOT NULL OR p.request IS NOT DISTINCT FROM 'waive')`

// erasableEvents selects the outbox's rows, named t, that have content from before the cut-off.
const erasableEvents = `t.appended_at <= @cut_off::timestamptz AND NOT t.erased`

// buried selects the letters or backlog rows that a tombstone keeps from ever taking effect.
const buried = `waybill.is_erased(tenant_id, aggregate_id, source, topic, appended_at)`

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
	if err := s.countBacklog(ctx); err != nil {
		return err
	}
	return s.tallyEvents(ctx, func(where string) string { return `SELECT count(*) FROM waybill.events t WHERE ` + where })
}

func (s *site) removeContent(ctx context.Context, dropUnapplied bool, deadline time.Time) error {
	if err := s.awaitOwners(ctx, deadline); err != nil {
		return err
	}
	// An event goes from the backlog to the letters, and never back.
	if err := s.wipeBacklog(ctx, dropUnapplied, deadline); err != nil {
		return err
	}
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

// countUnattributed counts the letters whose content stays because it is not known
// whose they are. Those of no known tenant are for operators of all tenants to see.
func (s *site) countUnattributed(ctx context.Context, actor string) (err error) {
	s.erased.Unattributed, err = sweep{
		store: s.store,
		where: operators + ` AND p.message IS NOT NULL AND ` + receivedOnChannel + ` AND (
			p.tenant_id = @tenant::text AND p.aggregate_id = '' AND @aggregate::text <> ''
			OR p.tenant_id = '' AND @sees_all::bool AND (@aggregate::text = '' OR p.aggregate_id IN ('', @aggregate::text)))`,
		args: s.with(pgx.NamedArgs{"sees_all": s.Allowed(ctx, actor, ActionRead, AllTenants)}),
	}.count(ctx)
	return err
}
