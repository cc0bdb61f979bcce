package deadletter

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
)

// maxUnapplied is how many events each search names at most.
const maxUnapplied = 5

// errEnough ends a search that has found that many.
var errEnough = errors.New("enough")

// search looks for events from before the cut-off that have not taken effect.
// It waits for each piece of a table in turn, since what has taken effect stays so.
type search struct {
	deadline time.Time
	found    []Unapplied
}

func (f *search) await(ctx context.Context, ask func() ([]Unapplied, error)) error {
	var left []Unapplied
	_, err := await(ctx, f.deadline, func() (_ bool, err error) {
		left, err = ask()
		return len(left) == 0, err
	})
	if f.found = append(f.found, left...); err == nil && len(f.found) >= maxUnapplied {
		f.found = f.found[:maxUnapplied]
		return errEnough
	}
	return err
}

// findUnapplied fills in each site's Unapplied. It follows the way that an
// event takes, so that one which moves on meanwhile is met further down.
func findUnapplied(ctx context.Context, sites []*site, deadline time.Time) error {
	var errs error
	look := func(s *site, in func(context.Context, *search) error) {
		if errs != nil {
			return
		}
		f := &search{deadline: deadline}
		if err := in(ctx, f); !errors.Is(err, errEnough) {
			errs = s.named(err)
		}
		for _, event := range f.found {
			if !slices.Contains(s.erased.Unapplied, event) {
				s.erased.Unapplied = append(s.erased.Unapplied, event)
			}
		}
	}
	for _, s := range sites {
		look(s, s.searchPending)
	}
	for _, s := range sites {
		for _, producer := range sites {
			if producer.isProducer() && len(s.consumers) > 0 {
				look(s, func(ctx context.Context, f *search) error { return s.searchMissing(ctx, f, producer) })
			}
		}
	}
	for _, s := range sites {
		look(s, s.searchBacklog)
		look(s, s.searchParked)
	}
	dropExplained(sites)
	return errs
}

// dropExplained leaves out that a consumer lacks an event, where the list also says why.
func dropExplained(sites []*site) {
	all := unappliedIn(sites)
	for _, s := range sites {
		s.erased.Unapplied = slices.DeleteFunc(s.erased.Unapplied, func(u Unapplied) bool {
			return u.Owner != RelayOwner && u.State == "" && slices.ContainsFunc(all, func(why Unapplied) bool {
				return why.Stream == u.Stream && why.Sequence == u.Sequence && (u.EventID == "" || why.EventID == u.EventID) &&
					(why.Owner == RelayOwner || why.Owner == u.Owner && why != u)
			})
		})
	}
}

func unappliedIn(sites []*site) (all []Unapplied) {
	for _, s := range sites {
		all = append(all, s.erased.Unapplied...)
	}
	return all
}

func scanUnapplied(row pgx.CollectableRow) (u Unapplied, err error) {
	err = row.Scan(&u.Owner, &u.Stream.Source, &u.Stream.Topic, &u.Stream.Tenant, &u.Stream.Aggregate, &u.Sequence, &u.EventID, &u.State, &u.Cause)
	return u, err
}

// capturedSQL tells an outbox that only change data capture reads: no relay has
// ever run, and a slot exists for a publication of its inserts alone. Its events
// go out from PostgreSQL's log, so erasing a row drops nothing.
const capturedSQL = `
	SELECT NOT EXISTS (SELECT FROM waybill.checkpoint WHERE id > 0)
		AND EXISTS (SELECT FROM pg_replication_slots WHERE database = current_database())
		AND EXISTS (
			SELECT FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
			WHERE r.prrelid = 'waybill.events'::regclass AND NOT p.pubupdate)`

// searchPending looks for events that have not left the outbox. With no broker,
// a consumer reads the log itself, and one that joined late lacks published events too.
func (s *site) searchPending(ctx context.Context, f *search) error {
	if !s.isProducer() {
		return nil
	}
	if captured, err := query(ctx, s.store, pgx.RowTo[bool], capturedSQL, s.args); err != nil || captured[0] {
		return err
	}
	return s.walk(ctx, eventsTable, func(p piece) error {
		return f.await(ctx, func() ([]Unapplied, error) {
			return query(ctx, s.store, scanUnapplied, `
				WITH readers AS MATERIALIZED (
					SELECT consumer, topic, waybill.owed_to(id, pending) AS owed FROM waybill.subscribers() WHERE awaited
				)
				SELECT coalesce(r.consumer, 'relay'), source, t.topic, tenant_id, aggregate_id, coalesce(sequence, 0), event_id, '', ''
				FROM waybill.events t
				LEFT JOIN readers r ON r.topic = t.topic AND t.position <@ r.owed
				WHERE `+p.where+` AND `+erasableEvents+`
					AND (r.consumer IS NOT NULL OR position <@ (SELECT pending FROM waybill.checkpoint ORDER BY id DESC LIMIT 1))
				ORDER BY position + 0, 1 LIMIT @most::int4`, p.args)
		})
	})
}

// searchParked looks for open letters.
func (s *site) searchParked(ctx context.Context, f *search) error {
	return f.await(ctx, func() ([]Unapplied, error) {
		return query(ctx, s.store, scanUnapplied, `
			SELECT owner, source, topic, tenant_id, aggregate_id, sequence, event_id, state, cause
			FROM waybill.parked p
			WHERE `+coveredLetters+` AND NOT `+settledLetters+`
			ORDER BY tenant_id, aggregate_id, turn LIMIT @most::int4`, s.args)
	})
}

