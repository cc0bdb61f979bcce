package deadletter_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/lettertest"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

var quiet = slog.New(slog.DiscardHandler)

// briefly is the wait of an erasure that is expected to give up.
const briefly = 50 * time.Millisecond

var (
	customerChanged = envelope.Define[string]("customers", "CustomerChanged", 1)
	orderPaid       = envelope.Define[string]("payments", "OrderPaid", 1)
	// The pageViewed events are appended without a sequence.
	pageViewed = envelope.Define[string]("views", "PageViewed", 1)
)

// shop is a producer and a consumer with a database each. Events move only when a test says so.
type shop struct {
	t                  *testing.T
	producer, consumer *lettertest.Service
	inbox              *inbox.Consumer
	// onEvent, if set, runs in each handler.
	onEvent func(ctx context.Context, data string) error
}

func newShop(t *testing.T) *shop {
	t.Parallel()
	s := &shop{t: t, producer: lettertest.New(t), consumer: lettertest.New(t)}
	s.inbox = s.join("billing")
	return s
}

// join starts a consumer whose effects are the events' data.
func (s *shop) join(name string) *inbox.Consumer {
	return s.joinFor(name, customerChanged, orderPaid, pageViewed)
}

// joinFor is join for some kinds of event.
func (s *shop) joinFor(name string, definitions ...envelope.Definition[string]) *inbox.Consumer {
	c := must(inbox.NewConsumer(s.consumer.Pool, inbox.Config{Name: name, Schema: s.consumer.Schema, Logger: quiet}))(s.t)
	for _, definition := range definitions {
		inbox.Handle(c, definition, func(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[string]) error {
			if s.onEvent != nil {
				if err := s.onEvent(ctx, e.Data); err != nil {
					return err
				}
			}
			return errorOf(tx.Exec(ctx, `INSERT INTO `+s.consumer.Schema+`.effects (event_id) VALUES ($1::text)`, e.Data))
		})
	}
	require.NoError(s.t, c.Drain(s.t.Context()))
	return c
}

func draft(definition envelope.Definition[string], aggregate, data string) envelope.Draft {
	d := definition.New(envelope.Key{Tenant: "tn-a", Aggregate: aggregate}, data)
	d.EventID, d.Unsequenced = data, definition.Topic() == pageViewed.Topic()
	return d
}

func (s *shop) begin(drafts ...envelope.Draft) pgx.Tx {
	writer := must(outbox.NewWriter(outbox.WriterConfig{Source: "shop", Schema: s.producer.Schema}))(s.t)
	tx := must(s.producer.Pool.Begin(s.t.Context()))(s.t)
	s.t.Cleanup(func() { _ = tx.Rollback(context.Background()) })
	must(writer.Append(s.t.Context(), tx, drafts...))(s.t)
	return tx
}

func (s *shop) append(drafts ...envelope.Draft) {
	require.NoError(s.t, s.begin(drafts...).Commit(s.t.Context()))
}

func (s *shop) publish() {
	relay := must(outbox.NewRelay(s.producer.Pool, s.producer.Bus, outbox.RelayConfig{Schema: s.producer.Schema, Logger: quiet}))(s.t)
	require.NoError(s.t, relay.Drain(s.t.Context()))
}

// deliver hands a consumer all that the broker has ever had.
func (s *shop) deliver(to *inbox.Consumer) {
	for _, topic := range []string{"customers", "payments", "views"} {
		must(to.Apply(s.t.Context(), s.producer.Bus.Messages(topic)...))(s.t)
	}
	require.NoError(s.t, to.Drain(s.t.Context()))
}

func (s *shop) flow(drafts ...envelope.Draft) {
	if len(drafts) > 0 {
		s.append(drafts...)
	}
	s.publish()
	s.deliver(s.inbox)
}

func (s *shop) erase(erasure deadletter.Erasure) ([]deadletter.Erased, error) {
	erasure.Tenant = "tn-a"
	return deadletter.EraseAcross(s.t.Context(), by(alice), erasure, s.producer.Registry, s.consumer.Registry)
}

// whole returns the IDs of the events that the outbox still has the content of.
func (s *shop) whole() []string {
	return pgtest.Column[string](s.t, s.producer.Pool, `SELECT event_id FROM `+s.producer.Schema+`.events WHERE data <> '' ORDER BY position`)
}

