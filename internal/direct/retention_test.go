package direct_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

func TestRetentionWaitsForAConsumerThatIsBehindUntilItIsDropped(t *testing.T) {
	s := newService(t)
	s.append(orders, 30)
	s.drain(s.consumer("ledger", orders), s.consumer("retired", orders))
	s.start(s.consumer("ledger", orders))
	s.append(orders, 20)
	s.awaitEffects("ledger", 50)
	pgtest.Eventually(t, func() bool { return s.status().Subscribers[0].OldestUnreadAt.IsZero() })

	assert.Equal(t, 20, s.prune())
	subscribers := s.status().Subscribers
	require.Len(t, subscribers, 2)
	oldest := pgtest.Value[time.Time](t, s.pool, s.sql(`SELECT min(appended_at) FROM $.events`)).UTC()
	assert.Equal(t, []outbox.Subscriber{
		{Consumer: "ledger", Inbox: subscribers[0].Inbox, Topics: []string{"orders"}, Live: true},
		{Consumer: "retired", Inbox: subscribers[0].Inbox, Topics: []string{"orders"}, OldestUnreadAt: oldest},
	}, subscribers)

	assert.ErrorContains(t, s.admin.Drop(t.Context(), ops, "ledger"), "still reading")
	assert.ErrorIs(t, s.admin.Drop(t.Context(), ops, "mistyped"), outbox.ErrNoSubscriber)
	assert.ErrorContains(t, s.admin.Drop(t.Context(), deadletter.Decision{Actor: "ops"}, "retired"), "reason")
	require.NoError(t, s.admin.Drop(t.Context(), ops, "retired"))
	assert.Equal(t, 1, s.count(`$.audit WHERE action = 'drop'`))
	s.awaitPublished()
	assert.Zero(t, s.prune())
}

func TestRetentionKeepsTheHistoryThatANewConsumerHasYetToRead(t *testing.T) {
	s := newService(t)
	for _, k := range []kind{bills, orders} {
		s.append(k, 30)
		s.drain(s.consumer("ledger", orders, bills))
	}
	s.subscribeWithoutReading("mailer", orders)

	assert.Equal(t, 30, s.prune(), "only its own topic is kept")
	_, err := s.admin.Prune(t.Context(), ops, outbox.PruneRequest{OlderThan: time.Microsecond, ByAgeAlone: true})
	assert.ErrorContains(t, err, "a consumer reads this outbox")
	s.drain(s.consumer("mailer", orders))
	s.awaitEffects("mailer", 30)
	assert.Zero(t, s.prune())
}

func TestADatabaseThatIsRenamedKeepsItsConsumersBookmarks(t *testing.T) {
	t.Parallel()
	dsn := pgtest.Database(t)
	s := withOutbox(openDatabase(t, pgtest.Connect(t, dsn), "waybill"))
	s.append(orders, 30)
	s.drain(s.consumer("ledger", orders))
	s.pool.Close()

	name, server := s.pool.Config().ConnConfig.Database, pgtest.Pool(t)
	pgtest.Exec(t, server, `ALTER DATABASE `+name+` RENAME TO `+name+`_2`)
	t.Cleanup(func() { pgtest.Exec(t, server, `ALTER DATABASE `+name+`_2 RENAME TO `+name) })
	s = withOutbox(openDatabase(t, pgtest.Connect(t, pgtest.WithDatabase(dsn, name+"_2")), "waybill"))
	s.append(orders, 30)
	s.drain(s.consumer("ledger", orders))
	assert.Len(t, s.status().Subscribers, 1)
	assert.Zero(t, s.prune())
}
