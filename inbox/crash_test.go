package inbox_test

import (
	"context"
	"log/slog"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/pgtest"
)

const crashSchemaVariable = "WAYBILL_TEST_CRASH_SCHEMA"

func TestF20_OnlyTheEventThatKillsTheProcessIsQuarantined(t *testing.T) {
	for _, kind := range []string{"transaction", "call"} {
		t.Run(kind, func(t *testing.T) {
			if schema := os.Getenv(crashSchemaVariable); schema != "" {
				crashingReplica(t, schema, kind)
				return
			}
			w := newWorld(t)
			for starts, done := 0, false; !done; starts++ {
				require.Less(t, starts, 12, "the crash loop does not end")
				replica := exec.CommandContext(w.ctx, os.Args[0], "-test.run=^"+t.Name()+"$")
				replica.Env = append(os.Environ(), crashSchemaVariable+"="+w.schema, pgtest.DSNVariable+"="+pgtest.DSN())
				output, err := replica.CombinedOutput()
				done = err == nil
				require.True(t, done || replica.ProcessState.ExitCode() == 42, "%s", output)
				// Skip the wait for its heartbeat and its leases to go stale.
				w.exec(`
					UPDATE $.replicas SET seen_at = seen_at - interval '1 minute'; UPDATE $.runs SET expires_at = now();
					DELETE FROM $.leases; UPDATE $.parked SET due_at = now() WHERE cause = 'RUNNING'`)
			}
			assert.Equal(t, []string{"tn-a/o13#1 quarantined CRASHED", "tn-a/o13#2 waiting BEHIND"}, w.open())
			assert.Equal(t, 2, w.count(`$.parked`), "no neighbour was blamed")
			assert.Equal(t, 58, w.count(`$.receipts`))
			assert.Zero(t, w.count(`$.replicas`))
			if kind == "transaction" {
				w.requireOrder(58)
			}

			w.replay("tn-a/o13#1")
			w.drain(w.consumer(inbox.Config{}))
			assert.Equal(t, 2, w.position("tn-a/o13"))
		})
	}
}

func crashingReplica(t *testing.T, schema, kind string) {
	w, broker := &world{t: t, ctx: t.Context(), pool: pgtest.Pool(t, poolOf(8)), schema: schema}, membus.New()
	// Each start gets the same events, as from a broker.
	for _, name := range eventNames("tn-a", 30, 2) {
		w.publish(broker, msg(name, appendedAt(time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC))))
	}
	crash := func(_ context.Context, e orderEvent) error {
		if e.EventID == "tn-a/o13#1" {
			os.Exit(42)
		}
		return nil
	}
	config := inbox.Config{Logger: slog.Default()}
	if kind == "call" {
		w.run(w.caller(w.bare(config), crash), broker)
	} else {
		w.run(w.consumer(config, func(ctx context.Context, _ pgx.Tx, e orderEvent) error { return crash(ctx, e) }), broker)
	}
	w.await(58, `$.receipts`)
	w.await(1, `$.parked WHERE state = 'quarantined'`)
	w.await(1, `$.parked WHERE state = 'waiting'`)
}

// dieWhileRunning leaves what a killed replica would, if the stored events of these streams were at so many deaths.
func (w *world) dieWhileRunning(deaths int, aggregates ...string) {
	w.exec(`INSERT INTO $.replicas (id, consumer, seen_at) VALUES (gen_random_uuid(), 'fulfillment', now() - interval '1 minute')`)
	w.exec(`
		INSERT INTO $.runs (stream, id, holder, expires_at, deaths, consumer, tenant_id)
		SELECT stream, id, gen_random_uuid(), now(), $1::int, consumer, tenant_id FROM $.backlog WHERE aggregate_id = ANY ($2::text[])`, deaths, aggregates)
}

