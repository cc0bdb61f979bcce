package inbox_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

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
)

var oneAttempt = inbox.RetryPolicy{MaxAttempts: 1, FirstDelay: time.Millisecond, MaxDelay: 5 * time.Millisecond}

func TestWrongWiringFailsAtOnce(t *testing.T) {
	w := newWorld(t)
	for want, config := range map[string]inbox.Config{
		"Name must be":       {},
		"the relay's":        {Name: "relay"},
		"Workers must not":   {Name: "c", Workers: -1},
		"must outlive":       {Name: "c", Retention: inbox.Retention{Receipts: time.Hour}},
		"Isolation must":     {Name: "c", Isolation: "chaos"},
		"DefaultTenant must": {Name: "c", DefaultTenant: "*"},
	} {
		_, err := inbox.NewConsumer(w.pool, config)
		assert.ErrorContains(t, err, want)
	}

	assert.ErrorContains(t, w.bare(inbox.Config{}).Run(w.ctx, nil), "call inbox.Handle")

	unmigrated, err := inbox.NewConsumer(w.pool, inbox.Config{Name: "c", Schema: pgtest.Schema(t)})
	require.NoError(t, err)
	inbox.Handle(unmigrated, accepted, w.write)
	assert.ErrorIs(t, unmigrated.Run(w.ctx, nil), inbox.ErrNotMigrated)
	_, err = unmigrated.Apply(w.ctx, msg("tn-a/o#1"))
	assert.ErrorContains(t, err, "call inbox.Migrate")

	dangling := w.bare(inbox.Config{})
	inbox.Upcast(dangling, accepted, envelope.Define[order]("orders", "OrderAccepted", 2), func(o order) (order, error) { return o, nil })
	assert.ErrorContains(t, dangling.Run(w.ctx, nil), "leads to no handler")

	c := w.consumer(inbox.Config{})
	assert.Panics(t, func() { inbox.Handle(c, accepted, w.write) }, "twice")
	w.run(c, nil)
	pgtest.Eventually(t, func() bool { return c.Ready(w.ctx) == nil })
	assert.Panics(t, func() { inbox.Ignore(c, "orders", "Late") }, "after Run")
	assert.ErrorContains(t, c.Run(w.ctx, nil), "already running")
	assert.NoError(t, c.Healthy())
}

func TestF56_ANewerSchemaWorksOrIsRefused(t *testing.T) {
	w := newWorld(t)
	w.exec(`INSERT INTO $.migrations VALUES ('inbox', 3, 1); ALTER TABLE $.positions ADD extra int; ALTER TABLE $.parked ADD extra int`)
	require.NoError(t, inbox.Migrate(w.ctx, w.pool, w.schema))
	w.apply(w.consumer(inbox.Config{}), msg("tn-a/o#2"))
	w.apply(w.consumer(inbox.Config{}), msg("tn-a/o#1"))
	w.requireOrder(2)

	w.exec(`INSERT INTO $.migrations VALUES ('inbox', 4, 4)`)
	assert.ErrorContains(t, inbox.Migrate(w.ctx, w.pool, w.schema), "upgrade Waybill")
	assert.ErrorContains(t, w.consumer(inbox.Config{}).Run(w.ctx, nil), "upgrade Waybill")
}

type refusingSubscriber struct{}

func (refusingSubscriber) Subscribe(context.Context, bus.Subscription, func(context.Context, []bus.Message) error) error {
	return errBoom
}

func TestRunReturnsTheSubscribersError(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{})
	assert.ErrorIs(t, c.Run(w.ctx, refusingSubscriber{}), errBoom)
	assert.Error(t, c.Healthy())
	assert.Zero(t, w.count(`$.replicas`))
}

