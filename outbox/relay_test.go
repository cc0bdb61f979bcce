package outbox_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

func TestA2_NewRelayPublishesWhatWasCommittedBeforeAStop(t *testing.T) {
	f := setUp(t)
	stored := f.append(note("ord-701", "evt-701"), draft(noted, "tn-b", "ord-901", "evt-901"))
	assert.Equal(t, outbox.Pending, f.publication("evt-701").State)
	assert.False(t, f.status().RelayLive)

	stop := f.run(outbox.RelayConfig{})
	f.awaitPublished("evt-701 evt-901")
	assert.True(t, f.status().RelayLive)
	stop()

	p := f.publication("evt-701")
	assert.Equal(t, outbox.Publication{
		Event: stored[0].Header, Position: 1, Digest: stored[0].Digest().String(),
		State: outbox.Published, PublishedAt: p.PublishedAt, BrokerMessageID: "orders/0",
	}, p)
	status := f.status()
	assert.WithinRange(t, p.PublishedAt, stored[0].AppendedAt, status.LastPublishedAt)
	assert.False(t, status.RelayLive, "a relay that stops gives up its lease")
}

func TestF1_LateCommitHoldsUpNothingAndFollows(t *testing.T) {
	f := setUp(t)
	f.run(outbox.RelayConfig{})
	late := f.begin(note("a", "a1"))
	f.append(note("b", "b1"))
	f.awaitPublished("b1")
	require.NoError(t, late.Commit(t.Context()))
	f.append(note("a", "a2"))
	f.awaitPublished("b1 a1 a2")
}

func TestF2_OpenTransactionOutlastsEveryTimeoutAndRestart(t *testing.T) {
	f := setUp(t)
	late, prepared := f.begin(note("a", "late")), f.begin(note("p", "prepared"))
	pgtest.Exec(t, prepared, `PREPARE TRANSACTION '`+f.schema+`'`)
	f.append(note("b", "b1"))
	const brief = 200 * time.Millisecond
	stop := f.run(outbox.RelayConfig{LeaseDuration: brief, PublishTimeout: brief, ReplayWindow: brief})
	pgtest.Eventually(t, func() bool { return f.count(`waybill.events`) == 0 }, "b1 is published, and even pruned")
	stop()
	f.drain() // each drain looks at the holders again
	require.NoError(t, late.Commit(t.Context()))
	f.drain()
	f.drain()
	assert.Equal(t, f.schema, f.status().Blocker.PreparedID)
	f.exec(`COMMIT PREPARED '` + f.schema + `'`)
	f.drain()
	assert.Equal(t, "b1 late prepared", f.published())
}

func TestF3_RolledBackHoleRetiresBesideAnIdleTransaction(t *testing.T) {
	f := setUp(t)
	pgtest.Exec(t, f.begin(), `SELECT pg_current_xact_id()`)
	require.NoError(t, f.begin(note("a", "undone")).Rollback(t.Context()))
	f.append(note("a", "a1"))
	f.drain()
	require.EqualValues(t, 1, f.status().Holes)
	f.run(outbox.RelayConfig{})
	f.append(note("a", "a2"))
	f.awaitPublished("a1 a2")
	pgtest.Eventually(t, func() bool { return f.status().Holes == 0 })
}

func TestF31_HoleRetiresThoughItsConnectionIsNeverIdle(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	f.run(outbox.RelayConfig{})
	busy := pgtest.Pool(t, func(c *pgxpool.Config) { c.MaxConns = 1 })
	tx, err := busy.Begin(ctx)
	require.NoError(t, err)
	defer tx.Rollback(ctx)
	_, err = f.writer.Append(ctx, tx, note("a", ""))
	require.NoError(t, err)
	f.append(note("b", "b1"))
	pgtest.Eventually(t, func() bool { return f.status().Holes == 1 })
	pgtest.Eventually(t, func() bool {
		pgtest.Exec(t, tx, f.sql(`ROLLBACK; BEGIN; LOCK waybill.events IN ROW EXCLUSIVE MODE`))
		return f.status().Holes == 0
	})
}

