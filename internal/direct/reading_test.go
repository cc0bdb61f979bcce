package direct_test

import (
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

func TestAConsumerWhoseDatabaseIsDownDelaysNoOther(t *testing.T) {
	for name, goDown := range map[string]func(*pgtest.Proxy){
		"refusing": func(p *pgtest.Proxy) { p.Refuse(); p.Cut() },
		"silent":   (*pgtest.Proxy).Silence,
	} {
		t.Run(name, func(t *testing.T) {
			s, elsewhere, proxy := newService(t), newDatabase(t), pgtest.NewProxy(t)
			far := elsewhere.through(proxy.Route)
			consumers := []*inbox.Consumer{
				s.consumer("ledger", orders), s.consumer("billing", bills), far.consumer("mailer", orders), far.consumer("latecomer", orders),
			}
			direct := inbox.NewDirect(consumers...)
			s.run(direct, consumers[:3]...)
			relay := s.relay(direct)
			s.append(orders, 30)
			elsewhere.awaitEffects("mailer", 30)

			// One consumer loses its database as it runs, and another starts without.
			goDown(proxy)
			defer proxy.Restore()
			s.run(direct, consumers[3])
			pgtest.Go(t, relay.Run)
			for round := 1; round <= 3; round++ {
				s.append(orders, 30)
				s.append(bills, 30)
				s.awaitEffects("ledger", 30+30*round)
				s.awaitEffects("billing", 30*round)
			}
			proxy.Restore()
			elsewhere.awaitEffects("mailer", 120)
			elsewhere.awaitEffects("latecomer", 120)
			s.awaitPublished()
		})
	}
}

func TestDrainFeedsTheOthersAndNamesAConsumerWhoseDatabaseIsDown(t *testing.T) {
	s, proxy := newService(t), pgtest.NewProxy(t)
	proxy.Refuse()
	ledger := s.consumer("ledger", orders)
	s.append(orders, 30)
	err := s.relay(inbox.NewDirect(s.through(proxy.Route).consumer("mailer", orders), ledger)).Drain(t.Context())
	assert.ErrorIs(t, err, bus.ErrBrokerDown)
	assert.ErrorContains(t, err, `consumer "mailer"`)
	require.NoError(t, ledger.Drain(t.Context()))
	s.awaitEffects("ledger", 30)
}

func TestAnEventThatCommitsLateIsNotSkipped(t *testing.T) {
	s := newService(t)
	first := s.start(s.consumer("ledger", orders))
	slow := s.begin(draft(orders, "tn-a", "slow"))
	require.NoError(t, s.begin(draft(orders, "tn-a", "gone")).Rollback(t.Context()))
	s.append(orders, 30)
	s.awaitPublished()
	first.stop()

	s.start(s.consumer("ledger", orders), s.consumer("mailer", orders))
	s.awaitEffects("mailer", 30)
	require.NoError(t, slow.Commit(t.Context()))
	s.awaitEffects("ledger", 31)
	s.awaitEffects("mailer", 31)
	// The position that was rolled back is retired everywhere.
	s.await(3, `(SELECT pending FROM $.bookmarks UNION ALL SELECT pending FROM $.checkpoint) AS sets WHERE pending = '{[33,)}'`)
}

func TestThreeReplicasHandEachEventOfABacklogOverOnce(t *testing.T) {
	s := newService(t)
	var given atomic.Int64
	s.config.LeaseDuration = time.Hour
	for range 3 {
		s.startCounting(&given, s.through().consumer("ledger", orders))
	}
	s.append(orders, 3000)
	s.awaitEffects("ledger", 3000)
	s.awaitPublished()
	assert.EqualValues(t, 3000, given.Load())
}

func TestAReplicaTakesOverFromOneThatWasCutOff(t *testing.T) {
	s, proxy := newService(t), pgtest.NewProxy(t)
	s.config.LeaseDuration = time.Second
	cutOff := *s
	cutOff.database = s.through(proxy.Route)
	cutOff.start(s.consumer("ledger", orders))
	s.append(orders, 30)
	s.awaitEffects("ledger", 30)

	s.start(s.consumer("ledger", orders))
	proxy.Refuse()
	proxy.Cut()
	s.append(orders, 30)
	s.awaitEffects("ledger", 60)
}

func TestAReaderDoesNotWaitForItsOwnLeaseAfterTheServerRestarts(t *testing.T) {
	s := newService(t)
	s.config.LeaseDuration = time.Hour
	s.start(s.consumer("ledger", orders))
	s.append(orders, 30)
	s.awaitPublished()
	s.exec(`DELETE FROM $.boot`) // as crash recovery does
	s.append(orders, 30)
	s.awaitEffects("ledger", 60)
}

func TestARepublishReachesARestoredConsumerWhileAnotherIsDown(t *testing.T) {
	s := newService(t)
	s.append(orders, 30)
	s.drain(s.consumer("ledger", orders), s.consumer("mailer", orders))
	s.append(orders, 30)
	s.drain(s.consumer("ledger", orders))
	s.exec(`DELETE FROM $.effects; DELETE FROM $.receipts; DELETE FROM $.positions`)

	s.start(s.consumer("ledger", orders))
	assert.EqualValues(t, 60, s.republish().Events)
	s.awaitEffects("ledger", 60)
}

// choosy is a codec that cannot encode the event "bad".
type choosy struct{ envelope.CloudEvents }

func (c choosy) Encode(e envelope.Event) (bus.Message, error) {
	if e.EventID == "bad" && e.EventType != envelope.MarkerType {
		return bus.Message{}, errors.New("it cannot be encoded")
	}
	return c.CloudEvents.Encode(e)
}

func TestAnEventThatCannotBeEncodedHoldsUpItsOwnStreamUntilItIsWaived(t *testing.T) {
	s := newService(t)
	s.config.Codec = choosy{}
	s.start(s.consumer("ledger", orders))
	bad := draft(orders, "tn-a", "held")
	bad.EventID = "bad"
	s.commit(bad, draft(orders, "tn-a", "held"), draft(orders, "tn-a", "free"))
	s.await(1, `$.parked WHERE cause = 'PUBLISH_REJECTED'`)
	s.awaitEffects("ledger", 1)

	registry, err := deadletter.NewRegistry(s.pool, deadletter.Config{Schema: s.schema, Authorizer: allowAll})
	require.NoError(t, err)
	_, err = registry.Waive(t.Context(), ops, pgtest.Value[string](t, s.pool, s.sql(`SELECT id::text FROM $.parked WHERE event_id = 'bad'`)))
	require.NoError(t, err)
	s.start(s.consumer("latecomer", orders))
	s.await(2, `$.effects WHERE sequence = 2`)
	s.await(0, `$.effects WHERE event_id = 'bad'`)
	pgtest.Eventually(t, func() bool { return s.count(`$.redeliveries`) == 0 })
}

func TestPositionsThatStartAgainAreNotTakenForRead(t *testing.T) {
	s := newService(t)
	s.append(orders, 30)
	s.drain(s.consumer("ledger", orders))
	s.exec(`TRUNCATE $.events, $.publications, $.checkpoint RESTART IDENTITY`)
	require.NoError(t, outbox.Migrate(t.Context(), s.pool, s.schema))
	s.append(orders, 30)
	s.drain(s.consumer("ledger", orders))
	s.awaitEffects("ledger", 60)
}

func TestWorksInEveryQueryModeAndOutputStyle(t *testing.T) {
	for _, mode := range pgtest.QueryModes(t) {
		t.Run(mode.String(), func(t *testing.T) {
			t.Parallel()
			s := withOutbox(newDatabase(t).through(func(c *pgxpool.Config) {
				c.ConnConfig.DefaultQueryExecMode = mode
				c.ConnConfig.RuntimeParams["DateStyle"], c.ConnConfig.RuntimeParams["bytea_output"] = "German", "escape"
			}))
			s.append(orders, 30)
			s.drain(s.consumer("retired", orders))
			s.start(s.consumer("ledger", orders))
			s.awaitEffects("ledger", 30)
			s.republish()
			s.await(1, `$.republishes WHERE finished_at IS NOT NULL`)
			require.NoError(t, s.admin.Drop(t.Context(), ops, "retired"))
			pgtest.Eventually(t, func() bool { return s.prune() == 0 })
			s.awaitPublished()
		})
	}
}