func TestF23_ShutdownSpendsNoAttempt(t *testing.T) {
	for _, kind := range []string{"in a transaction", "external"} {
		t.Run(kind, func(t *testing.T) {
			w, broker := newWorld(t), membus.New()
			w.publish(broker, msg("tn-a/o#1"))
			entered := make(chan struct{})
			block := func(ctx context.Context) error {
				entered <- struct{}{}
				<-ctx.Done()
				return errors.New("interrupted")
			}
			for range 20 {
				c := w.bare(inbox.Config{Retry: oneAttempt, ShutdownTimeout: time.Millisecond})
				if kind == "external" {
					inbox.HandleExternal(c, accepted, func(ctx context.Context, _ string, _ orderEvent) error { return block(ctx) })
				} else {
					inbox.Handle(c, accepted, func(ctx context.Context, _ pgx.Tx, _ orderEvent) error { return block(ctx) })
				}
				stop := w.run(c, broker)
				<-entered
				stop()
			}
			assert.Zero(t, w.count(`$.parked`)+w.count(`$.runs`))
			w.run(w.consumer(inbox.Config{}), broker)
			w.await(1, `$.effects`)
		})
	}
}

func TestShutdownLetsWorkInFlightCommit(t *testing.T) {
	w, broker := newWorld(t), membus.New()
	w.publish(broker, msg("tn-a/o#1"))
	ctx, cancel := context.WithCancel(w.ctx)
	c := w.consumer(inbox.Config{}, func(ctx context.Context, tx pgx.Tx, _ orderEvent) error {
		cancel()
		_, err := tx.Exec(ctx, `SELECT pg_sleep(0.05)`)
		return err
	})
	require.NoError(t, c.Run(ctx, broker))
	w.requireOrder(1)
	assert.Zero(t, broker.Lag("fulfillment", "orders"))
}

func TestF25_LostConnectionsSpendNoAttempt(t *testing.T) {
	w, broker := newWorld(t), membus.New()
	var kills atomic.Int32
	w.run(w.consumer(inbox.Config{Retry: oneAttempt}, func(ctx context.Context, tx pgx.Tx, e orderEvent) error {
		if e.AggregateSequence == 2 && kills.Add(1) <= 15 {
			_, _ = tx.Exec(ctx, `SELECT pg_terminate_backend(pg_backend_pid())`)
			return errors.New("an error that hides its cause")
		}
		return nil
	}), broker)
	w.publish(broker, grid("tn-a", 3, 3)...)
	w.await(9, `$.effects`)
	w.requireOrder(9)
	assert.Zero(t, w.count(`$.parked WHERE attempts > 0`))
}

func TestF26_ReadOnlyConnectionsAreReplaced(t *testing.T) {
	w, broker := newWorld(t), membus.New()
	// A connection's own database setting stands in for a demoted primary.
	var connections atomic.Int32
	pool := pgtest.Pool(t, func(config *pgxpool.Config) {
		config.AfterConnect = func(ctx context.Context, conn *pgx.Conn) (err error) {
			if connections.Add(1) <= 6 && conn.Config().DefaultQueryExecMode == pgx.QueryExecModeCacheStatement {
				_, err = conn.Exec(ctx, `SET default_transaction_read_only = on`)
			}
			return err
		}
	})
	w.publish(broker, grid("tn-a", 5, 2)...)
	w.run(w.consumerOn(pool, inbox.Config{Retry: oneAttempt}), broker)
	w.await(10, `$.effects`)
	w.requireOrder(10)
	assert.Zero(t, w.count(`$.parked`))
}

func TestF33_ALostCommitReplyCausesNoSecondEffect(t *testing.T) {
	for _, streams := range []int{1, 20} {
		t.Run("", func(t *testing.T) {
			w, proxy := newWorld(t), pgtest.NewProxy(t)
			var arm sync.Once
			var runs atomic.Int32
			c := w.consumerOn(pgtest.Pool(t, proxy.Route), inbox.Config{Retry: oneAttempt, Workers: 1}, func(context.Context, pgx.Tx, orderEvent) error {
				arm.Do(func() { proxy.DropNextCommitReply() })
				runs.Add(1)
				return nil
			})
			assert.Equal(t, "duplicate", w.apply(c, grid("tn-a", streams, 1)...)[0])
			w.requireOrder(streams)
			assert.Zero(t, w.count(`$.parked`))
		})
	}
}

