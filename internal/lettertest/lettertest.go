// Package lettertest is a small service whose events fail on demand, for the
// tests of the dead-letter registry and the console.
package lettertest

import (
	"context"
	"fmt"
	"log/slog"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

// The actors that [Authorize] knows.
const (
	// Alice looks after tn-a.
	Alice = "alice"
	// Bob looks after tn-b.
	Bob = "bob"
	// Reader may only read, and only tn-a.
	Reader = "reader"
	// Operator may do everything.
	Operator = "olga"
)

// Consumer is the name of the service's consumer.
const Consumer = "fulfillment-v1"

// Authorize is a [deadletter.Authorizer].
func Authorize(_ context.Context, actor string, action deadletter.Action, tenant string) bool {
	return actor == Operator || actor == Alice && tenant == "tn-a" || actor == Bob && tenant == "tn-b" ||
		actor == Reader && tenant == "tn-a" && action == deadletter.ActionRead
}

// Order is the data of the service's one event.
type Order struct {
	// Problem, unless empty, is the handler's error until [Service.Fixed] is set.
	Problem string `json:"problem,omitzero"`
	Note    string `json:"note,omitzero"`
}

// Accepted is the service's one event.
var Accepted = envelope.Define[Order]("orders", "OrderAccepted", 1)

// Service has an outbox, an inbox and a table of effects in a schema of its own.
type Service struct {
	Pool     *pgxpool.Pool
	Schema   string
	Bus      *membus.Bus
	Registry *deadletter.Registry
	// Fixed makes the handler accept orders with a problem.
	Fixed atomic.Bool

	t testing.TB
}

// New returns a service whose relay and consumer do not run yet.
func New(t testing.TB, configure ...func(*pgxpool.Config)) *Service {
	t.Helper()
	s := &Service{t: t, Schema: pgtest.Schema(t), Pool: pgtest.Pool(t, configure...), Bus: membus.New()}
	require.NoError(t, outbox.Migrate(t.Context(), s.Pool, s.Schema))
	require.NoError(t, inbox.Migrate(t.Context(), s.Pool, s.Schema))
	pgtest.Exec(t, s.Pool, `CREATE TABLE `+s.Schema+`.effects (id serial, event_id text, note text)`)
	var err error
	s.Registry, err = deadletter.NewRegistry(s.Pool, deadletter.Config{Schema: s.Schema, Authorizer: Authorize})
	require.NoError(t, err)
	return s
}

func (s *Service) consumer() *inbox.Consumer {
	consumer, err := inbox.NewConsumer(s.Pool, inbox.Config{
		Name: Consumer, Schema: s.Schema, Logger: slog.New(slog.DiscardHandler),
	})
	require.NoError(s.t, err)
	inbox.Handle(consumer, Accepted, func(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[Order]) error {
		if e.Data.Problem != "" && !s.Fixed.Load() {
			return inbox.Permanent(fmt.Errorf("create the job: %s", e.Data.Problem))
		}
		_, err := tx.Exec(ctx, `INSERT INTO `+s.Schema+`.effects (event_id, note) VALUES ($1::text, $2::text)`, e.EventID, e.Data.Note)
		return err
	})
	return consumer
}

// RunConsumer runs the consumer until the test ends.
func (s *Service) RunConsumer() (stop func()) {
	consumer := s.consumer()
	return pgtest.Go(s.t, func(ctx context.Context) error { return consumer.Run(ctx, s.Bus) })
}

// RunRelay runs the relay until the test ends.
func (s *Service) RunRelay() (stop func()) {
	relay, err := outbox.NewRelay(s.Pool, s.Bus, outbox.RelayConfig{
		Schema: s.Schema, PollInterval: 20 * time.Millisecond, Logger: slog.New(slog.DiscardHandler),
	})
	require.NoError(s.t, err)
	return pgtest.Go(s.t, relay.Run)
}

// Append commits an order to the outbox, and returns its event ID.
func (s *Service) Append(tenant, aggregate string, order Order) (eventID string) {
	s.t.Helper()
	writer, err := outbox.NewWriter(outbox.WriterConfig{Source: "order-service", Schema: s.Schema})
	require.NoError(s.t, err)
	require.NoError(s.t, pgx.BeginFunc(s.t.Context(), s.Pool, func(tx pgx.Tx) error {
		stored, err := writer.Append(s.t.Context(), tx, Accepted.New(envelope.Key{Tenant: tenant, Aggregate: aggregate}, order))
		if err == nil {
			eventID = stored[0].EventID
		}
		return err
	}))
	return eventID
}

// Event returns an event whose ID is like "ord-701.1".
func (s *Service) Event(tenant, aggregate string, sequence int64, order Order) envelope.Event {
	event, err := Accepted.Encode(envelope.DomainEvent[Order]{
		Data:    order,
		EventID: fmt.Sprintf("%s.%d", aggregate, sequence), Source: "order-service", TenantID: tenant, AggregateID: aggregate,
		AggregateSequence: sequence, TraceID: "4bf92f3577b34da6a3ce929d0e0e4736", AppendedAt: time.Now().Add(-time.Minute),
	})
	require.NoError(s.t, err)
	return event
}

// Message returns an event as the broker would carry it.
func (s *Service) Message(event envelope.Event) bus.Message {
	message, err := envelope.CloudEvents{}.Encode(event)
	require.NoError(s.t, err)
	return message
}

// Deliver hands events to a consumer, and returns once each is applied or parked.
func (s *Service) Deliver(events ...envelope.Event) {
	s.t.Helper()
	messages := make([]bus.Message, len(events))
	for i, event := range events {
		messages[i] = s.Message(event)
	}
	s.DeliverMessages(messages...)
}

// DeliverMessages is Deliver for any bytes.
func (s *Service) DeliverMessages(messages ...bus.Message) {
	s.t.Helper()
	_, err := s.consumer().Apply(s.t.Context(), messages...)
	require.NoError(s.t, err)
}

// Quarantine makes a dead letter of the first event of a stream, and returns its ID.
func (s *Service) Quarantine(tenant, aggregate string) (letterID string) {
	s.t.Helper()
	event := s.Event(tenant, aggregate, 1, Order{Problem: "no depot serves " + aggregate})
	s.Deliver(event)
	return s.LetterID(event.EventID)
}

// HoldCall runs the consumer with an outside call that does not return until
// the test ends, and waits until the event is in the backlog.
func (s *Service) HoldCall(event envelope.Event) {
	s.t.Helper()
	consumer, err := inbox.NewConsumer(s.Pool, inbox.Config{Name: Consumer, Schema: s.Schema, ShutdownTimeout: time.Millisecond, Logger: slog.New(slog.DiscardHandler)})
	require.NoError(s.t, err)
	inbox.HandleExternal(consumer, Accepted, func(ctx context.Context, _ string, _ envelope.DomainEvent[Order]) error {
		<-ctx.Done()
		return ctx.Err()
	}, inbox.WithTimeout(time.Hour))
	pgtest.Go(s.t, func(ctx context.Context) error { return consumer.Run(ctx, nil) })
	require.NoError(s.t, consumer.Deliver(s.t.Context(), []bus.Message{s.Message(event)}))
	s.AwaitCount(1, "runs")
}

// LetterID waits until an event is parked, and returns its letter's ID.
func (s *Service) LetterID(eventID string) string {
	s.t.Helper()
	var ids []string
	pgtest.Eventually(s.t, func() bool {
		ids = pgtest.Column[string](s.t, s.Pool, `SELECT id::text FROM `+s.Schema+`.parked WHERE event_id = $1::text`, eventID)
		return len(ids) > 0
	}, "%s is not parked", eventID)
	return ids[0]
}

// Count counts the rows of one of the service's tables, as in "parked WHERE attempts > 1".
func (s *Service) Count(from string) int {
	s.t.Helper()
	return pgtest.Value[int](s.t, s.Pool, `SELECT count(*) FROM `+s.Schema+`.`+from)
}

// AwaitCount waits until Count returns want.
func (s *Service) AwaitCount(want int, from string) {
	s.t.Helper()
	pgtest.Eventually(s.t, func() bool { return s.Count(from) == want }, "want %d of %s", want, from)
}

// Effects returns the IDs of the applied events, in order.
func (s *Service) Effects() []string {
	s.t.Helper()
	return pgtest.Column[string](s.t, s.Pool, `SELECT event_id FROM `+s.Schema+`.effects ORDER BY id`)
}
