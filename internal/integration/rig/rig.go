// Package rig is a small service for tests that follow events from a producer's database to a consumer's.
//
// An event's ID starts with its aggregate, which is one letter: "a1", "b7", "a8-new".
package rig

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

// The names that every service uses.
const (
	Source   = "shop"
	Topic    = "orders"
	Tenant   = "tn-a"
	Consumer = "ledger"
)

var (
	// Noted is the only type of event.
	Noted = envelope.Define[string](Topic, "Noted", 1)
	// Operator may do everything.
	Operator = deadletter.Decision{Actor: "operator", Reason: "recovery"}

	quiet = slog.New(slog.DiscardHandler)
)

// Service is one database, with an outbox, an inbox, and a table of the effects that its consumer has had.
type Service struct {
	Pool     *pgxpool.Pool
	Writer   *outbox.Writer
	Outbox   *outbox.Admin
	Inbox    *inbox.Admin
	Registry *deadletter.Registry

	t *testing.T
}

// New migrates a database and opens it.
func New(t *testing.T, dsn string, configure ...func(*pgxpool.Config)) *Service {
	t.Helper()
	s := Open(t, dsn, configure...)
	require.NoError(t, outbox.Migrate(t.Context(), s.Pool, outbox.DefaultSchema))
	require.NoError(t, inbox.Migrate(t.Context(), s.Pool, inbox.DefaultSchema))
	// No unique key on the event, so that a second effect would show.
	pgtest.Exec(t, s.Pool, `CREATE TABLE effects (n int8 GENERATED ALWAYS AS IDENTITY, event_id text, occurred_at timestamptz)`)
	return s
}

// Open takes a copy of a service's database as it is.
func Open(t *testing.T, dsn string, configure ...func(*pgxpool.Config)) *Service {
	t.Helper()
	s := &Service{t: t, Pool: pgtest.Connect(t, dsn, configure...)}
	config := deadletter.Config{Authorizer: func(context.Context, string, deadletter.Action, string) bool { return true }}
	var err error
	s.Writer, err = outbox.NewWriter(outbox.WriterConfig{Source: Source})
	require.NoError(t, err)
	s.Outbox, err = outbox.NewAdmin(s.Pool, config)
	require.NoError(t, err)
	s.Inbox, err = inbox.NewAdmin(s.Pool, config)
	require.NoError(t, err)
	s.Registry, err = deadletter.NewRegistry(s.Pool, config)
	require.NoError(t, err)
	return s
}

// IDs returns the IDs that format gives for the numbers from first to last.
func IDs(format string, first, last int) (ids []string) {
	for n := first; n <= last; n++ {
		ids = append(ids, fmt.Sprintf(format, n))
	}
	return ids
}

// Stream returns an aggregate's stream.
func Stream(aggregate string) envelope.Stream {
	return envelope.Stream{Source: Source, Topic: Topic, Tenant: Tenant, Aggregate: aggregate}
}

// Note returns the draft of an event.
func Note(id, data string) envelope.Draft {
	draft := Noted.New(envelope.Key{Tenant: Tenant, Aggregate: id[:1]}, data)
	draft.EventID = id
	return draft
}

// Store appends drafts in a transaction of their own.
func (s *Service) Store(drafts ...envelope.Draft) error {
	return pgx.BeginFunc(s.t.Context(), s.Pool, func(tx pgx.Tx) error {
		_, err := s.Writer.Append(s.t.Context(), tx, drafts...)
		return err
	})
}

// Append stores an event for each ID.
func (s *Service) Append(ids ...string) {
	s.t.Helper()
	drafts := make([]envelope.Draft, len(ids))
	for i, id := range ids {
		drafts[i] = Note(id, id)
	}
	require.NoError(s.t, s.Store(drafts...))
}

// Relay returns a relay that logs nothing.
func (s *Service) Relay(publisher bus.Publisher, config outbox.RelayConfig) *outbox.Relay {
	s.t.Helper()
	config.Logger = quiet
	relay, err := outbox.NewRelay(s.Pool, publisher, config)
	require.NoError(s.t, err)
	return relay
}