func TestConsumerRidesOutADatabaseOutage(t *testing.T) {
	w, broker, proxy := newWorld(t), membus.New(), pgtest.NewProxy(t)
	var cut sync.Once
	wasCut := make(chan struct{})
	c := w.consumerOn(pgtest.Pool(t, proxy.Route), inbox.Config{Retry: oneAttempt}, func(context.Context, pgx.Tx, orderEvent) error {
		cut.Do(func() { proxy.Refuse(); proxy.Cut(); close(wasCut) })
		return nil
	})
	w.publish(broker, grid("tn-a", 10, 3)...)
	w.run(c, broker)
	<-wasCut
	assert.Error(t, c.Ready(w.ctx))
	assert.NoError(t, c.Healthy())
	assert.Equal(t, 30, broker.Lag("fulfillment", "orders"))
	proxy.Restore()
	w.await(30, `$.effects`)
	w.requireOrder(30)
	assert.Zero(t, w.count(`$.parked WHERE attempts > 0`))
}

func TestF27_ASilentDatabaseEndsAtADeadline(t *testing.T) {
	w, broker, proxy := newWorld(t), membus.New(), pgtest.NewProxy(t)
	c := w.consumerOn(pgtest.Pool(t, proxy.Route), inbox.Config{Retry: oneAttempt})
	w.run(c, broker)
	w.publish(broker, msg("tn-a/o#1"))
	w.await(1, `$.effects`)
	proxy.Silence()
	w.publish(broker, msg("tn-a/o#2"))
	probe, cancel := context.WithTimeout(w.ctx, 300*time.Millisecond)
	defer cancel()
	assert.Error(t, c.Ready(probe))
	proxy.Restore()
	w.await(2, `$.effects`)
	assert.Zero(t, w.count(`$.parked`))
}

func TestF43_ALongBackoffHoldsUpOnlyItsStream(t *testing.T) {
	w, broker := newWorld(t), membus.New()
	messages := grid("tn-a", 100, 2)
	for i := range messages {
		messages[i].Key = "one partition"
	}
	w.publish(broker, messages...)
	w.run(w.consumer(inbox.Config{Retry: never}, failing("tn-a/o0#1", func() error { return errBoom })), broker)
	pgtest.Eventually(t, func() bool { return broker.Lag("fulfillment", "orders") == 0 })
	w.requireOrder(198)
}

func TestF45_AHandlerThatNeverReturnsCannotCommitLate(t *testing.T) {
	w, broker := newWorld(t), membus.New()
	unblock, late := make(chan struct{}), make(chan error, 10)
	var hung atomic.Int32
	c := w.consumer(inbox.Config{HandlerTimeout: 2 * time.Second, Retry: never, ShutdownTimeout: time.Millisecond}, func(_ context.Context, tx pgx.Tx, e orderEvent) error {
		if e.AggregateID == "o3" || e.AggregateID == "last" {
			hung.Add(1)
			<-unblock
			_, err := tx.Conn().Exec(context.Background(), `CLOSE ALL; COMMIT`)
			late <- err
		}
		return nil
	})
	stop := w.run(c, broker)
	w.publish(broker, grid("tn-a", 20, 1)...)
	w.await(1, `$.parked WHERE attempts = 1`)
	w.await(19, `$.effects`)

	before := hung.Load()
	w.publish(broker, msg("tn-a/last#1"))
	pgtest.Eventually(t, func() bool { return hung.Load() > before })
	stop()
	close(unblock)
	for range hung.Load() {
		assert.Error(t, <-late)
	}
	w.requireOrder(19)
}

