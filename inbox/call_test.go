package inbox_test

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/pgtest"
)

func TestExternalHandlerKeepsOrderAndItsKey(t *testing.T) {
	w := newWorld(t)
	var mu sync.Mutex
	keys := map[string][]string{}
	var running atomic.Int32
	var replicas []*inbox.Consumer
	for range 2 {
		c := w.bare(inbox.Config{Retry: quickly})
		inbox.HandleExternal(c, accepted, func(ctx context.Context, key string, e orderEvent) error {
			defer running.Add(-1)
			assert.EqualValues(t, 1, running.Add(1), "one stream runs in one place at a time")
			assert.Equal(t, 1, w.count(`$.runs WHERE expires_at > now()`), "its start has committed")
			mu.Lock()
			defer mu.Unlock()
			if keys[e.EventID] = append(keys[e.EventID], key); len(keys[e.EventID]) == 1 && e.AggregateSequence%3 == 0 {
				return errBoom
			}
			_, err := w.pool.Exec(ctx, w.sql(insertEffect), e.EventID, key)
			return err
		})
		w.run(c, nil)
		replicas = append(replicas, c)
	}
	var deliveries sync.WaitGroup
	for _, c := range replicas {
		deliveries.Go(func() { assert.NoError(t, c.Deliver(w.ctx, grid("tn-a", 1, 10))) })
	}
	deliveries.Wait()
	w.await(10, `$.receipts`)
	w.requireOrder(10)
	assert.Equal(t, 10, w.count(`(SELECT DISTINCT note FROM $.effects) t`))
	mu.Lock()
	defer mu.Unlock()
	require.Len(t, keys["tn-a/o0#3"], 2)
	assert.Equal(t, keys["tn-a/o0#3"][0], keys["tn-a/o0#3"][1])
	assert.Equal(t, 3, w.count(`$.parked`), "only the failures are remembered")
}

func TestExternalHandlerHoldsNoConnectionAndCannotBeReplayedMeanwhile(t *testing.T) {
	w := newWorld(t)
	pool := pgtest.Pool(t)
	c := w.bareOn(pool, inbox.Config{Retry: never})
	inbox.HandleExternal(c, accepted, func(ctx context.Context, _ string, e orderEvent) error {
		assert.Zero(t, pool.Stat().AcquiredConns())
		if w.count(`$.parked`) == 0 {
			return errBoom // a healthy call is no letter
		}
		_, err := w.registry.Replay(ctx, operator, w.letter(e.EventID))
		assert.ErrorAs(t, err, new(*deadletter.ConflictError))
		return nil
	})
	w.expect(c, msg("tn-a/o#1"), "retrying HANDLER_FAILED")
	w.retryNow(c)
	assert.Equal(t, 1, w.position("tn-a/o"))
	assert.Zero(t, w.count(`$.runs`))
}

func TestAReplicaLeavesARetryThatAnotherIsRunning(t *testing.T) {
	w := newWorld(t)
	other := w.consumer(inbox.Config{Retry: never}, failing("tn-a/o#1", func() error { return errBoom }))
	w.expect(other, msg("tn-a/o#1"), "retrying HANDLER_FAILED")
	w.retryNow(w.consumer(inbox.Config{}, func(ctx context.Context, _ pgx.Tx, _ orderEvent) error {
		ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
		defer cancel()
		assert.NoError(t, other.Drain(ctx), "it waited for this handler")
		return nil
	}))
	w.requireOrder(1)
}

func TestNewestWinsRunsOneExternalCallOfAStreamAtATime(t *testing.T) {
	w := newWorld(t)
	c := w.bare(inbox.Config{NewestWins: true})
	inbox.HandleExternal(c, accepted, func(ctx context.Context, key string, e orderEvent) error {
		if e.AggregateSequence == 1 {
			_, err := c.Apply(ctx, msg("tn-a/o#2"))
			assert.NoError(t, err)
		}
		_, err := w.pool.Exec(ctx, w.sql(insertEffect), e.EventID, key)
		return err
	})
	w.apply(c, msg("tn-a/o#1"))
	w.retryNow(c)
	assert.Equal(t, []string{"tn-a/o#1", "tn-a/o#2"}, w.effects(""))
	assert.Empty(t, w.open())
}

func TestAnExternalCallCountsThoughAnEarlierEventWasRepeatedMeanwhile(t *testing.T) {
	w := newWorld(t)
	c := w.bare(inbox.Config{})
	var repeat sync.Once
	inbox.HandleExternal(c, accepted, func(ctx context.Context, key string, e orderEvent) error {
		if e.AggregateSequence == 2 {
			repeat.Do(func() { w.publish(inbox.NewDirect(c), msg("tn-a/o#1")) })
		}
		_, err := w.pool.Exec(ctx, w.sql(insertEffect), e.EventID, key)
		return err
	})
	w.apply(c, msg("tn-a/o#1"), msg("tn-a/o#2"))
	w.drain(c)
	assert.Equal(t, []string{"tn-a/o#1", "tn-a/o#2"}, w.effects(""))
}