// RunRelay publishes until stop is called or the test ends.
func (s *Service) RunRelay(publisher bus.Publisher) (stop func()) {
	return pgtest.Go(s.t, s.Relay(publisher, outbox.RelayConfig{}).Run)
}

// Publish drains the outbox.
func (s *Service) Publish(publisher bus.Publisher) {
	s.t.Helper()
	require.NoError(s.t, s.Relay(publisher, outbox.RelayConfig{}).Drain(s.t.Context()))
}

// Republish asks the relay to publish all that it has again.
func (s *Service) Republish() {
	s.t.Helper()
	_, err := s.Outbox.Republish(s.t.Context(), Operator, outbox.RepublishRequest{})
	require.NoError(s.t, err)
}

// Record is the handler: it adds the event to the effects.
func Record(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[string]) error {
	_, err := tx.Exec(ctx, `INSERT INTO effects (event_id, occurred_at) VALUES ($1, $2)`, e.EventID, e.OccurredAt)
	return err
}

// NewConsumer returns the consumer, with no handler yet.
func (s *Service) NewConsumer(config inbox.Config) *inbox.Consumer {
	s.t.Helper()
	config.Name, config.Logger = Consumer, quiet
	consumer, err := inbox.NewConsumer(s.Pool, config)
	require.NoError(s.t, err)
	return consumer
}

// RunConsumer records effects until stop is called or the test ends.
func (s *Service) RunConsumer(subscriber bus.Subscriber, config inbox.Config) (stop func()) {
	consumer := s.NewConsumer(config)
	inbox.Handle(consumer, Noted, Record)
	return pgtest.Go(s.t, func(ctx context.Context) error { return consumer.Run(ctx, subscriber) })
}

// Events returns the IDs in the outbox, a stream at a time.
func (s *Service) Events() []string {
	return pgtest.Column[string](s.t, s.Pool, `SELECT event_id FROM waybill.events ORDER BY aggregate_id, sequence`)
}

// AwaitEffects waits until the consumer has had exactly these effects, listed a stream at a time.
func (s *Service) AwaitEffects(ids ...string) {
	s.t.Helper()
	s.await(ids, `SELECT event_id FROM effects ORDER BY left(event_id, 1), n`)
}

// AwaitLetters waits until exactly these letters are open, each given as its event's ID and its cause.
func (s *Service) AwaitLetters(letters ...string) {
	s.t.Helper()
	s.await(letters, `SELECT event_id || ' ' || cause FROM waybill.parked WHERE closed_at IS NULL ORDER BY aggregate_id, sequence`)
}

// AwaitOutcomes waits until each of the broker's messages has an outcome. One that is acknowledged may only be set aside.
func (s *Service) AwaitOutcomes(broker *membus.Bus) {
	s.t.Helper()
	pgtest.Eventually(s.t, func() bool { return broker.Lag(Consumer, Topic) == 0 }, "messages are not acknowledged")
	s.await(nil, `SELECT event_id FROM waybill.backlog`)
}

func (s *Service) await(want []string, sql string) {
	s.t.Helper()
	var got []string
	defer func() { assert.Equal(s.t, strings.Join(want, ", "), strings.Join(got, ", ")) }() // says what a timeout saw
	pgtest.Eventually(s.t, func() bool {
		got = pgtest.Column[string](s.t, s.Pool, sql)
		return strings.Join(got, "\n") == strings.Join(want, "\n")
	})
}

// WaiveAll gives up the dead letters that have a cause.
func (s *Service) WaiveAll(cause deadletter.Cause) {
	s.t.Helper()
	_, err := s.Registry.WaiveAll(s.t.Context(), Operator, deadletter.Filter{Cause: cause}, deadletter.BulkOptions{})
	require.NoError(s.t, err)
}

// Move sets the consumer's position in an aggregate's stream.
func (s *Service) Move(aggregate string, to int64) {
	s.t.Helper()
	require.NoError(s.t, s.Inbox.Move(s.t.Context(), Operator, Consumer, Stream(aggregate), to))
}
