package outbox

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/ident"
)

// counter is what one append does to one stream.
type counter struct {
	key    pgtype.UUID
	stream envelope.Stream
	added  int64
	closed bool
	// index counts from 1, in lock order.
	index int32
}

// entry is one event of an append.
type entry struct {
	*envelope.Event
	key pgtype.UUID
	// rank is the event's place among those that this append adds to its counter.
	counter *counter
	rank    int64
}

const counterColumns = `stream uuid, added int8, closed bool, topic text, tenant_id text, aggregate_id text`

func counterArgs(args []any, rows []*counter, many bool) []any {
	return append(args,
		column(rows, many, func(c *counter) pgtype.UUID { return c.key }),
		column(rows, many, func(c *counter) int64 { return c.added }),
		column(rows, many, func(c *counter) bool { return c.closed }),
		column(rows, many, func(c *counter) string { return c.stream.Topic }),
		column(rows, many, func(c *counter) string { return c.stream.Tenant }),
		column(rows, many, func(c *counter) string { return c.stream.Aggregate }))
}

const eventColumns = `counter int4, later int8, expected int8, occurred_at timestamptz, stream uuid,
	event_version int4, closes_stream bool, event_id text, event_type text, topic text, tenant_id text,
	aggregate_id text, content_type text, trace_id text, trace_parent text, trace_state text,
	correlation_id text, causation_id text, metadata text, data bytea`

func eventArgs(args []any, rows []*entry, many bool) []any {
	return append(args,
		column(rows, many, func(e *entry) int32 { return e.counter.index }),
		column(rows, many, func(e *entry) int64 { return e.counter.added - e.rank }),
		column(rows, many, func(e *entry) int64 { return e.AggregateSequence }),
		column(rows, many, func(e *entry) time.Time { return e.OccurredAt }),
		column(rows, many, func(e *entry) pgtype.UUID { return e.key }),
		column(rows, many, func(e *entry) int32 { return int32(e.EventVersion) }),
		column(rows, many, func(e *entry) bool { return e.ClosesStream }),
		column(rows, many, func(e *entry) string { return e.EventID }),
		column(rows, many, func(e *entry) string { return e.EventType }),
		column(rows, many, func(e *entry) string { return e.Topic }),
		column(rows, many, func(e *entry) string { return e.TenantID }),
		column(rows, many, func(e *entry) string { return e.AggregateID }),
		column(rows, many, func(e *entry) string { return e.ContentType }),
		column(rows, many, func(e *entry) string { return e.TraceID }),
		column(rows, many, func(e *entry) string { return e.TraceParent }),
		column(rows, many, func(e *entry) string { return e.TraceState }),
		column(rows, many, func(e *entry) string { return e.CorrelationID }),
		column(rows, many, func(e *entry) string { return e.CausationID }),
		column(rows, many, (*entry).metadata),
		column(rows, many, (*entry).data))
}

func column[Row, Value any](rows []Row, many bool, of func(Row) Value) any {
	if !many {
		return of(rows[0])
	}
	return mapped(rows, of)
}

func mapped[From, To any](from []From, of func(From) To) []To {
	to := make([]To, len(from))
	for i := range from {
		to[i] = of(from[i])
	}
	return to
}

func (e *entry) metadata() string {
	if len(e.Metadata) == 0 {
		return ""
	}
	var encoded strings.Builder
	encoder := json.NewEncoder(&encoded)
	encoder.SetEscapeHTML(false)   // or one byte could become six, past the limit that was checked
	_ = encoder.Encode(e.Metadata) // a map of strings always encodes
	return strings.TrimSuffix(encoded.String(), "\n")
}

func (e *entry) data() []byte {
	if e.Data == nil {
		return []byte{} // nil would be NULL
	}
	return e.Data
}

// streamKey is the stored name of a stream. Its first half must agree with the
// SQL function streams_of.
func streamKey(s envelope.Stream) pgtype.UUID {
	key := pgtype.UUID{Bytes: ident.Of(s.Source, s.Topic, s.Tenant, s.Aggregate), Valid: true}
	about := sha256.Sum256([]byte(s.Tenant + "\n" + s.Aggregate))
	copy(key.Bytes[:8], about[:])
	return key
}

// appending is one append, ready to send.
type appending struct {
	sql    string
	args   []any
	events []envelope.Event
}

func (w *Writer) prepare(ctx context.Context, drafts []envelope.Draft) (*appending, error) {
	events, entries := make([]envelope.Event, len(drafts)), make([]*entry, len(drafts))
	// Its index is 0, which is outside the array of counts, so its events get NULL.
	unsequenced := &counter{key: pgtype.UUID{Valid: true}}
	var counters []*counter
	byKey := map[pgtype.UUID]*counter{}
	for i, draft := range drafts {
		var err error
		if events[i], err = draft.Seal(ctx, w.config.Source, w.config.DefaultTenant); err != nil {
			return nil, err
		}
		if err := events[i].Validate(w.config.MaxEventBytes); err != nil {
			return nil, err
		}
		e := &entry{Event: &events[i], key: streamKey(events[i].Stream()), counter: unsequenced}
		entries[i] = e
		if draft.Unsequenced {
			continue
		}
		if e.counter = byKey[e.key]; e.counter == nil {
			e.counter = &counter{key: e.key, stream: e.Stream()}
			byKey[e.key], counters = e.counter, append(counters, e.counter)
		}
		if e.counter.closed {
			return nil, fmt.Errorf("%w: %s, by an earlier event of this call", ErrStreamClosed, e.Stream())
		}
		e.counter.added++
		e.rank, e.counter.closed = e.counter.added, e.ClosesStream
	}
	// Locks taken in one order cannot deadlock.
	slices.SortFunc(counters, func(a, b *counter) int { return bytes.Compare(a.key.Bytes[:], b.key.Bytes[:]) })
	for i, c := range counters {
		c.index = int32(i + 1)
	}
	counters = append(counters, unsequenced) // it adds 0, so the statement leaves it out

	a, many := &appending{sql: w.statements[shapeOf(drafts)], events: events}, len(events) > 1
	a.args = append(make([]any, 0, 27), w.config.Source)
	a.args = eventArgs(counterArgs(a.args, counters, many), entries, many)
	return a, nil
}

// spellArrays turns arrays into their text form, which every driver can send.
func (a *appending) spellArrays() error {
	if len(a.events) == 1 {
		return nil
	}
	types := pgtype.NewMap()
	for i := 1; i < len(a.args); i++ {
		text, err := types.Encode(0, pgtype.TextFormatCode, a.args[i], nil)
		if err != nil {
			return err
		}
		a.args[i] = string(text)
	}
	return nil
}

// resultRows is what the rows of pgx and database/sql have in common.
type resultRows interface {
	Next() bool
	Scan(targets ...any) error
	Err() error
}

func (a *appending) scan(rows resultRows) error {
	var appendedAt int64
	var guards pgtype.Bool
	for i := 0; rows.Next(); i++ {
		e := &a.events[i]
		if err := rows.Scan(&e.AggregateSequence, &appendedAt, &guards); err != nil {
			return err
		}
		e.AppendedAt = time.UnixMicro(appendedAt).UTC()
	}
	return rows.Err()
}