// refusal requires that an erasure is refused and changes nothing, and returns what stood in its way.
func (s *shop) refusal(erasure deadletter.Erasure) (reasons []string) {
	s.t.Helper()
	before, tombstones := s.whole(), s.consumer.Count("tombstones")
	erasure.Wait = briefly
	var refused *deadletter.UnappliedError
	require.ErrorAs(s.t, errorOf(s.erase(erasure)), &refused)
	require.Equal(s.t, before, s.whole())
	require.Equal(s.t, tombstones, s.consumer.Count("tombstones"))
	for _, event := range refused.Events {
		reasons = append(reasons, event.String())
	}
	return reasons
}

func failOn(data string) func(context.Context, string) error {
	return func(_ context.Context, got string) error {
		if got == data {
			return inbox.Permanent(errors.New("cannot take " + got))
		}
		return nil
	}
}

func TestErasingACustomerSparesTheOrderWithHerID(t *testing.T) {
	s := newShop(t)
	s.flow(draft(customerChanged, "42", "created"))
	s.append(draft(orderPaid, "42", "paid1"), draft(orderPaid, "42", "paid2"))

	var ambiguous *deadletter.AmbiguousError
	require.ErrorAs(t, errorOf(s.erase(deadletter.Erasure{Aggregate: "42", DropUnapplied: true})), &ambiguous)
	assert.Equal(t, []envelope.Stream{
		{Source: "shop", Topic: "customers", Tenant: "tn-a", Aggregate: "42"}, {Source: "shop", Topic: "payments", Tenant: "tn-a", Aggregate: "42"},
	}, ambiguous.Streams)
	assert.Equal(t, []string{"created", "paid1", "paid2"}, s.whole())

	must(s.erase(deadletter.Erasure{Aggregate: "42", Topic: "customers", DropUnapplied: true}))(t)
	s.flow()
	assert.Equal(t, []string{"created", "paid1", "paid2"}, s.consumer.Effects())
	assert.Equal(t, []string{"paid1", "paid2"}, s.whole())

	must(s.erase(deadletter.Erasure{Aggregate: "42", AllStreams: true}))(t)
	assert.Empty(t, s.whole())
}

func TestErasingTheOnlyKnownStreamSparesAnotherThatIsOnItsWay(t *testing.T) {
	s := newShop(t)
	s.flow(draft(customerChanged, "42", "created"))
	s.append(draft(orderPaid, "42", "paid"))
	erased := must(s.consumer.Registry.Erase(t.Context(), by(alice), deadletter.Erasure{Tenant: "tn-a", Aggregate: "42", DropUnapplied: true}))(t)
	assert.Equal(t, "shop/customers", erased.Source+"/"+erased.Topic)
	s.flow()
	assert.Equal(t, []string{"created", "paid"}, s.consumer.Effects())
}

func TestErasureNamesASource(t *testing.T) {
	s := newShop(t)
	s.consumer.Quarantine("tn-a", "42") // of order-service
	s.flow(draft(customerChanged, "42", "created"))
	var ambiguous *deadletter.AmbiguousError
	require.ErrorAs(t, errorOf(s.erase(deadletter.Erasure{Aggregate: "42"})), &ambiguous)
	must(s.erase(deadletter.Erasure{Aggregate: "42", Source: "shop"}))(t)
	assert.Empty(t, s.whole())
	assert.Equal(t, 1, s.consumer.Count("parked WHERE body IS NOT NULL AND request IS NULL"))
}

func TestADeletionEventArrivesBeforeItIsErased(t *testing.T) {
	s := newShop(t)
	s.flow(draft(customerChanged, "42", "created"))
	s.append(draft(customerChanged, "42", "deleted"))
	her := deadletter.Erasure{Aggregate: "42"}
	const stream = " of shop/customers/tn-a/42 "

	assert.Equal(t, []string{"event deleted" + stream + "is not yet published"}, s.refusal(her))
	s.publish()
	assert.Equal(t, []string{"event #2" + stream + "is not yet applied by billing"}, s.refusal(her))
	s.onEvent = failOn("deleted")
	s.deliver(s.inbox)
	assert.Equal(t, []string{"event deleted" + stream + "is quarantined at billing as PERMANENT_FAILURE"}, s.refusal(her))
	assert.Equal(t, 3, s.producer.Count("audit WHERE action = 'erase' AND outcome = 'refused'"))
	assert.Zero(t, s.producer.Count("audit WHERE action = 'erase' AND outcome <> 'refused'"))

	s.onEvent = nil
	must(s.consumer.Registry.Replay(t.Context(), by(alice), s.consumer.LetterID("deleted")))(t)
	s.deliver(s.inbox)
	erased := must(s.erase(her))(t)
	assert.Equal(t, []counts{{Events: 2}, {Letters: 1}}, []counts{countsOf(erased[0]), countsOf(erased[1])})
	assert.Empty(t, append(holders(t, s.consumer, "cannot take"), s.whole()...))

	// Nor does a consumer that reads the broker from its start bring her back.
	s.deliver(s.join("late"))
	assert.Equal(t, []string{"created", "deleted"}, s.consumer.Effects())
}

