package direct_test

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

func TestANewConsumerGetsEveryEventWhileAnOldReplicaHasTheRelaysLease(t *testing.T) {
	s := newService(t)
	s.start(s.consumer("ledger", orders))
	s.append(orders, 30)
	s.awaitPublished()

	s.start(s.consumer("ledger", orders), s.consumer("mailer", orders))
	s.append(orders, 30)
	s.awaitEffects("mailer", 60)
	s.awaitEffects("ledger", 60)
	s.awaitPublished()
}

func TestANewTopicIsReadFromItsOldestEventWhileAnOldReplicaRuns(t *testing.T) {
	s := newService(t)
	old := s.start(s.consumer("ledger", orders), s.consumer("billing", bills))
	s.append(bills, 30)
	s.append(orders, 30)
	s.awaitPublished()

	s.start(s.consumer("ledger", orders, bills))
	s.append(bills, 30)
	s.awaitEffects("ledger", 90)
	old.stop()
	s.append(orders, 30)
	s.append(bills, 30)
	s.awaitEffects("ledger", 150)
}

func TestARollbackLosesNothingForTheConsumerThatItTookAway(t *testing.T) {
	s := newService(t)
	next := s.start(s.consumer("ledger", orders), s.consumer("mailer", orders))
	s.append(orders, 30)
	s.awaitEffects("mailer", 30)
	s.awaitPublished()
	next.stop()

	s.start(s.consumer("ledger", orders))
	s.append(orders, 30)
	s.awaitEffects("ledger", 60)
	assert.Equal(t, 30, s.prune())

	s.start(s.consumer("ledger", orders), s.consumer("mailer", orders))
	s.awaitEffects("mailer", 60)
}

func TestATopicThatARollbackTookAwayHoldsNothingUpAndGoesOnWhenItIsBack(t *testing.T) {
	s := newService(t)
	s.append(bills, 30)
	s.drain(s.consumer("ledger", orders, bills), s.consumer("billing", bills))
	s.exec(`UPDATE $.bookmarks SET expires_at = now() - interval '1 hour'`)

	s.start(s.consumer("ledger", orders), s.consumer("billing", bills))
	s.append(bills, 30)
	s.awaitPublished()

	s.start(s.consumer("ledger", orders, bills))
	s.awaitEffects("ledger", 60)
}

func TestTwoProgramsWithDifferentListsEachGetEveryEvent(t *testing.T) {
	s, elsewhere := newService(t), newDatabase(t)
	first := s.start(s.consumer("ledger", orders))
	s.awaitPublished()
	s.start(elsewhere.consumer("mailer", orders, bills))
	for range 2 {
		s.append(orders, 30)
		s.append(bills, 30)
		s.awaitPublished()
		first.stopRelay()
	}
	s.awaitEffects("ledger", 60)
	elsewhere.awaitEffects("mailer", 120)
}

func TestEventsThatNobodyHandlesWaitAsLettersUntilAConsumerComes(t *testing.T) {
	s := newService(t)
	s.start(s.consumer("ledger", orders))
	s.append(bills, 30)
	s.await(30, `$.parked WHERE owner = 'relay'`)
	assert.NotZero(t, s.count(`$.parked WHERE history::text LIKE '%no consumer handles topic%'`))

	s.start(s.consumer("billing", bills))
	s.awaitEffects("billing", 30)
	s.awaitPublished()
}

// startCounting is start for one consumer. It adds the messages that the consumer is given to a count.
func (s *service) startCounting(given *atomic.Int64, c *inbox.Consumer) replica {
	direct := inbox.NewDirect(c)
	return s.startOn(direct, watched{direct, func(_ context.Context, batch []bus.Message) error {
		given.Add(int64(len(batch)))
		return nil
	}}, c)
}

func TestAConsumerThatARelayHasFedGoesOnFromWhereItIs(t *testing.T) {
	s := newService(t)
	// A relay whose publisher wraps the bus stores events as the first version did, and keeps no bookmark.
	c := s.consumer("ledger", orders)
	feed := func() {
		s.append(orders, 30)
		require.NoError(t, s.relay(struct{ bus.Publisher }{inbox.NewDirect(c)}).Drain(t.Context()))
	}
	feed()
	require.NoError(t, c.Drain(t.Context()))
	feed() // These are stored and not applied.
	s.append(orders, 30)

	var given atomic.Int64
	s.startCounting(&given, s.consumer("ledger", orders))
	s.awaitEffects("ledger", 90)
	s.awaitPublished()
	assert.EqualValues(t, 30, given.Load())
}