func TestF47_ATinyPoolMakesProgressAndLeavesAConnectionFree(t *testing.T) {
	w, broker := newWorld(t), membus.New()
	pool := pgtest.Pool(t, poolOf(2))
	var mended atomic.Bool
	var runs atomic.Int32
	for _, name := range []string{"first", "second"} {
		w.run(w.consumerOn(pool, inbox.Config{Name: name, Workers: 16, Retry: quickly}, func(ctx context.Context, _ pgx.Tx, e orderEvent) error {
			if e.EventID == "tn-a/o0#1" && !mended.Load() {
				return inbox.Permanent(errBoom)
			}
			if runs.Add(1)%25 == 0 {
				return errBoom
			}
			return pool.Ping(ctx) // as one of the service's requests would
		}), broker)
	}
	w.publish(broker, grid("tn-a", 10, 3)...)
	w.await(2, `$.parked WHERE state = 'quarantined'`)
	mended.Store(true)
	_, err := w.registry.ReplayAll(w.ctx, operator, deadletter.Filter{}, deadletter.BulkOptions{})
	require.NoError(t, err)
	w.await(60, `$.effects`)
}

func TestOnQuarantineFiresOncePerLetterAfterItsCommit(t *testing.T) {
	w := newWorld(t)
	var notices []deadletter.Notice
	c := w.consumer(inbox.Config{OnQuarantine: func(_ context.Context, notice deadletter.Notice) {
		assert.Equal(t, 1, w.count(`$.parked WHERE id = $1::text::uuid`, notice.LetterID))
		notices = append(notices, notice)
	}}, failing("tn-a/o#1", func() error { return inbox.Permanent(errBoom) }))
	for range 2 {
		w.apply(c, msg("tn-a/o#1"), msg("tn-a/o#2"))
	}
	assert.Equal(t, []deadletter.Notice{{
		LetterID: w.letter("tn-a/o#1"), Owner: "fulfillment", Cause: deadletter.PermanentFailure,
		Stream: streamOf("tn-a/o"), Sequence: 1, EventID: "tn-a/o#1", EventType: "OrderAccepted",
	}}, notices)
}

func TestAnOutageMakesNoDeadLettersAndSparesOtherTenants(t *testing.T) {
	w := newWorld(t)
	var down atomic.Bool
	down.Store(true)
	c := w.consumer(inbox.Config{Retry: inbox.RetryPolicy{MaxAttempts: 2, FirstDelay: time.Hour}}, func(_ context.Context, _ pgx.Tx, e orderEvent) error {
		if e.TenantID == "tn-a" && down.Load() || e.AggregateID == "bad" {
			return errBoom
		}
		return nil
	})
	w.apply(c, grid("tn-a", 40, 2)...)
	assert.Equal(t, 40, w.count(`$.parked WHERE attempts + deferrals = 1`), "every stream has had a first try")
	assert.Equal(t, []string{"applied", "retrying HANDLER_FAILED"}, w.apply(c, msg("tn-b/good#1"), msg("tn-b/bad#1")))
	for range 3 {
		w.retryNow(c)
	}
	assert.Equal(t, []string{"tn-b/bad#1"}, w.texts(`SELECT event_id FROM $.parked WHERE state = 'quarantined'`))

	down.Store(false)
	w.retryNow(c)
	w.requireOrder(81)
}

func TestAFewBadEventsAreNoOutage(t *testing.T) {
	w := newWorld(t)
	retries := quickly
	retries.MaxAttempts = 30
	c := w.consumer(inbox.Config{Retry: retries}, func(context.Context, pgx.Tx, orderEvent) error { return errBoom })
	w.run(c, nil)
	w.apply(c, grid("tn-a", 3, 1)...)
	w.await(3, `$.parked WHERE cause = 'ATTEMPTS_EXHAUSTED' AND jsonb_array_length(history) = 25`)
}