func TestErasureWaitsForAnUnsequencedEvent(t *testing.T) {
	s := newShop(t)
	s.append(draft(pageViewed, "42", "seen"), draft(pageViewed, "42", "junk"))
	s.publish()
	assert.Len(t, s.refusal(deadletter.Erasure{Aggregate: "42"}), 2)
	s.onEvent = failOn("junk")
	s.deliver(s.inbox)
	assert.Len(t, s.refusal(deadletter.Erasure{Aggregate: "42"}), 1)
	must(s.consumer.Registry.Waive(t.Context(), by(alice), s.consumer.LetterID("junk")))(t)
	must(s.erase(deadletter.Erasure{Aggregate: "42"}))(t)
	assert.Empty(t, s.whole())
	assert.Zero(t, s.consumer.Count("parked WHERE body IS NOT NULL"))
}

func TestErasureWaitsForEventsThatTheOutboxHasPruned(t *testing.T) {
	s := newShop(t)
	s.append(draft(customerChanged, "42", "deleted"))
	s.publish()
	pgtest.Exec(t, s.producer.Pool, `DELETE FROM `+s.producer.Schema+`.events`)
	assert.Len(t, s.refusal(deadletter.Erasure{Aggregate: "42"}), 1)
}

func TestWithNoBrokerTheProducerKeepsWhatALateConsumerHasYetToRead(t *testing.T) {
	s, ctx := newShop(t), t.Context()
	feed := func(consumers ...*inbox.Consumer) error {
		config := outbox.RelayConfig{Schema: s.producer.Schema, Logger: quiet}
		return must(outbox.NewRelay(s.producer.Pool, inbox.NewDirect(consumers...), config))(t).Drain(ctx)
	}
	s.append(draft(customerChanged, "42", "deleted"))
	require.NoError(t, feed(s.inbox))
	late := s.join("late")
	require.NoError(t, feed(s.inbox, late))
	// This is where it stood when it had registered, and had read nothing.
	pgtest.Exec(t, s.producer.Pool, `
		UPDATE `+s.producer.Schema+`.bookmarks SET pending = '{[1,)}'
		WHERE subscription IN (SELECT id FROM `+s.producer.Schema+`.subscriptions WHERE consumer = 'late')`)

	her := deadletter.Erasure{Tenant: "tn-a", Aggregate: "42", Wait: briefly}
	var refused *deadletter.UnappliedError
	require.ErrorAs(t, errorOf(s.producer.Registry.Erase(ctx, by(alice), her)), &refused)
	require.Len(t, refused.Events, 1)
	assert.Equal(t, "event deleted of shop/customers/tn-a/42 is not yet applied by late", refused.Events[0].String())

	require.NoError(t, feed(s.inbox, late))
	must(s.producer.Registry.Erase(ctx, by(alice), her))(t)
	assert.Empty(t, s.whole())
	require.NoError(t, errors.Join(s.inbox.Drain(ctx), late.Drain(ctx)))
	assert.Equal(t, []string{"deleted", "deleted"}, s.consumer.Effects())
}

func TestABusyTenantCanBeErased(t *testing.T) {
	t.Parallel()
	s := lettertest.New(t)
	s.RunRelay()
	s.RunConsumer()
	s.AwaitCount(1, "consumers")
	s.Append("tn-a", "ord-0", order{})
	done := make(chan error, 1)
	var erased deadletter.Erased
	go func() {
		var err error
		erased, err = s.Registry.Erase(t.Context(), by(alice), deadletter.Erasure{Tenant: "tn-a", Wait: pgtest.Patience})
		done <- err
	}()
	appended := 1
	for ; len(done) == 0; appended++ {
		s.Append("tn-a", fmt.Sprint("ord-", appended%5), order{})
	}
	require.NoError(t, <-done)
	s.AwaitCount(appended, "effects")
	assert.Positive(t, erased.Events)
	assert.Zero(t, s.Count("events WHERE erased <> (appended_at <= '"+erased.CutOff.Format(time.RFC3339Nano)+"')"))
}