func TestF4_HolesPileUpBehindABlockerThenClear(t *testing.T) {
	f := setUp(t)
	blocker := f.begin(note("a", "late"))
	const holes = 3000
	f.append(series(noted, "s", 2*holes, 2*holes)...)
	f.exec(`DELETE FROM waybill.events WHERE position % 2 = 1`) // as if rolled back
	f.run(outbox.RelayConfig{})
	f.settled()
	status := f.status()
	assert.EqualValues(t, holes, status.Holes)
	require.NotNil(t, status.Blocker)
	assert.Equal(t, pgtest.Value[int](t, blocker, `SELECT pg_backend_pid()`), status.Blocker.PID)
	assert.Equal(t, "idle in transaction", status.Blocker.State)
	assert.Equal(t, 1, f.count(`waybill.checkpoint`))

	require.NoError(t, blocker.Commit(t.Context()))
	pgtest.Eventually(t, func() bool { return f.status().Holes == 0 })
	f.requireInOrder("orders")
}

func TestReadThatHitsALimitRetiresNothingBeyondItsLastRow(t *testing.T) {
	big := make([]envelope.Draft, 12)
	for i := range big {
		big[i] = blob.New(envelope.Key{Tenant: "tn-a", Aggregate: "big"}, make([]byte, 900_000))
	}
	t.Parallel()
	for limit, drafts := range map[string][]envelope.Draft{"rows": series(noted, "s", 1500, 3), "bytes": big} {
		t.Run(limit, func(t *testing.T) {
			f := setUp(t)
			late := f.begin(drafts...)
			f.append(note("b", "b1"))
			f.drain()
			require.NoError(t, late.Commit(t.Context()))
			// With no holder left, this relay's first read is final, and too small for the hole.
			calls := 0
			counting := publisherFunc(func(ctx context.Context, messages []bus.Message) []bus.Result {
				calls++
				return f.bus.Publish(ctx, messages)
			})
			require.NoError(t, f.relayOn(f.pool, counting, outbox.RelayConfig{}).Drain(t.Context()))
			assert.Greater(t, calls, 1)
			f.requireInOrder("orders")
		})
	}
}

func TestF8_PausedRelayIsFencedOff(t *testing.T) {
	f := setUp(t)
	f.append(note("a", "a1"), note("a", "a2"))
	paused, proxy, log := f.gate(), pgtest.NewProxy(t), &logbook{}
	// The paused relay would park a1, were its checkpoint accepted.
	paused.Publisher = publisherFunc(func(_ context.Context, messages []bus.Message) []bus.Result {
		return slices.Repeat([]bus.Result{{Err: bus.ErrRejected}}, len(messages))
	})
	pool := pgtest.Pool(t, proxy.Route)
	stop := pgtest.Go(t, f.relayOn(pool, paused, outbox.RelayConfig{LeaseDuration: 300 * time.Millisecond, Logger: log.logger()}).Run)
	await(t, paused.reached)
	proxy.Silence()

	f.run(outbox.RelayConfig{})
	f.awaitPublished("a1 a2")
	f.settled()
	before := f.checkpoint()
	proxy.Restore()
	paused.open()
	log.await(t, "another relay has taken")
	stop()
	assert.Equal(t, before, f.checkpoint())
	assert.Empty(t, f.letters())
}

func TestCheckpointIsRefusedOnAnotherHistoryOrServer(t *testing.T) {
	t.Parallel()
	for refusal, change := range map[string]string{
		"another relay has taken over": `UPDATE waybill.checkpoint SET token = gen_random_uuid()`, // the same id, after a failover
		"restarted or been replaced":   `DELETE FROM waybill.boot`,                                // as crash recovery does
	} {
		t.Run(refusal, func(t *testing.T) {
			f := setUp(t)
			f.append(note("a", "a1"))
			paused, drained := f.gate(), make(chan error, 1)
			relay := f.relayOn(f.pool, paused, outbox.RelayConfig{})
			go func() { drained <- relay.Drain(t.Context()) }()
			await(t, paused.reached)
			f.exec(change)
			paused.open()
			require.ErrorContains(t, await(t, drained), refusal)
			assert.Equal(t, outbox.Pending, f.publication("a1").State)
			f.drain()
			messages := f.bus.Messages("orders")
			require.Len(t, messages, 2)
			assert.Equal(t, messages[0].ID, messages[1].ID, "a retry keeps its message ID")
		})
	}
}

func TestIdleRelayNoticesANewServer(t *testing.T) {
	f, log := setUp(t), &logbook{}
	f.run(outbox.RelayConfig{Logger: log.logger()})
	pgtest.Eventually(t, func() bool { return f.count(`waybill.boot`) == 1 })
	f.exec(`DELETE FROM waybill.boot`)
	log.await(t, "restarted or been replaced")
	f.append(note("a", "a1"))
	f.awaitPublished("a1")
}

