package outbox

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/audit"
	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
)

// ErrNotFound means that the tenant has no such event, or that it was pruned.
var ErrNotFound = errors.New("no such event in the outbox")

// State is how far an event has come.
type State string

// The states of an event.
const (
	// Pending is committed, and not yet recorded as anything else.
	Pending State = "pending"
	// Parked is retrying, quarantined, or behind an event that is.
	Parked State = "parked"
	// Published was accepted by the broker.
	Published State = "published"
	// Waived was given up while parked. Its marker was published instead.
	Waived State = "waived"
)

// Publication is the evidence of one event. It has no payload.
type Publication struct {
	// Event is the header of a marker if the event is Erased.
	Event    envelope.Header `json:"event"`
	Position int64           `json:"position"`
	// Digest is in hexadecimal, and empty if the event is Erased.
	Digest string `json:"digest,omitzero"`
	Erased bool   `json:"erased,omitzero"`
	State  State  `json:"state"`
	// PublishedAt and BrokerMessageID are those of the copy that the relay
	// recorded. A crash can leave an earlier copy in the broker.
	PublishedAt     time.Time `json:"publishedAt,omitzero"`
	BrokerMessageID string    `json:"brokerMessageId,omitzero"`
	// LetterID and Cause are set if the dead-letter registry has a row for the event.
	LetterID string           `json:"letterId,omitzero"`
	Cause    deadletter.Cause `json:"cause,omitzero"`
}

// AmbiguousIDError means that several tenants or sources have an event with one ID.
type AmbiguousIDError struct {
	// Matches has the evidence of each, in the order of appending.
	Matches []Publication
}

func (e *AmbiguousIDError) Error() string {
	first, second := e.Matches[0].Event, e.Matches[1].Event
	return fmt.Sprintf("%d events have the ID %q, such as those in %s and %s", len(e.Matches), first.EventID, first.Stream(), second.Stream())
}

// Publication returns the evidence of an event, or [ErrNotFound]. An ID is
// unique only within a tenant and a source, so it can also fail with an
// [*AmbiguousIDError], which has every match.
func (a *Admin) Publication(ctx context.Context, actor, tenant, eventID string) (Publication, error) {
	var matches []Publication
	for found, err := range a.publications(ctx, actor, tenant, "eventId", eventID,
		`SELECT position FROM waybill.events WHERE $1::text IN ('*', tenant_id) AND event_id = $2::text`) {
		if err != nil {
			return Publication{}, err
		}
		matches = append(matches, found)
	}
	switch len(matches) {
	case 0:
		return Publication{}, ErrNotFound
	case 1:
		return matches[0], nil
	}
	return Publication{}, &AmbiguousIDError{Matches: matches}
}

// Publications yields the evidence of every retained event about one
// aggregate, whatever its source and topic, in the order of appending.
func (a *Admin) Publications(ctx context.Context, actor string, key envelope.Key) iter.Seq2[Publication, error] {
	if key.Tenant == "" || key.Tenant == deadletter.AllTenants {
		return sequence(func(func([]Publication) error) error {
			return audit.Invalid("an aggregate's key needs its tenant")
		})
	}
	return a.publications(ctx, actor, key.Tenant, "aggregateId", key.Aggregate, `
		SELECT position FROM waybill.events
		WHERE stream BETWEEN (SELECT low FROM waybill.streams_of($1::text, $2::text)) AND (SELECT high FROM waybill.streams_of($1::text, $2::text))
			AND tenant_id = $1::text AND aggregate_id = $2::text`)
}

// publications yields the evidence of the positions that sql finds for a tenant and an ID.
func (a *Admin) publications(ctx context.Context, actor, tenant, field, id, sql string) iter.Seq2[Publication, error] {
	return sequence(func(emit func([]Publication) error) error {
		tenant, err := a.gate.MayRead(ctx, actor, tenant)
		if err != nil {
			return err
		}
		if err := audit.CheckIdentifier(field, id); err != nil {
			return err
		}
		positions, err := all(ctx, a.db, pgx.RowTo[int64], sql, tenant, id)
		if err != nil {
			return a.gate.Explain(ctx, err)
		}
		slices.Sort(positions)
		return a.db.readAll(ctx, positions, func(records []*record) error {
			page, err := a.db.evidence(ctx, records)
			if err != nil {
				return err
			}
			return emit(page)
		})
	})
}

func (db *database) evidence(ctx context.Context, records []*record) ([]Publication, error) {
	page, byPosition := make([]Publication, len(records)), map[int64]*Publication{}
	for i, r := range records {
		page[i] = Publication{Event: r.Header, Position: r.position, Erased: r.erased, State: Pending}
		if !r.erased {
			page[i].Digest = r.Digest().String()
		}
		byPosition[r.position] = &page[i]
	}
	// In the order in which an event moves, so that a step between the two cannot hide it.
	b := db.begin()
	b.add(`
		SELECT turn, id::text, state, cause FROM waybill.parked WHERE id = ANY ($1::uuid[])`,
		parked.UUIDs(mapped(records, (*record).letterID))).Query(func(rows pgx.Rows) error {
		var found Publication
		var state deadletter.State
		_, err := pgx.ForEachRow(rows, []any{&found.Position, &found.LetterID, &state, &found.Cause}, func() error {
			p := byPosition[found.Position]
			p.LetterID, p.Cause, p.State = found.LetterID, found.Cause, Parked
			if state == deadletter.Waived {
				p.State = Waived
			}
			return nil
		})
		return err
	})
	b.add(`
		SELECT block + e.within, recorded_at - e.age * interval '1 microsecond', e.broker_id
		FROM waybill.publications, unnest(offsets, ages, broker_ids) AS e (within, age, broker_id)
		WHERE block = ANY ($1::int8[]) AND block + e.within <@ $2::text::int8multirange`,
		slices.Compact(mapped(records, func(r *record) int64 { return r.position - r.position%blockSize })),
		spansOf(positionsOf(records)).String()).Query(func(rows pgx.Rows) error {
		var found Publication
		_, err := pgx.ForEachRow(rows, []any{&found.Position, pg.UTC(&found.PublishedAt), &found.BrokerMessageID}, func() error {
			p := byPosition[found.Position]
			p.PublishedAt, p.BrokerMessageID = found.PublishedAt, found.BrokerMessageID
			if p.State != Waived {
				p.State = Published
			}
			return nil
		})
		return err
	})
	return page, b.commit(ctx)
}