func TestEveryDatabaseAndEveryRepeatUseOneCutOff(t *testing.T) {
	s, ctx := newShop(t), t.Context()
	s.append(draft(customerChanged, "42", "old"))
	s.publish()
	her := deadletter.Erasure{Tenant: "tn-a", Aggregate: "42", DropUnapplied: true}
	first := must(s.producer.Registry.Erase(ctx, by(alice), her))(t)
	s.append(draft(customerChanged, "42", "back"))

	her.ID = first.ID
	assert.ErrorIs(t, errorOf(s.consumer.Registry.Erase(ctx, by(alice), her)), deadletter.ErrInvalid, "it cannot know which stream was meant")
	assert.Equal(t, first.CutOff, must(s.producer.Registry.Erase(ctx, by(alice), her))(t).CutOff)
	her.Source, her.Topic = first.Source, first.Topic
	assert.Equal(t, first.CutOff, must(s.consumer.Registry.Erase(ctx, by(alice), her))(t).CutOff)
	s.flow()
	assert.Equal(t, []string{"back"}, s.consumer.Effects())
	assert.Equal(t, []string{"back"}, s.whole())
	assert.Equal(t, 1, s.consumer.Count("audit WHERE outcome = 'done' AND subject LIKE '%"+first.ID+"%'"))

	for _, wrong := range []deadletter.Erasure{{ID: first.ID}, {ID: "request 4711", Aggregate: "42"}, {ID: "3" + first.ID[1:], Aggregate: "42"}} {
		assert.ErrorIs(t, errorOf(s.erase(wrong)), deadletter.ErrInvalid)
	}
	second := must(s.erase(deadletter.Erasure{Aggregate: "42"}))(t)
	assert.NotEqual(t, first.ID, second[0].ID)
	assert.Equal(t, second[0].CutOff, second[1].CutOff)
	assert.Empty(t, s.whole())
}

func TestAConsumerErasedByItselfAppliesWhatItHasNeverSeen(t *testing.T) {
	s := newShop(t)
	s.flow(draft(customerChanged, "42", "created"), draft(pageViewed, "43", "seen"))
	s.append(draft(customerChanged, "42", "deleted"), draft(pageViewed, "43", "unseen"))
	for _, aggregate := range []string{"42", "43", ""} {
		must(s.consumer.Registry.Erase(t.Context(), by(alice), deadletter.Erasure{Tenant: "tn-a", Aggregate: aggregate}))(t)
	}
	s.flow()
	assert.Equal(t, []string{"created", "seen", "deleted", "unseen"}, s.consumer.Effects())
}

func TestACopyThatOutlivesItsReceiptIsNotStoredAgain(t *testing.T) {
	s := newShop(t)
	s.flow(draft(pageViewed, "42", "seen"), draft(pageViewed, "43", "kept"))
	must(s.consumer.Registry.Erase(t.Context(), by(alice), deadletter.Erasure{Tenant: "tn-a", Aggregate: "42"}))(t)
	pgtest.Exec(t, s.consumer.Pool, `UPDATE `+s.consumer.Schema+`.consumers SET keep_receipts = '1 microsecond'`)
	admin := must(inbox.NewAdmin(s.consumer.Pool, deadletter.Config{Schema: s.consumer.Schema, Authorizer: lettertest.Authorize}))(t)
	require.EqualValues(t, 2, must(admin.Prune(t.Context(), by(operator), inbox.PruneRequest{}))(t).Receipts)
	s.flow()
	assert.Equal(t, []string{"kept"}, pgtest.Column[string](t, s.consumer.Pool, `SELECT event_id FROM `+s.consumer.Schema+`.parked WHERE body IS NOT NULL`))
	assert.Len(t, s.consumer.Effects(), 2)
}

func TestErasureWaitsOutAnOpenAppend(t *testing.T) {
	s, ctx := newShop(t), t.Context()
	open := s.begin(draft(customerChanged, "42", "created"))
	err := errorOf(s.erase(deadletter.Erasure{Aggregate: "42", Wait: briefly}))
	require.ErrorContains(t, err, fmt.Sprintf("process %d ", pgtest.Value[int](t, open, `SELECT pg_backend_pid()`)))

	watched := pgtest.Pool(t)
	registry := must(deadletter.NewRegistry(watched, deadletter.Config{Schema: s.producer.Schema, Authorizer: lettertest.Authorize}))(t)
	done := make(chan error, 1)
	go func() {
		done <- errorOf(registry.Erase(ctx, by(alice), deadletter.Erasure{Tenant: "tn-a", Aggregate: "42", DropUnapplied: true, Wait: pgtest.Patience}))
	}()
	// Its first few statements come before it asks who has appended, so it is now asking again.
	pgtest.Eventually(t, func() bool { return watched.Stat().AcquireCount() > 10 })
	require.NoError(t, open.Commit(ctx))
	require.NoError(t, <-done)
	s.publish()
	assert.Empty(t, s.whole())
	assert.Empty(t, s.producer.Bus.Messages("customers")[0].Body)
}