func TestRelayWorksAtReadCommittedWhateverTheDefault(t *testing.T) {
	f := setUpDatabase(t, `default_transaction_isolation = serializable`)
	f.append(note("a", "a1"), note("a", "a2"))
	// A serializable transaction keeps the predicate locks of all that overlap it.
	pgtest.Exec(t, f.begin(), `SELECT pg_current_xact_id()`)
	f.failing(errNoTopic, "a2")
	f.drain()
	f.heal()
	f.drain()
	assert.Zero(t, f.count(`pg_locks WHERE mode = 'SIReadLock' AND relation IN (
		'waybill.events_position_key'::regclass, 'waybill.events'::regclass, 'waybill.parked'::regclass, 'waybill.lease'::regclass)
		AND database = (SELECT oid FROM pg_database WHERE datname = current_database())`))
	assert.Equal(t, "a1 a2", f.published())
}

func TestF24_BrokerOutageParksNothingAndBacksOff(t *testing.T) {
	f, log := setUp(t), &logbook{}
	f.append(series(noted, "s", 5000, 7)...)
	var calls, largest atomic.Int64
	// The broker goes down in the middle of the first batch.
	f.bus.SetFaults(membus.Faults{PublishError: func(bus.Message) error {
		if len(f.bus.Messages("orders")) >= 10 {
			return bus.ErrBrokerDown
		}
		return nil
	}})
	counting := publisherFunc(func(ctx context.Context, messages []bus.Message) []bus.Result {
		calls.Add(1)
		largest.Store(max(largest.Load(), int64(len(messages))))
		return f.bus.Publish(ctx, messages)
	})
	pgtest.Go(t, f.relayOn(f.pool, counting, outbox.RelayConfig{Logger: log.logger()}).Run)
	pgtest.Eventually(t, func() bool { return log.count("broker is down") >= 4 })
	assert.LessOrEqual(t, calls.Load(), int64(log.count("retryIn"))+1, "one call for each wait")
	assert.LessOrEqual(t, largest.Load(), int64(256))
	assert.Empty(t, f.letters())
	status := f.status()
	assert.EqualValues(t, 4990, status.Backlog)
	assert.True(t, status.RelayLive)

	f.heal()
	f.settled()
	f.requireInOrder("orders")
	assert.Len(t, f.bus.Messages("orders"), 5000, "what was accepted before the outage is not sent again")
}

func TestRelayThatAloneCannotReachTheBrokerGivesWay(t *testing.T) {
	f, log := setUp(t), &logbook{}
	f.append(note("a", "a1"))
	mute := publisherFunc(func(context.Context, []bus.Message) []bus.Result { return nil })
	pgtest.Go(t, f.relayOn(f.pool, mute, outbox.RelayConfig{Logger: log.logger(), LeaseDuration: time.Hour}).Run)
	log.await(t, "gave 0 results for 1 messages")
	f.run(outbox.RelayConfig{LeaseDuration: time.Second})
	f.awaitPublished("a1")
}

func TestDatabaseOutageIsRiddenOut(t *testing.T) {
	f, proxy, log := setUp(t), pgtest.NewProxy(t), &logbook{}
	proxy.Refuse()
	relay := f.relayOn(pgtest.Pool(t, proxy.Route), f.bus, outbox.RelayConfig{Logger: log.logger()})
	require.Error(t, relay.Healthy(), "it is not running yet")
	pgtest.Go(t, relay.Run)
	log.await(t, "interrupted")
	assert.Error(t, relay.Ready(t.Context()))
	assert.NoError(t, relay.Healthy(), "a restart would not help")
	assert.ErrorContains(t, relay.Run(t.Context()), "already running")

	proxy.Restore()
	for i := range 5 {
		f.append(note("a", fmt.Sprint("a", i)))
		f.settled()
		proxy.Cut()
	}
	f.requireInOrder("orders")
	pgtest.Eventually(t, func() bool { return relay.Ready(t.Context()) == nil })
}