func TestDirectIsolatesConsumersAndReportsAnOutage(t *testing.T) {
	w, proxy := newWorld(t), pgtest.NewProxy(t)
	unblock := make(chan struct{})
	stuck := w.bare(inbox.Config{Name: "stuck"})
	inbox.Handle(stuck, accepted, func(context.Context, pgx.Tx, orderEvent) error { <-unblock; return nil })
	healthy := w.consumerOn(pgtest.Pool(t, proxy.Route), inbox.Config{})
	direct := inbox.NewDirect(stuck, healthy)
	w.run(stuck, direct)
	w.run(healthy, direct)

	for range 2 {
		w.publish(direct, grid("tn-a", 10, 5)...)
	}
	w.await(50, `$.effects`)
	close(unblock)
	w.await(100, `$.receipts`)
	w.await(0, `$.parked`)
	w.requireOrder(50)

	err := direct.Publish(w.ctx, []bus.Message{{Topic: "unknown"}})[0].Err
	assert.ErrorContains(t, err, "no consumer handles")
	assert.NotErrorIs(t, err, bus.ErrBrokerDown)
	assert.ErrorContains(t, w.consumer(inbox.Config{Name: "forgotten"}).Run(w.ctx, direct), "pass it to inbox.NewDirect")

	proxy.Refuse()
	proxy.Cut()
	assert.ErrorIs(t, direct.Publish(w.ctx, grid("tn-b", 1, 1))[0].Err, bus.ErrBrokerDown)
	proxy.Restore()
}

func TestAHookThatPanicsOrHangsStopsNothing(t *testing.T) {
	w, broker, hung := newWorld(t), membus.New(), newHold()
	defer close(hung.opened)
	w.start(w.consumer(inbox.Config{Workers: 1, OnQuarantine: func(ctx context.Context, notice deadletter.Notice) {
		if notice.Stream.Aggregate == "panics" {
			panic("boom")
		}
		_, bounded := ctx.Deadline()
		assert.True(t, bounded)
		_ = hung.wait(context.Background())
	}}), broker)
	w.publish(broker, msg("tn-a/panics#1", withType("Unknown")))
	w.await(1, `$.parked`)
	w.publish(broker, msg("tn-a/hangs#1", withType("Unknown")))
	hung.awaitWaiting(t, 1)
	w.publish(broker, grid("tn-a", 10, 2)...)
	w.await(20, `$.effects`)
}

func TestDeliverWorksWithoutRunOnAPoolOfOne(t *testing.T) {
	w := newWorld(t)
	c := w.consumerOn(pgtest.Pool(t, poolOf(1)), inbox.Config{})
	require.NoError(t, c.Deliver(w.ctx, []bus.Message{msg("tn-a/a#1")}))
	w.requireOrder(1)
}

func TestASlowHookHoldsUpNoOtherStream(t *testing.T) {
	w := newWorld(t)
	hookCtx := make(chan context.Context, 1)
	c := w.consumer(inbox.Config{Workers: 1, ShutdownTimeout: time.Millisecond, OnQuarantine: func(ctx context.Context, _ deadletter.Notice) {
		hookCtx <- ctx
		<-ctx.Done()
	}})
	w.warmUp(c)
	first := msg("tn-b/b#1")
	w.expect(c, first, "applied")
	w.start(c, nil)
	require.NoError(t, c.Deliver(w.ctx, []bus.Message{msg("tn-a/gap#2"), first, msg("tn-b/b#2")}))
	w.await(2, `$.effects`)
	assert.NoError(t, (<-hookCtx).Err(), "it waited until the hook ran out of time")
}

func TestAHookMayApplyAnEventOfItsStream(t *testing.T) {
	w := newWorld(t)
	var c *inbox.Consumer
	var hookErr error
	c = w.consumer(inbox.Config{OnQuarantine: func(ctx context.Context, _ deadletter.Notice) {
		_, hookErr = c.Apply(ctx, msg("tn-a/o#1")) // it has fetched the missing event
	}})
	w.apply(c, msg("tn-a/o#2"))
	assert.NoError(t, hookErr)
	assert.Equal(t, 2, w.position("tn-a/o"))
}