func TestErasureOfWhatNeverExistedSaysSo(t *testing.T) {
	s := newShop(t)
	s.flow(draft(customerChanged, "42", "created"), draft(pageViewed, "42", "seen"))
	for _, erasure := range []deadletter.Erasure{{Aggregate: "24"}, {Aggregate: "24", DryRun: true}, {Topic: "custmers"}, {Aggregate: "42", Source: "shp"}} {
		assert.ErrorIs(t, errorOf(s.erase(erasure)), deadletter.ErrNothingToErase)
	}
	assert.ErrorIs(t, errorOf(s.consumer.Registry.Erase(t.Context(), by(bob), deadletter.Erasure{Tenant: "tn-b"})), deadletter.ErrNothingToErase)
	for _, db := range []*lettertest.Service{s.producer, s.consumer} {
		assert.Zero(t, db.Count("audit WHERE outcome <> 'refused'")+db.Count("tombstones"))
	}
}

func TestErasureNeedsAuthorityInEveryDatabase(t *testing.T) {
	s := newShop(t)
	s.flow(draft(customerChanged, "42", "created"))
	s.consumer.Registry = must(deadletter.NewRegistry(s.consumer.Pool, deadletter.Config{Schema: s.consumer.Schema}))(t)
	assert.ErrorIs(t, errorOf(s.erase(deadletter.Erasure{})), deadletter.ErrDenied)
	assert.Len(t, s.whole(), 1)
}

func TestErasureInsideATransactionalHandlerFailsAtOnce(t *testing.T) {
	s := newShop(t)
	erase := func(ctx context.Context) error {
		return errorOf(s.consumer.Registry.Erase(ctx, by(alice), deadletter.Erasure{Tenant: "tn-a"}))
	}
	var inside error
	var later func() error
	s.onEvent = func(ctx context.Context, _ string) error {
		inside, later = erase(ctx), func() error { return erase(context.WithoutCancel(ctx)) }
		return nil
	}
	s.flow(draft(customerChanged, "42", "deleted"))
	assert.ErrorIs(t, inside, deadletter.ErrInvalid)
	assert.ErrorContains(t, inside, "inside a transactional handler")
	assert.NoError(t, later(), "the handler has returned")
}

func TestErasureRefusesTablesThatAreOutOfDate(t *testing.T) {
	for _, component := range []string{"deadletter", "outbox", "inbox"} {
		t.Run(component, func(t *testing.T) {
			s := newShop(t)
			s.flow(draft(customerChanged, "42", "created"))
			pgtest.Exec(t, s.producer.Pool, `DELETE FROM `+s.producer.Schema+`.migrations WHERE component = $1::text AND version > 1`, component)
			assert.ErrorIs(t, errorOf(s.erase(deadletter.Erasure{})), deadletter.ErrNotMigrated)
			assert.Len(t, s.whole(), 1)
		})
	}
}

func TestErasureWaitsForANewTopicThoughAnOldReplicaHasRestarted(t *testing.T) {
	s := newShop(t)
	s.joinFor("mailer", orderPaid)
	next := s.join("mailer")
	s.flow(draft(customerChanged, "42", "created"))
	s.deliver(next)
	s.flow(draft(customerChanged, "42", "deleted"))

	s.joinFor("mailer", orderPaid)
	her := deadletter.Erasure{Aggregate: "42"}
	assert.Equal(t, []string{"event #2 of shop/customers/tn-a/42 is not yet applied by mailer"}, s.refusal(her))

	// A topic that was given up long ago is not waited for.
	pgtest.Exec(t, s.consumer.Pool, `UPDATE `+s.consumer.Schema+`.consumers SET keep_receipts = '1 microsecond'`)
	must(s.erase(her))(t)
	assert.Empty(t, s.whole())
}

func TestErasureDoesNotTakeANewTopicsHistoryForForgotten(t *testing.T) {
	s := newShop(t)
	s.joinFor("mailer", orderPaid)
	closing := draft(customerChanged, "42", "deleted")
	closing.ClosesStream = true
	s.flow(closing, draft(pageViewed, "42", "seen"))
	pgtest.Exec(t, s.consumer.Pool, `UPDATE `+s.consumer.Schema+`.consumers SET pruned_through = now() WHERE name = 'mailer'`)

	next := s.join("mailer")
	her := deadletter.Erasure{Aggregate: "42", AllStreams: true}
	assert.Len(t, s.refusal(her), 2)
	s.deliver(next)
	must(s.erase(her))(t)
	assert.Equal(t, []string{"deleted", "seen", "deleted", "seen"}, s.consumer.Effects())
}