func TestF27_SilentNetworkEndsAtADeadline(t *testing.T) {
	f, proxy, log := setUp(t), pgtest.NewProxy(t), &logbook{}
	relay := f.relayOn(pgtest.Pool(t, proxy.Route), f.bus, outbox.RelayConfig{Logger: log.logger()})
	outbox.SetCallTimeout(relay, time.Second)
	pgtest.Go(t, relay.Run)
	f.append(note("a", "a1"))
	f.settled()
	proxy.Silence()
	f.append(note("a", "a2"))
	log.await(t, "deadline exceeded")
	proxy.Cut()
	proxy.Restore()
	f.settled()
	f.requireInOrder("orders")
}

func TestF34_LostCheckpointReplySkipsNothingAndParksNothingTwice(t *testing.T) {
	f, proxy, log := setUp(t), pgtest.NewProxy(t), &logbook{}
	f.append(note("a", "a1"), note("b", "b1"), note("a", "a2"))
	f.failing(bus.ErrRejected, "a1")
	dropped := proxy.DropCommitReplyOf(".checkpoint SET")
	pgtest.Go(t, f.relayOn(pgtest.Pool(t, proxy.Route), f.bus, outbox.RelayConfig{Logger: log.logger()}).Run)
	await(t, dropped)
	log.await(t, "write a checkpoint")
	f.append(note("a", "a3"), note("b", "b2"))
	pgtest.Eventually(t, func() bool { return f.status().Backlog == 0 })
	assert.Equal(t, "b1 b2", f.published())
	assert.Equal(t, []string{"a1 quarantined PUBLISH_REJECTED", "a2 waiting BEHIND", "a3 waiting BEHIND"}, f.letters())
}

// tally counts the statements that a pool sends.
type tally struct{ statements, reads atomic.Int64 }

func (c *tally) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	c.statements.Add(1)
	return ctx
}

func (c *tally) TraceBatchStart(ctx context.Context, _ *pgx.Conn, data pgx.TraceBatchStartData) context.Context {
	c.statements.Add(int64(data.Batch.Len()))
	return ctx
}

func (c *tally) TraceBatchQuery(_ context.Context, _ *pgx.Conn, data pgx.TraceBatchQueryData) {
	if strings.Contains(data.SQL, "read_log") {
		c.reads.Add(1)
	}
}

func (*tally) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData) {}
func (*tally) TraceBatchEnd(context.Context, *pgx.Conn, pgx.TraceBatchEndData) {}

func TestF15_F42_IdleRelayIsCheapWritesNoCheckpointAndStillPolls(t *testing.T) {
	f, sent := setUp(t), &tally{}
	f.append(note("a", "a1"), note("dead", "dead"))
	f.failing(bus.ErrRejected, "dead")
	pgtest.Go(t, f.relayOn(pgtest.Pool(t, func(c *pgxpool.Config) { c.ConnConfig.Tracer = sent }), f.bus, outbox.RelayConfig{}).Run)
	pgtest.Eventually(t, func() bool { return f.status().Backlog == 0 })
	before := f.checkpoint()
	pgtest.Eventually(t, func() bool {
		from := sent.statements.Load()
		time.Sleep(2 * time.Second) // a rate needs a span of time, and a slow machine only lowers it
		return sent.statements.Load()-from < 20
	}, "an idle relay sends under 10 statements a second")
	assert.Equal(t, before, f.checkpoint())
	f.append(note("a", "a2"))
	f.awaitPublished("a1 a2")
}

func TestF58_F60_LeasesRetriesAndRetentionGoByTheDatabasesClock(t *testing.T) {
	f := setUpDatabase(t, `timezone = 'Pacific/Kiritimati'`)
	d := note("a", "a1")
	d.OccurredAt = time.Now().Add(-365 * 24 * time.Hour).In(time.FixedZone("", -8*3600))
	f.append(d, draft(billed, "tn-a", "a", "bill"))
	f.failing(errNoTopic, "bills")
	f.drain()
	f.heal()
	assert.True(t, d.OccurredAt.Truncate(time.Microsecond).Equal(f.events("orders")[0].OccurredAt))
	assert.Equal(t, 1, f.count(`waybill.parked WHERE due_at - parked_at BETWEEN '100 ms' AND '1 minute'`))

	// No process's clock is ever sent, so moving the stored times is all that can make these due.
	f.exec(`UPDATE waybill.parked SET due_at = now() + '9 minutes'`)
	f.exec(`UPDATE waybill.lease SET holder = gen_random_uuid(), expires_at = now() + '9 minutes'`)
	f.append(note("a", "a2"))
	f.run(outbox.RelayConfig{LeaseDuration: 400 * time.Millisecond, ReplayWindow: 9 * time.Minute})
	waiting, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
	defer cancel()
	require.Error(t, f.relay(outbox.RelayConfig{}).Drain(waiting))
	require.Equal(t, "a1", f.published(), "a live lease is left alone")

	f.exec(`UPDATE waybill.lease SET expires_at = now()`)
	pgtest.Eventually(t, func() bool { return f.status().Backlog == 0 })
	assert.Empty(t, f.events("bills"))
	f.exec(`UPDATE waybill.parked SET due_at = now()`)
	f.settled()
	assert.Equal(t, 3, f.count(`waybill.events`))
}