// owed is an event that every consumer of its topic must have: a stream's last
// before the cut-off, which stands for the earlier ones, or an unsequenced one.
type owed struct {
	stream   envelope.Stream
	sequence int64
	eventID  string
	// appendedAt is zero if the outbox has pruned the event.
	appendedAt time.Time
	closes     bool
}

func scanOwed(row pgx.CollectableRow) (o owed, err error) {
	err = row.Scan(&o.stream.Source, &o.stream.Topic, &o.stream.Tenant, &o.stream.Aggregate, &o.sequence, &o.eventID, pg.UTC(&o.appendedAt), &o.closes)
	return o, err
}

// searchMissing looks for a producer's events that a consumer here has not applied.
func (s *site) searchMissing(ctx context.Context, f *search, producer *site) error {
	compare := func(sql string, args pgx.NamedArgs) error {
		events, err := query(ctx, producer.store, scanOwed, sql, args)
		if err != nil {
			return producer.named(err)
		}
		for _, c := range s.consumers {
			wanted := slices.DeleteFunc(slices.Clone(events), func(o owed) bool { return !slices.Contains(c.Topics, o.stream.Topic) })
			if len(wanted) == 0 {
				continue
			}
			if err := f.await(ctx, func() ([]Unapplied, error) { return s.lacking(ctx, c.Name, wanted) }); err != nil {
				return err
			}
		}
		return nil
	}
	// Pruning takes a stream's oldest events, so the counter less the later ones is its last before the cut-off.
	err := producer.walk(ctx, streamsTable, func(p piece) error {
		return compare(`
			SELECT t.source, t.topic, t.tenant_id, t.aggregate_id, last.sequence, '',
				(SELECT appended_at FROM waybill.events WHERE stream = t.stream AND sequence = last.sequence), t.closed
			FROM waybill.streams t, LATERAL (
				SELECT coalesce(
					(SELECT sequence FROM waybill.events WHERE stream = t.stream AND sequence > 0 AND appended_at <= @cut_off::timestamptz
						ORDER BY sequence DESC LIMIT 1),
					(SELECT min(sequence) - 1 FROM waybill.events WHERE stream = t.stream),
					t.last_sequence) AS sequence OFFSET 0) last
			WHERE `+p.where+` AND last.sequence > 0`, p.args)
	})
	if err != nil {
		return err
	}
	return producer.walk(ctx, eventsTable, func(p piece) error {
		return compare(`
			SELECT source, topic, tenant_id, aggregate_id, 0::int8, event_id, appended_at, false
			FROM waybill.events t
			WHERE `+p.where+` AND sequence IS NULL AND appended_at <= @cut_off::timestamptz AND NOT EXISTS (
				SELECT FROM waybill.parked p
				WHERE `+operators+` AND p.event_id = t.event_id AND p.owner = 'relay' AND p.turn = t.position AND p.state = 'waived' OFFSET 0)`, p.args)
	})
}

// lacking returns the first few of these events that a consumer has neither dealt with nor been told to drop.
func (s *site) lacking(ctx context.Context, consumer string, events []owed) ([]Unapplied, error) {
	var (
		lines                                 []pgtype.UUID
		sources, topics, aggregates, eventIDs []string
		sequences                             []int64
		times                                 []pgtype.Timestamptz
		closes                                []bool
	)
	for _, o := range events {
		lines = append(lines, parked.UUID(parked.Line(consumer, o.stream)))
		sources, topics, aggregates = append(sources, o.stream.Source), append(topics, o.stream.Topic), append(aggregates, o.stream.Aggregate)
		sequences, eventIDs = append(sequences, o.sequence), append(eventIDs, o.eventID)
		times, closes = append(times, optionalTime(o.appendedAt)), append(closes, o.closes)
	}
	// Pruning forgets old receipts, and the positions of closed streams.
	return query(ctx, s.store, scanUnapplied, `
		SELECT c.name, e.source, e.topic, @tenant::text, e.aggregate,
			CASE WHEN e.sequence > 0 THEN coalesce(reached.last_sequence, 0) + 1 ELSE 0 END, e.id, '', ''
		FROM waybill.consumers c
		CROSS JOIN unnest(@lines::uuid[], @sources::text[], @topics::text[], @aggregates::text[], @sequences::int8[],
			@ids::text[], @times::timestamptz[], @closes::bool[]) AS e (line, source, topic, aggregate, sequence, id, appended_at, closes)
		LEFT JOIN LATERAL (SELECT last_sequence FROM waybill.positions WHERE line = e.line AND e.sequence > 0 LIMIT 1) reached ON true
		CROSS JOIN LATERAL (SELECT coalesce(e.appended_at, '-infinity') <= c.pruned_through AND NOT `+isNewTopic+` AS forgotten) age
		WHERE c.name = @consumer::text AND CASE
			WHEN e.sequence > 0 THEN coalesce(reached.last_sequence >= e.sequence, e.closes AND forgotten)
			ELSE forgotten
				OR EXISTS (SELECT FROM waybill.receipts r
					WHERE r.event_id = e.id AND r.consumer = c.name AND r.tenant_id = @tenant::text AND r.source = e.source OFFSET 0)
				OR EXISTS (SELECT FROM waybill.parked p
					WHERE `+operators+` AND p.event_id = e.id AND p.owner = c.name AND p.tenant_id = @tenant::text AND p.source = e.source
						AND `+settledLetters+` OFFSET 0)
			END IS NOT TRUE
			AND NOT waybill.is_erased(@tenant::text, e.aggregate, e.source, e.topic, e.appended_at)
		LIMIT @most::int4`, s.with(pgx.NamedArgs{
		"consumer": consumer, "lines": lines, "sources": sources, "topics": topics, "aggregates": aggregates,
		"sequences": sequences, "ids": eventIDs, "times": times, "closes": closes,
	}))
}