func TestAFailedExternalCallCostsNoTransactionPerEventBehindIt(t *testing.T) {
	w := newWorld(t)
	const backlog = 100
	pool := pgtest.Pool(t)
	c := w.bareOn(pool, inbox.Config{Retry: never})
	inbox.HandleExternal(c, accepted, func(_ context.Context, _ string, e orderEvent) error {
		if e.AggregateSequence == 2 {
			return errBoom
		}
		return nil
	})
	messages := grid("tn-a", 1, backlog)
	w.apply(c, messages[1:]...)
	before := pool.Stat().AcquireCount()
	w.apply(c, messages[0])
	assert.Less(t, pool.Stat().AcquireCount()-before, int64(backlog/4))
	assert.Equal(t, backlog-2, w.count(`$.parked WHERE cause = 'BEHIND'`))

	w.waive("tn-a/o0#2")
	w.drain(c)
	assert.Equal(t, backlog, w.position("tn-a/o0"))
}

func TestErasureLetsAnExternalCallEndBeforeTheNextBegins(t *testing.T) {
	w := newWorld(t)
	other := w.bare(inbox.Config{})
	inbox.HandleExternal(other, accepted, func(context.Context, string, orderEvent) error { return nil })
	c := w.bare(inbox.Config{})
	inbox.HandleExternal(c, accepted, func(_ context.Context, _ string, e orderEvent) error {
		if e.AggregateSequence == 2 {
			return nil
		}
		_, err := w.registry.Erase(w.ctx, operator, deadletter.Erasure{Tenant: "tn-a", DropUnapplied: true})
		assert.NoError(t, err)
		w.drain(other)
		assert.Equal(t, []string{"waiting QUEUED"}, w.apply(other, msg("tn-a/o#2", appendedAt(time.Now().Add(time.Minute)))))
		return nil
	})
	w.apply(c, msg("tn-a/o#1"))
	w.retryNow(other)
	assert.Equal(t, 2, w.position("tn-a/o"))
}

func TestASuccessfulCallIsNotRepeatedAfterAShortDatabaseOutage(t *testing.T) {
	w := newWorld(t)
	w.exec(`CREATE TABLE $.outage (until timestamptz)`)
	w.exec(`CREATE FUNCTION $.down() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN
		IF EXISTS (SELECT FROM $.outage WHERE until > clock_timestamp()) THEN RAISE cannot_connect_now; END IF; RETURN NEW; END'`)
	w.exec(`CREATE TRIGGER down BEFORE INSERT ON $.receipts FOR EACH ROW EXECUTE FUNCTION $.down()`)
	c := w.bare(inbox.Config{})
	var calls atomic.Int32
	inbox.HandleExternal(c, accepted, func(ctx context.Context, _ string, _ orderEvent) (err error) {
		if calls.Add(1) == 1 {
			_, err = w.pool.Exec(ctx, w.sql(`INSERT INTO $.outage VALUES (now() + '1 s')`))
		}
		return err
	})
	w.start(c, nil)
	require.NoError(t, c.Deliver(w.ctx, []bus.Message{msg("tn-a/a#1")}))
	w.await(1, `$.receipts`)
	require.EqualValues(t, 1, calls.Load())
}

func TestACancelledApplyLeavesNoRunOfACallThatWasNeverMade(t *testing.T) {
	w := newWorld(t)
	unlock := w.lockRow()
	w.exec(`
		CREATE FUNCTION $.stall() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0 AS 'BEGIN UPDATE $.locked SET id = 1; RETURN NEW; END';
		CREATE TRIGGER stall BEFORE INSERT ON $.runs FOR EACH ROW EXECUTE FUNCTION $.stall()`)
	replica := func() *inbox.Consumer {
		return w.caller(w.bare(inbox.Config{}), func(context.Context, orderEvent) error { return nil })
	}
	ctx, cancel := context.WithCancel(w.ctx)
	defer cancel()
	event := msg("tn-a/o#1")
	var applying sync.WaitGroup
	applying.Go(func() {
		_, err := replica().Apply(ctx, event)
		assert.ErrorIs(t, err, context.Canceled)
	})
	w.awaitLockWait()
	cancel()
	unlock()
	applying.Wait()
	w.await(1, `$.positions`)
	w.await(0, `$.runs`)
	w.expect(replica(), event, "applied")
	w.requireOrder(1)
}

// The leak check at the end of the tests would find a goroutine that went on trying.
func TestRunGivesUpAResultThatItCannotRecord(t *testing.T) {
	w, provider := newWorld(t), newHold()
	c := w.caller(w.bare(patient), func(ctx context.Context, _ orderEvent) error { return provider.wait(ctx) })
	stop := w.start(c, nil)
	require.NoError(t, c.Deliver(w.ctx, grid("tn-a", 1, 1)))
	provider.awaitWaiting(t, 1)
	w.exec(`ALTER TABLE $.receipts ADD CHECK (false)`)
	close(provider.opened)
	w.await(1, `$.effects`)
	stop()
	assert.Equal(t, 1, w.count(`$.backlog`))
}

func TestOfTwoEventsWithOneIDOnlyOneIsCalled(t *testing.T) {
	w := newWorld(t)
	c := w.caller(w.bare(inbox.Config{}), func(context.Context, orderEvent) error { return nil })
	assert.ElementsMatch(t, []string{"applied", "quarantined ID_CONFLICT"}, w.apply(c, msg("tn-a/o#0"), msg("tn-a/o#0", withData(`{"note":"other"}`))))
	assert.Len(t, w.effects(""), 1)
}
