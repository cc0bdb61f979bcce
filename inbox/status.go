package inbox

import (
	"cmp"
	"context"
	"iter"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/audit"
	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/schema"
)

// liveWithin is how recent a heartbeat must be for status to count its replica.
const liveWithin = 10 * time.Second

// statusRows is how many rows of a consumer's backlog a status counts.
const statusRows = 100_000

// Status is one consumer's state. Its parked events are in [deadletter.Registry.Summary].
type Status struct {
	Consumer string   `json:"consumer"`
	Topics   []string `json:"topics"`
	// Replicas is how many are running now.
	Replicas int `json:"replicas"`
	// Paused is about the whole consumer.
	Paused        bool     `json:"paused"`
	PausedTenants []string `json:"pausedTenants"`

	// Backlog counts the events that were acknowledged and set aside, and are
	// waiting or running. They have not failed, and have no letters.
	Backlog int64 `json:"backlog"`
	// Approximate is set if there are more than the 100,000 that Backlog counts.
	Approximate bool `json:"approximate,omitzero"`
	// BacklogAge is how long ago the oldest of all was set aside.
	BacklogAge time.Duration `json:"backlogAgeNanoseconds"`
	// Calls counts the outside calls that are running. One whose replica has
	// died counts until its timeout has passed.
	Calls int `json:"calls"`

	// The rest is over all tenants, so it is zero when one tenant is asked for.

	// Duplicates counts the deliveries that had been dealt with before.
	Duplicates    int64     `json:"duplicates"`
	LastAppliedAt time.Time `json:"lastAppliedAt,omitzero"`
	// Lag is the time from append to effect of the event that was applied last.
	Lag time.Duration `json:"lagNanoseconds"`
}

// Status returns the state of every consumer on the database, by name.
func (a *Admin) Status(ctx context.Context, actor, tenant string) ([]Status, error) {
	tenant, err := a.gate.MayRead(ctx, actor, tenant)
	if err != nil {
		return nil, err
	}
	statuses, err := readStatus(ctx, a.gate.Pool, a.gate.Schema, tenant)
	return statuses, a.gate.Explain(ctx, err)
}

func readStatus(ctx context.Context, pool *pgxpool.Pool, s *schema.Schema, tenant string) ([]Status, error) {
	return pg.Collect(ctx, pool, func(row pgx.CollectableRow) (Status, error) {
		var s Status
		err := row.Scan(&s.Consumer, &s.Topics, &s.Replicas, &s.Paused, &s.PausedTenants,
			&s.Backlog, &s.BacklogAge, &s.Calls, &s.Duplicates, pg.UTC(&s.LastAppliedAt), &s.Lag)
		s.Backlog, s.Approximate = min(s.Backlog, statusRows), s.Backlog > statusRows
		if tenant != deadletter.AllTenants {
			s.Duplicates, s.LastAppliedAt, s.Lag = 0, time.Time{}, 0
		}
		return s, err
	}, s.SQL(`
		SELECT name, topics,
			(SELECT count(*) FROM waybill.replicas WHERE consumer = name AND seen_at > now() - $2::interval),
			EXISTS (SELECT FROM waybill.pauses WHERE consumer = name AND tenant_id = '*'),
			ARRAY(SELECT tenant_id FROM waybill.pauses WHERE consumer = name AND tenant_id <> '*' AND $1::text IN ('*', tenant_id) ORDER BY 1),
			backlog.size, greatest(now() - backlog.oldest, '0'),
			(SELECT count(*) FROM waybill.runs WHERE consumer = name AND $1::text IN ('*', tenant_id) AND expires_at > now()),
			duplicates, last_applied_at, coalesce(lag, '0')
		FROM waybill.consumers CROSS JOIN LATERAL (`+backlogSQL+`) AS backlog ORDER BY name`), tenant, liveWithin, statusRows+1)
}

// backlogSQL counts up to $3 rows of tenant $1 for the consumer called name. It
// finds the oldest by hopping through the index from tenant to tenant.
const backlogSQL = `
	WITH RECURSIVE hops AS (
		(SELECT tenant_id, stored_at FROM waybill.backlog
		WHERE consumer = name AND tenant_id >= CASE $1::text WHEN '*' THEN '' ELSE $1::text END ORDER BY 1, 2 LIMIT 1)
		UNION ALL
		SELECT next.* FROM hops CROSS JOIN LATERAL (
			SELECT tenant_id, stored_at FROM waybill.backlog WHERE consumer = name AND tenant_id > hops.tenant_id ORDER BY 1, 2 LIMIT 1) AS next
		WHERE $1::text = '*'
	), tenants AS (SELECT * FROM hops WHERE $1::text IN ('*', tenant_id))
	SELECT (SELECT min(stored_at) FROM tenants) AS oldest, count(*) AS size FROM (
		SELECT FROM tenants CROSS JOIN LATERAL (
			SELECT FROM waybill.backlog WHERE consumer = name AND tenant_id = tenants.tenant_id ORDER BY stored_at LIMIT $3::int8) AS own
		LIMIT $3::int8) AS counted`

// BacklogEntry is an event that a consumer has set aside.
type BacklogEntry struct {
	Consumer string          `json:"consumer"`
	Stream   envelope.Stream `json:"stream"`
	StoredAt time.Time       `json:"storedAt"`
}