func TestAfterAKillRunsAreRecordedAndStayConcurrent(t *testing.T) {
	w, calls, transactions := newWorld(t), newHold(), newHold()
	mailer := w.caller(w.bare(inbox.Config{}), func(ctx context.Context, _ orderEvent) error { return calls.wait(ctx) })
	inbox.Handle(mailer, envelope.Define[order]("orders", "OrderAccepted", 2), func(ctx context.Context, _ pgx.Tx, _ orderEvent) error { return transactions.wait(ctx) })
	direct := inbox.NewDirect(mailer)
	w.publish(direct, grid("tn-a", 10, 1)...)
	w.dieWhileRunning(1, "o0", "o1", "o2")
	for _, name := range eventNames("tn-b", 3, 1) {
		w.publish(direct, msg(name, withVersion(2)))
	}
	w.start(mailer, direct)

	calls.awaitWaiting(t, 10)
	transactions.awaitWaiting(t, 3)
	assert.Equal(t, 13, w.count(`$.runs`))
	close(calls.opened)
	close(transactions.opened)
	w.await(13, `$.receipts`)
	w.await(0, `$.runs`)
	assert.Zero(t, w.count(`$.parked`))
}

func TestSuspectsRunOneAtATimeBesideEverythingElse(t *testing.T) {
	w, suspects := newSerialWorld(t), newHold() // their gate is the whole process's
	c := w.consumer(patient, func(ctx context.Context, _ pgx.Tx, e orderEvent) error {
		if e.AggregateID < "o3" && len(e.AggregateID) == 2 {
			return suspects.wait(ctx)
		}
		return nil
	})
	direct := inbox.NewDirect(c)
	w.publish(direct, grid("tn-a", 30, 1)...)
	w.dieWhileRunning(2, "o0", "o1", "o2")
	w.start(c, direct)

	suspects.awaitWaiting(t, 1)
	w.await(27, `$.effects`)
	assert.Equal(t, 1, w.count(`$.runs WHERE deaths = 3`), "another death would count against that one alone")
	close(suspects.opened)
	w.await(30, `$.effects`)
	w.await(0, `$.runs`)
	assert.EqualValues(t, 1, suspects.most.Load())
}

func TestABusyPoolIsNoCrash(t *testing.T) {
	w := newWorld(t)
	pool := pgtest.Pool(t, poolOf(1))
	w.start(w.consumerOn(pool, inbox.Config{}), nil)
	held, err := pool.Acquire(w.ctx)
	require.NoError(t, err)
	defer held.Release()

	w.start(w.consumer(inbox.Config{}), nil)
	since := pgtest.Value[time.Time](t, w.pool, `SELECT now() + interval '1.5 s'`)
	w.await(2, `$.replicas WHERE seen_at > $1::timestamptz`, since)
	assert.Zero(t, w.count(`$.consumers WHERE crashed_at IS NOT NULL`))
}

func TestNothingRunsOrHoldsAConnectionBesideALastChance(t *testing.T) {
	w, suspect := newSerialWorld(t), newHold() // the gate is the whole process's
	c := w.consumer(patient, func(ctx context.Context, _ pgx.Tx, _ orderEvent) error { return suspect.wait(ctx) })
	direct := inbox.NewDirect(c)
	w.publish(direct, msg("tn-a/o#1"))
	w.dieWhileRunning(4, "o")
	w.start(c, direct)
	suspect.awaitWaiting(t, 1)

	// A connection that waited at the gate could be the one that the last chance needs.
	pool := pgtest.Pool(t)
	other := w.consumerOn(pool, inbox.Config{Name: "other"})
	w.drain(other)
	before := pool.Stat().AcquireCount()
	ctx, cancel := context.WithTimeout(w.ctx, 200*time.Millisecond)
	defer cancel()
	_, err := other.Apply(ctx, msg("tn-b/o#1"))
	assert.ErrorIs(t, err, context.DeadlineExceeded)
	assert.Equal(t, before, pool.Stat().AcquireCount())

	close(suspect.opened)
	w.expect(other, msg("tn-b/o#1"), "applied")
	w.await(2, `$.effects`)
}