func TestWakeAndDrainReachARunningRelay(t *testing.T) {
	f := setUp(t, func(c *pgxpool.Config) { c.MaxConns = 1 })
	relay := f.relay(outbox.RelayConfig{PollInterval: time.Hour})
	pgtest.Go(t, relay.Run)
	pgtest.Eventually(t, func() bool { return f.status().RelayLive })
	f.append(note("a", "a1"))
	require.NoError(t, relay.Drain(t.Context()))
	assert.Equal(t, outbox.Published, f.publication("a1").State)
}

func TestDrainReportsAnOutage(t *testing.T) {
	f := setUp(t)
	f.append(note("a", "a1"))
	f.bus.SetFaults(membus.Faults{Down: true})
	require.ErrorIs(t, f.relay(outbox.RelayConfig{}).Drain(t.Context()), bus.ErrBrokerDown)
	f.heal()
	f.drain()
	assert.Equal(t, "a1", f.published())
}

func TestShutdownLetsAPublishSettle(t *testing.T) {
	f := setUp(t)
	f.append(note("a", "a1"))
	ctx, cancel := context.WithCancel(t.Context())
	interrupted := publisherFunc(func(ctx context.Context, messages []bus.Message) []bus.Result {
		cancel()
		return f.bus.Publish(ctx, messages)
	})
	require.NoError(t, f.relayOn(f.pool, interrupted, outbox.RelayConfig{}).Run(ctx))
	assert.Equal(t, outbox.Published, f.publication("a1").State)
}

func TestShutdownCutsOffAHungPublishAndParksNothing(t *testing.T) {
	f := setUp(t)
	f.append(note("a", "a1"))
	ctx, cancel := context.WithCancel(t.Context())
	hung := publisherFunc(func(ctx context.Context, messages []bus.Message) []bus.Result {
		cancel()
		<-ctx.Done()
		return f.bus.Publish(ctx, messages)
	})
	require.NoError(t, f.relayOn(f.pool, hung, outbox.RelayConfig{ShutdownTimeout: 50 * time.Millisecond, PublishTimeout: time.Hour}).Run(ctx))
	assert.Equal(t, outbox.Pending, f.publication("a1").State)
}

func TestPublisherThatIgnoresItsDeadlineIsUnhealthy(t *testing.T) {
	f := setUp(t)
	f.append(note("a", "a1"))
	stuck := f.gate()
	relay := f.relayOn(f.pool, stuck, outbox.RelayConfig{PublishTimeout: 5 * time.Millisecond})
	pgtest.Go(t, relay.Run)
	await(t, stuck.reached)
	pgtest.Eventually(t, func() bool { return relay.Healthy() != nil })
	stuck.open()
	pgtest.Eventually(t, func() bool { return relay.Healthy() == nil })
}

type patientPublisher struct{ publisherFunc }

func (patientPublisher) Patience() time.Duration { return time.Hour }

func TestDefaultTimeoutDoesNotCutAPublishersOwnShort(t *testing.T) {
	f := setUp(t)
	for given, want := range map[time.Duration]time.Duration{0: time.Hour, time.Minute: time.Minute} {
		var allowed time.Duration
		publisher := patientPublisher{func(ctx context.Context, messages []bus.Message) []bus.Result {
			deadline, _ := ctx.Deadline()
			allowed = time.Until(deadline)
			return f.bus.Publish(ctx, messages)
		}}
		f.append(note("a", ""))
		require.NoError(t, f.relayOn(f.pool, publisher, outbox.RelayConfig{PublishTimeout: given}).Drain(t.Context()))
		assert.InEpsilon(t, want, allowed, 0.1)
	}
}