// InBacklog returns an entry for each consumer that has an event in its
// backlog. An entry outlasts the event's receipt or letter by a moment, so look
// here first. It reads the whole backlog.
func (a *Admin) InBacklog(ctx context.Context, actor, tenant, eventID string) ([]BacklogEntry, error) {
	tenant, err := a.gate.MayRead(ctx, actor, tenant)
	if err := cmp.Or(err, audit.CheckIdentifier("eventId", eventID)); err != nil {
		return nil, err
	}
	entries, err := pg.Collect(ctx, a.gate.Pool, func(row pgx.CollectableRow) (e BacklogEntry, err error) {
		s := &e.Stream
		err = row.Scan(&e.Consumer, &s.Source, &s.Topic, &s.Tenant, &s.Aggregate, pg.UTC(&e.StoredAt))
		return e, err
	}, a.sql(`
		SELECT consumer, source, topic, tenant_id, aggregate_id, stored_at FROM waybill.backlog
		WHERE event_id = $1::text AND $2::text IN ('*', tenant_id) ORDER BY consumer, tenant_id, source`), eventID, tenant)
	return entries, a.gate.Explain(ctx, err)
}

// Receipt is the proof that a consumer dealt with an event.
type Receipt struct {
	Consumer string `json:"consumer"`
	EventID  string `json:"eventId"`
	Source   string `json:"source"`
	TenantID string `json:"tenantId"`
	// Sequence is 0 for an unsequenced event. Position is where its stream stands now.
	Sequence int64 `json:"sequence"`
	Position int64 `json:"position"`
	// Result is Applied, Ignored, Rejected or Waived.
	Result    Result    `json:"result"`
	Digest    string    `json:"digest"`
	AppliedAt time.Time `json:"appliedAt"`
}

// Receipts returns each consumer's receipt for an event, unless it was pruned.
func (a *Admin) Receipts(ctx context.Context, actor, tenant, eventID string) ([]Receipt, error) {
	tenant, err := a.gate.MayRead(ctx, actor, tenant)
	if err := cmp.Or(err, audit.CheckIdentifier("eventId", eventID)); err != nil {
		return nil, err
	}
	receipts, err := pg.Collect(ctx, a.gate.Pool, func(row pgx.CollectableRow) (Receipt, error) {
		r, err := pgx.RowToStructByPos[Receipt](row)
		r.AppliedAt = r.AppliedAt.UTC()
		return r, err
	}, a.sql(`
		SELECT consumer, event_id, source, tenant_id, sequence,
			coalesce((SELECT last_sequence FROM waybill.positions WHERE line = r.line), 0), result, encode(digest, 'hex'), applied_at
		FROM waybill.receipts r WHERE event_id = $1::text AND $2::text IN ('*', tenant_id) ORDER BY consumer, tenant_id, source`),
		eventID, tenant)
	return receipts, a.gate.Explain(ctx, err)
}

// Position is how far a consumer is in a stream.
type Position struct {
	Consumer string          `json:"consumer"`
	Stream   envelope.Stream `json:"stream"`
	// LastSequence is 0 if nothing was applied, or the stream was closed and then pruned.
	LastSequence int64 `json:"lastSequence"`
	Closed       bool  `json:"closed"`
}

// Positions returns a consumer's position in each of the streams, in their order.
func (a *Admin) Positions(ctx context.Context, actor, consumer string, streams ...envelope.Stream) ([]Position, error) {
	lines, allowed := make([]pgtype.UUID, len(streams)), map[string]bool{}
	for i, stream := range streams {
		if !allowed[stream.Tenant] {
			if _, err := a.gate.MayRead(ctx, actor, stream.Tenant); err != nil {
				return nil, err
			}
			allowed[stream.Tenant] = true
		}
		lines[i] = parked.UUID(parked.Line(consumer, stream))
	}
	i := 0
	positions, err := pg.Collect(ctx, a.gate.Pool, func(row pgx.CollectableRow) (Position, error) {
		p := Position{Consumer: consumer, Stream: streams[i]}
		i++
		err := row.Scan(&p.LastSequence, &p.Closed)
		return p, err
	}, a.sql(`
		SELECT coalesce(p.last_sequence, 0), p.closed_at IS NOT NULL
		FROM unnest($1::uuid[]) WITH ORDINALITY AS wanted(line, n)
		LEFT JOIN LATERAL (SELECT * FROM waybill.positions WHERE line = wanted.line LIMIT 1) p ON true
		ORDER BY n`), lines)
	return positions, a.gate.Explain(ctx, err)
}

// AllPositions yields every consumer's position in every stream that it has
// seen, in no useful order. It holds no connection between pages.
func (a *Admin) AllPositions(ctx context.Context, actor, tenant string) iter.Seq2[Position, error] {
	const pageSize = 5000
	return func(yield func(Position, error) bool) {
		tenant, err := a.gate.MayRead(ctx, actor, tenant)
		for after, more := (pgtype.UUID{Valid: true}), true; err == nil && more; {
			var page []Position
			// A page is a number of keys, not of matches, so its cost is bounded.
			page, err = pg.Collect(ctx, a.gate.Pool, func(row pgx.CollectableRow) (p Position, err error) {
				s := &p.Stream
				err = row.Scan(&after, &p.Consumer, &s.Source, &s.Topic, &s.Tenant, &s.Aggregate, &p.LastSequence, &p.Closed)
				return p, err
			}, a.sql(`
				SELECT line, consumer, source, topic, tenant_id, aggregate_id, last_sequence, closed_at IS NOT NULL
				FROM waybill.positions WHERE line > $1::uuid ORDER BY line LIMIT $2::int8`), after, pageSize)
			for _, p := range page {
				if (tenant == deadletter.AllTenants || tenant == p.Stream.Tenant) && !yield(p, nil) {
					return
				}
			}
			more = len(page) == pageSize
		}
		if err != nil {
			yield(Position{}, a.gate.Explain(ctx, err))
		}
	}
}