func TestLeavingABrokerDeliversWhatOnePartitionStillHeld(t *testing.T) {
	s, broker := newService(t), membus.New()
	s.commit(draft(orders, "tn-a", "held"))
	s.append(orders, 600)
	require.NoError(t, s.relay(broker).Drain(t.Context()))
	_, err := s.consumer("ledger", orders).Apply(t.Context(), broker.Messages("orders")[1:]...)
	require.NoError(t, err)

	s.start(s.consumer("ledger", orders))
	s.awaitEffects("ledger", 601)
}

func TestMovingToABrokerInARollingDeployLosesNothing(t *testing.T) {
	s, broker := newService(t), membus.New()
	old := s.start(s.consumer("ledger", orders), s.consumer("mailer", orders))
	s.append(orders, 30)
	s.awaitPublished()
	old.stop()

	// The mailer lacks these, since the old build's next replica does not have it.
	old = s.start(s.consumer("ledger", orders))
	s.append(orders, 30)
	s.awaitEffects("ledger", 60)
	s.startOn(broker, broker, s.consumer("ledger", orders), s.consumer("mailer", orders))
	s.append(orders, 30)
	old.stopRelay()
	s.append(orders, 30)
	old.stop()
	s.append(orders, 30)

	s.awaitEffects("ledger", 150)
	s.awaitEffects("mailer", 150)
	s.awaitPublished()
	assert.Empty(t, s.status().Subscribers)
	assert.Zero(t, s.prune(), "retention waits for nobody once a broker has the events")
}

func TestMovingToABrokerSendsTheHistoryThatANewConsumerHadNotRead(t *testing.T) {
	s, broker := newService(t), membus.New()
	s.append(orders, 30)
	s.drain(s.consumer("ledger", orders))
	s.subscribeWithoutReading("mailer", orders)

	s.startOn(broker, broker, s.consumer("ledger", orders), s.consumer("mailer", orders))
	s.awaitEffects("mailer", 30)
	s.awaitEffects("ledger", 30)
}

func TestMovingToABrokerSendsWhatTheFirstVersionsRelayPassed(t *testing.T) {
	s, broker := newService(t), membus.New()
	s.append(orders, 30)
	// A relay whose publisher wraps the bus stores events as the first version did.
	require.NoError(t, s.relay(struct{ bus.Publisher }{inbox.NewDirect(s.consumer("ledger", orders))}).Drain(t.Context()))
	s.subscribeWithNoRelayRunning("mailer", orders)

	require.NoError(t, s.relay(broker).Drain(t.Context()))
	s.run(broker, s.consumer("mailer", orders))
	require.Len(t, broker.Messages("orders"), 30)
	s.awaitEffects("mailer", 30)
}

func TestAConsumerThatLeavesABrokerHasNothingSentThereAgain(t *testing.T) {
	s, broker := newService(t), membus.New()
	s.append(orders, 30)
	require.NoError(t, s.relay(broker).Drain(t.Context()))
	s.subscribeWithNoRelayRunning("ledger", orders)

	require.NoError(t, s.relay(broker).Drain(t.Context()))
	assert.Len(t, broker.Messages("orders"), 30)
}

// subscribeWithNoRelayRunning is a deploy that is rolled back before its consumer
// has taken an event, or its relay has had the lease.
func (s *service) subscribeWithNoRelayRunning(name string, k kind) {
	c := s.consumer(name, k)
	direct := inbox.NewDirect(c)
	s.relay(direct)
	defer s.run(watched{direct, func(context.Context, []bus.Message) error { return errors.New("not yet") }}, c)()
	s.await(1, `$.subscriptions WHERE consumer = $1::text AND inbox <> ''`, name)
}

