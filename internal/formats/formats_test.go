// Package formats_test holds later releases to the tables of the first. It loads a database that was left in the
// middle of its work, and finishes that work with today's code.
//
// The fixture is frozen. If this test fails, users' databases would too: add a migration, and leave the fixture alone.
package formats_test

import (
	"context"
	"log/slog"
	"os"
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

const fixture = "testdata/first-release.sql"

var (
	noted    = envelope.Define[string]("orders", "Noted", 1)
	operator = deadletter.Decision{Actor: "operator", Reason: "a test"}
	anybody  = deadletter.Config{Authorizer: func(context.Context, string, deadletter.Action, string) bool { return true }}
)

func TestMain(m *testing.M) { pgtest.Main(m) }

// service is a producer and a consumer on one database. It only ever drains, so retention runs when a test says so.
type service struct {
	t        *testing.T
	pool     *pgxpool.Pool
	broker   *membus.Bus
	writer   *outbox.Writer
	relay    *outbox.Relay
	consumer *inbox.Consumer
	registry *deadletter.Registry
	// failures has the handler's error by event ID.
	failures map[string]error
}

func migrate(t *testing.T, pool *pgxpool.Pool) *service {
	require.NoError(t, outbox.Migrate(t.Context(), pool, outbox.DefaultSchema))
	require.NoError(t, inbox.Migrate(t.Context(), pool, inbox.DefaultSchema))
	s, quiet := &service{t: t, pool: pool, broker: membus.New()}, slog.New(slog.DiscardHandler)
	var err error
	s.writer, err = outbox.NewWriter(outbox.WriterConfig{Source: "shop"})
	require.NoError(t, err)
	s.relay, err = outbox.NewRelay(pool, s.broker, outbox.RelayConfig{Logger: quiet})
	require.NoError(t, err)
	s.consumer, err = inbox.NewConsumer(pool, inbox.Config{Name: "ledger", Logger: quiet})
	require.NoError(t, err)
	s.registry, err = deadletter.NewRegistry(pool, anybody)
	require.NoError(t, err)
	inbox.Handle(s.consumer, noted, func(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[string]) error {
		if err := s.failures[e.EventID]; err != nil {
			return err
		}
		_, err := tx.Exec(ctx, `INSERT INTO effects (aggregate, data) VALUES ($1::text, $2::text)`, e.AggregateID, e.Data+e.Metadata["suffix"])
		return err
	})
	return s
}

// notes returns drafts whose ID is their data, and whose aggregate is that without its last digit.
func notes(ids ...string) []envelope.Draft {
	drafts := make([]envelope.Draft, len(ids))
	for i, id := range ids {
		drafts[i] = noted.New(envelope.Key{Tenant: "tn-a", Aggregate: id[:len(id)-1]}, id)
		drafts[i].EventID = id
	}
	return drafts
}

func (s *service) append(drafts ...envelope.Draft) error {
	return pgx.BeginFunc(s.t.Context(), s.pool, func(tx pgx.Tx) error {
		_, err := s.writer.Append(s.t.Context(), tx, drafts...)
		return err
	})
}

func (s *service) apply(messages ...bus.Message) {
	_, err := s.consumer.Apply(s.t.Context(), messages...)
	require.NoError(s.t, err)
	require.NoError(s.t, s.consumer.Drain(s.t.Context()))
}

// flow publishes what is due, and delivers all that the broker ever got.
func (s *service) flow() {
	require.NoError(s.t, s.relay.Drain(s.t.Context()))
	s.apply(s.broker.Messages("orders")...)
}

func (s *service) list(filter deadletter.Filter) []deadletter.Letter {
	listing, err := s.registry.List(s.t.Context(), operator.Actor, filter, deadletter.Page{})
	require.NoError(s.t, err)
	return listing.Letters
}

func (s *service) letter(filter deadletter.Filter) string {
	letters := s.list(filter)
	require.Len(s.t, letters, 1, filter)
	return letters[0].ID
}

func (s *service) decide(decide func(context.Context, deadletter.Decision, string) (deadletter.Ticket, error), filter deadletter.Filter) {
	_, err := decide(s.t.Context(), operator, s.letter(filter))
	require.NoError(s.t, err)
}

func (s *service) letters() (described []string) {
	for _, l := range s.list(deadletter.Filter{}) {
		described = append(described, l.Owner+" "+l.EventID+" "+string(l.State)+" "+string(l.Cause))
	}
	return described
}

func (s *service) effects() []string {
	return pgtest.Column[string](s.t, s.pool, `SELECT data FROM effects ORDER BY aggregate COLLATE "C", n`)
}

func TestTodaysCodeFinishesTheFirstReleasesWork(t *testing.T) {
	if *update {
		writeFixture(t)
	}
	script, err := os.ReadFile(fixture)
	require.NoError(t, err)
	pool, ctx := pgtest.Connect(t, pgtest.Database(t)), t.Context()
	pgtest.Exec(t, pool, string(script))
	s := migrate(t, pool)
	producer, err := outbox.NewAdmin(pool, anybody)
	require.NoError(t, err)

	// All that was stored still reads.
	assert.ElementsMatch(t, []string{
		"relay unavailable1 retrying PUBLISH_FAILED", "relay unavailable2 waiting BEHIND",
		"relay refused1 quarantined PUBLISH_REJECTED", "relay refused2 waiting BEHIND",
		"relay delayed1 resolved PUBLISH_FAILED", "relay dropped1 waived PUBLISH_REJECTED",
		"ledger failing1 retrying HANDLER_FAILED", "ledger failing2 waiting BEHIND",
		"ledger poison1 quarantined PERMANENT_FAILURE", "ledger poison2 waiting BEHIND",
		"ledger replayed1 resolved PERMANENT_FAILURE", "ledger waived1 waived PERMANENT_FAILURE",
		"ledger mended1 quarantined PERMANENT_FAILURE", "ledger gap2 quarantined SEQUENCE_GAP",
		"ledger  quarantined MALFORMED",
	}, s.letters())
	for id, state := range map[string]outbox.State{
		"plain1": outbox.Published, "plain2": outbox.Pending, "hole1": outbox.Pending, "refused1": outbox.Parked, "dropped1": outbox.Waived,
	} {
		publication, err := producer.Publication(ctx, operator.Actor, "tn-a", id)
		require.NoError(t, err)
		assert.Equal(t, state, publication.State, id)
	}
	evidence, err := s.registry.Evidence(ctx, operator.Actor, s.letter(deadletter.Filter{Cause: deadletter.Malformed}))
	require.NoError(t, err)
	assert.Equal(t, junk.Headers, evidence.Message.Headers)
	assert.Equal(t, junk.Body, evidence.Message.Body)
	assert.Len(t, evidence.History, 1)

	// New events find their streams' counters, and their places behind parked ones.
	require.ErrorIs(t, s.append(notes("closed2")...), outbox.ErrStreamClosed)
	require.ErrorIs(t, s.append(notes("plain1")...), outbox.ErrDuplicateEvent)
	require.NoError(t, s.append(notes("plain3", "refused3", "poison3")...))
	s.flow()
	assert.Subset(t, s.letters(), []string{"relay refused3 waiting BEHIND", "ledger poison3 waiting BEHIND"})

	s.decide(s.registry.Replay, deadletter.Filter{EventID: "refused1"})
	s.decide(s.registry.Replay, deadletter.Filter{EventID: "poison1"})
	s.decide(s.registry.Waive, deadletter.Filter{Cause: deadletter.Malformed})
	// This closes the gap. Every other event comes again, and must be recognised.
	_, err = producer.Republish(ctx, operator, outbox.RepublishRequest{})
	require.NoError(t, err)
	s.flow()
	s.apply(junk)
	want := []string{
		"closed1", "delayed1", "dropped2", "failing1", "failing2", "gap1", "gap2", "hole1", "loose1", "as repaired",
		"plain1", "plain2 é%", "plain3", "poison1", "poison2 é%", "poison3", "refused1", "refused2 é%", "refused3",
		"replayed1", "unavailable1", "unavailable2", "waived2",
	}
	assert.Equal(t, want, s.effects())
	assert.Empty(t, s.list(deadletter.Filter{States: deadletter.OpenStates()}))

	// The fixture was old from the start, so retention takes the same rows in any year.
	consumer, err := inbox.NewAdmin(pool, anybody)
	require.NoError(t, err)
	forgotten, err := consumer.Prune(ctx, operator, inbox.PruneRequest{})
	require.NoError(t, err)
	assert.Equal(t, inbox.Pruned{Receipts: 9, Positions: 1, Letters: 2}, forgotten)
	pruned, err := producer.Prune(ctx, operator, outbox.PruneRequest{})
	require.NoError(t, err)
	assert.EqualValues(t, 16, pruned.Events)
	s.flow()
	assert.Equal(t, want, s.effects())
}
