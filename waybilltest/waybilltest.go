package waybilltest

import (
	"context"
	"encoding/hex"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/schema"
	"github.com/parcelflow/waybill/outbox"
)

// Source is the source of the events that [Event] makes, and their tenant if
// the key names none.
const Source = "waybilltest"

// Querier is a pool, a connection or a transaction.
type Querier interface {
	Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error)
}

// Appended returns the events of one definition and key that db can see, oldest
// first, published or not. Erased ones are left out. A key with no tenant, as a
// writer with a DefaultTenant takes, matches every tenant.
func Appended[T any](t testing.TB, db Querier, schemaName string, definition envelope.Definition[T], key envelope.Key) []envelope.DomainEvent[T] {
	t.Helper()
	s, err := schema.New(schemaName)
	check(t, err)
	// Times and bytes are spelled out, since pgx cannot read every style that a session may have.
	rows, err := db.Query(t.Context(), s.SQL(`
		SELECT event_id, source, tenant_id, coalesce(sequence, 0), closes_stream,
			(extract(epoch FROM occurred_at) * 1000000)::int8, (extract(epoch FROM appended_at) * 1000000)::int8, trace_id, trace_parent,
			trace_state, correlation_id, causation_id, nullif(metadata, '')::json, content_type, encode(data, 'hex')
		FROM waybill.events
		WHERE topic = $1::text AND event_type = $2::text AND event_version = $3::int4
			AND $4::text IN ('', tenant_id) AND aggregate_id = $5::text AND NOT erased
		ORDER BY position`), definition.Topic(), definition.Type(), definition.Version(), key.Tenant, key.Aggregate)
	check(t, err)
	events, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (envelope.DomainEvent[T], error) {
		e := envelope.Event{
			Topic: definition.Topic(), EventType: definition.Type(), EventVersion: definition.Version(), AggregateID: key.Aggregate,
		}
		var occurredAt, appendedAt int64
		var data string
		err := row.Scan(&e.EventID, &e.Source, &e.TenantID, &e.AggregateSequence, &e.ClosesStream, &occurredAt, &appendedAt, &e.TraceID,
			&e.TraceParent, &e.TraceState, &e.CorrelationID, &e.CausationID, &e.Metadata, &e.ContentType, &data)
		if err == nil {
			e.Data, err = hex.DecodeString(data)
		}
		if err != nil {
			return envelope.DomainEvent[T]{}, err
		}
		e.OccurredAt, e.AppendedAt = time.UnixMicro(occurredAt).UTC(), time.UnixMicro(appendedAt).UTC()
		return definition.Decode(e)
	})
	check(t, err)
	return events
}

// RequireAppended returns the one event that [Appended] finds, and stops the
// test if there are none or several.
func RequireAppended[T any](t testing.TB, db Querier, schemaName string, definition envelope.Definition[T], key envelope.Key) envelope.DomainEvent[T] {
	t.Helper()
	events := Appended(t, db, schemaName, definition, key)
	if len(events) != 1 {
		t.Fatalf("waybilltest: want one %s v%d for tenant %q and aggregate %q, found %d",
			definition.Type(), definition.Version(), key.Tenant, key.Aggregate, len(events))
	}
	return events[0]
}

// Event returns a draft as a producer would have stored it, with the given
// number in its stream, or unsequenced for 0.
func Event(t testing.TB, sequence int64, draft envelope.Draft) envelope.Event {
	t.Helper()
	event, err := draft.Seal(t.Context(), Source, Source)
	check(t, err)
	event.AggregateSequence, event.AppendedAt = sequence, time.Now().UTC().Truncate(time.Microsecond)
	check(t, event.Validate(envelope.DefaultMaxBytes))
	return event
}

// Deliver gives events to a consumer one after another, and returns what became
// of each at that moment. Name an event twice for a redelivery. The events go as
// CloudEvents: for a consumer with another codec, call [inbox.Consumer.Apply].
func Deliver(t testing.TB, consumer *inbox.Consumer, events ...envelope.Event) []inbox.Result {
	t.Helper()
	var results []inbox.Result
	for _, event := range events {
		message, err := envelope.CloudEvents{}.Encode(event)
		check(t, err)
		outcomes, err := consumer.Apply(t.Context(), message)
		check(t, err)
		outcome := outcomes[0]
		switch {
		case outcome.Err != nil:
			logFailure(t, event.Stream(), event.AggregateSequence, outcome.Result, outcome.Err.Error())
		case outcome.Cause != "":
			logFailure(t, event.Stream(), event.AggregateSequence, outcome.Result, outcome.Cause.Meaning())
		}
		results = append(results, outcome.Result)
	}
	return results
}

// Drain publishes what is committed in an outbox once, as CloudEvents, lets the
// consumers apply it, and returns the messages. What their handlers append
// stays for the next call. A topic that none of them handles is no error.
// Events that stay parked in this schema are logged, with their last error.
func Drain(t testing.TB, pool *pgxpool.Pool, schemaName string, consumers ...*inbox.Consumer) []bus.Message {
	t.Helper()
	var published recorder
	relay, err := outbox.NewRelay(pool, &published, outbox.RelayConfig{Schema: schemaName})
	check(t, err)
	check(t, relay.Drain(t.Context()))
	for _, consumer := range consumers {
		for _, result := range inbox.NewDirect(consumer).Publish(t.Context(), published.messages) {
			if errors.Is(result.Err, bus.ErrBrokerDown) {
				check(t, result.Err)
			}
		}
		check(t, consumer.Drain(t.Context()))
	}
	logParked(t, pool, schemaName)
	return published.messages
}

func logParked(t testing.TB, pool *pgxpool.Pool, schemaName string) {
	t.Helper()
	s, err := schema.New(schemaName)
	check(t, err)
	rows, err := pool.Query(t.Context(), s.SQL(`
		SELECT source, topic, tenant_id, aggregate_id, sequence, state, owner || ': ' || coalesce(history->-1->>'error', cause)
		FROM waybill.parked
		WHERE state IN ('retrying', 'quarantined')
		ORDER BY parked_at`))
	check(t, err)
	var (
		stream     envelope.Stream
		sequence   int64
		state, why string
	)
	_, err = pgx.ForEachRow(rows, []any{&stream.Source, &stream.Topic, &stream.Tenant, &stream.Aggregate, &sequence, &state, &why}, func() error {
		logFailure(t, stream, sequence, inbox.Result(state), why)
		return nil
	})
	check(t, err)
}

func logFailure(t testing.TB, stream envelope.Stream, sequence int64, result inbox.Result, why string) {
	t.Helper()
	t.Logf("waybilltest: %s %d is %s: %s", stream, sequence, result, why)
}

// recorder is a broker that accepts everything.
type recorder struct {
	mu       sync.Mutex
	messages []bus.Message
}

func (r *recorder) Publish(_ context.Context, messages []bus.Message) []bus.Result {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.messages = append(r.messages, messages...)
	return make([]bus.Result, len(messages))
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("waybilltest: %v", err)
	}
}