func TestMovingToABrokerSendsWhatWasKeptPastTheReplayWindow(t *testing.T) {
	s, broker := newService(t), membus.New()
	s.append(orders, 30)
	s.drain(s.consumer("ledger", orders))
	s.subscribeWithoutReading("mailer", orders)
	s.exec(`UPDATE $.publications SET recorded_at = recorded_at - interval '8 days'`)
	require.Equal(t, 30, s.prune())

	// Retention runs before the broker has taken anything.
	stop := pgtest.Go(t, s.relay(missingTopics{}).Run)
	s.await(1, `$.republishes`)
	_, err := s.admin.Prune(t.Context(), ops, outbox.PruneRequest{})
	require.NoError(t, err)
	stop()
	require.Equal(t, 30, s.count(`$.events`))

	s.startOn(broker, broker, s.consumer("mailer", orders))
	s.awaitEffects("mailer", 30)
	pgtest.Eventually(t, func() bool { return s.prune() == 0 })
}

// missingTopics is a broker whose topics have yet to be made.
type missingTopics struct{}

func (missingTopics) Publish(_ context.Context, messages []bus.Message) []bus.Result {
	return slices.Repeat([]bus.Result{{Err: errors.New("no such topic")}}, len(messages))
}

// subscribeWithoutReading runs a relay for a moment, with a consumer whose database is down.
func (s *service) subscribeWithoutReading(name string, k kind) {
	proxy := pgtest.NewProxy(s.t)
	proxy.Refuse()
	defer pgtest.Go(s.t, s.relay(inbox.NewDirect(s.through(proxy.Route).consumer(name, k))).Run)()
	s.await(1, `$.subscriptions WHERE consumer = $1::text AND route = 'direct'`, name)
}

func TestGoingBackFromABrokerDeliversWhatWasLeftInIt(t *testing.T) {
	s := newService(t)
	s.append(orders, 30)
	s.drain(s.consumer("ledger", orders))
	s.append(orders, 30)
	require.NoError(t, s.relay(membus.New()).Drain(t.Context()))

	s.start(s.consumer("ledger", orders))
	s.awaitEffects("ledger", 60)
}

func TestARelayServesAConsumerThatRunsInAProcessWithNoRelay(t *testing.T) {
	s := newService(t)
	s.config.LeaseDuration = time.Second
	worker := s.consumer("ledger", orders)
	s.run(inbox.NewDirect(worker), worker)
	pgtest.Go(t, s.relay(inbox.NewDirect(s.consumer("ledger", orders))).Run)
	s.append(orders, 30)
	s.awaitEffects("ledger", 30)

	// A replica that has both takes the reading over.
	var given atomic.Int64
	s.startCounting(&given, s.consumer("ledger", orders))
	s.await(1, `$.bookmarks WHERE NOT stores_only`)
	s.append(orders, 30)
	s.awaitEffects("ledger", 60)
	pgtest.Eventually(t, func() bool { return given.Load() >= 30 })
}

func TestTwoConsumersOfOneNameAndDatabaseAreRefused(t *testing.T) {
	s := newService(t)
	const refusal = `two consumers of one database have the same name, "ledger"`
	c := s.consumer("ledger", orders)
	direct := inbox.NewDirect(c, s.through().consumer("ledger", orders))
	_, err := outbox.NewRelay(s.pool, direct, s.config)
	assert.ErrorContains(t, err, refusal)
	assert.ErrorContains(t, c.Run(t.Context(), direct), refusal)
	assert.ErrorContains(t, direct.Publish(t.Context(), []bus.Message{{Topic: "orders"}})[0].Err, refusal)

	// Only the database can tell that two addresses lead to it.
	otherPort := func(config *pgxpool.Config) { config.ConnConfig.Port++ }
	direct = inbox.NewDirect(c, s.through(pgtest.NewProxy(t).Route, otherPort).consumer("ledger", orders))
	assert.ErrorContains(t, s.relay(direct).Run(t.Context()), refusal)
	assert.ErrorContains(t, s.relay(direct).Drain(t.Context()), refusal)
}

func TestConsumersOfOneNameOnTwoDatabasesEachGetEveryEvent(t *testing.T) {
	s, elsewhere := newService(t), newDatabase(t)
	s.start(s.consumer("ledger", orders), elsewhere.consumer("ledger", orders))
	s.append(orders, 30)
	s.awaitEffects("ledger", 30)
	elsewhere.awaitEffects("ledger", 30)
}

func TestAConsumerThatWasLeftOutCannotTakeANamesakesEvents(t *testing.T) {
	s := newService(t)
	direct := inbox.NewDirect(s.consumer("ledger", orders))
	s.relay(direct)
	assert.ErrorContains(t, newDatabase(t).consumer("ledger", orders).Run(t.Context(), direct), "pass it to inbox.NewDirect")
}
