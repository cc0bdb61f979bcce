package inbox_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
)

var errBoom = errors.New("boom")

// control checks that another tenant still moves.
func (w *world) control(c *inbox.Consumer) {
	w.t.Helper()
	w.expect(c, msg("tn-b/ord-901#1"), "applied")
	require.Equal(w.t, []string{"tn-b/ord-901#1"}, w.effects("tn-b"))
}

func TestA3_TwoDeliveriesHaveOneEffect(t *testing.T) {
	w := newWorld(t)
	replicas := []*inbox.Consumer{w.consumer(inbox.Config{}), w.consumer(inbox.Config{})}
	for _, name := range []string{"tn-a/ord-701#1", "tn-a/unsequenced#0"} {
		var applied atomic.Int32
		var deliveries sync.WaitGroup
		for i := range 6 {
			deliveries.Go(func() {
				outcomes, err := replicas[i%2].Apply(w.ctx, msg(name), msg(name))
				if assert.NoError(t, err) && assert.Equal(t, inbox.Duplicate, outcomes[1].Result) && outcomes[0].Result == inbox.Applied {
					applied.Add(1)
				}
			})
		}
		deliveries.Wait()
		assert.EqualValues(t, 1, applied.Load())
		assert.Equal(t, []string{name}, w.effects(name))
	}
	assert.Equal(t, 2, w.count(`$.receipts`))
	w.control(replicas[0])
}

func TestA4_RestartBetweenSequences(t *testing.T) {
	w, broker := newWorld(t), membus.New()
	w.publish(broker, msg("tn-a/ord-701#1"))
	stop := w.run(w.consumer(inbox.Config{}), broker)
	w.await(1, `$.effects`)
	stop()

	broker.Rewind("fulfillment")
	w.publish(broker, msg("tn-a/ord-701#2"), msg("tn-b/ord-901#1"))
	w.run(w.consumer(inbox.Config{}), broker)
	w.await(3, `$.effects`)
	w.requireOrder(3)
	assert.Equal(t, 2, w.position("tn-a/ord-701"))
	assert.Equal(t, 1, w.position("tn-b/ord-901"))
}

func TestA5_GapHoldsOneStreamAndReleasesItself(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{})
	assert.Equal(t, []string{"applied", "quarantined SEQUENCE_GAP", "waiting BEHIND"},
		w.apply(c, msg("tn-a/ord-701#1"), msg("tn-a/ord-701#3"), msg("tn-a/ord-701#4")))
	assert.Equal(t, 1, w.count(`$.parked WHERE cause = 'SEQUENCE_GAP' AND expected_sequence = 2 AND sequence = 3`))
	assert.Equal(t, 1, w.position("tn-a/ord-701"))
	w.control(c)
	w.requireOrder(2)

	w.expect(c, msg("tn-a/ord-701#2"), "applied")
	w.requireOrder(5)
	assert.Empty(t, w.open())
	assert.Equal(t, []string{"tn-a/ord-701#3"}, w.texts(`SELECT event_id FROM $.parked`), "only what was quarantined is remembered")
}

func TestA6_UnknownVersionWaitsForItsHandler(t *testing.T) {
	w := newWorld(t)
	old := w.consumer(inbox.Config{})
	w.expect(old, msg("tn-a/ord-701#1", withVersion(2)), "quarantined UNSUPPORTED_VERSION")
	w.expect(old, msg("tn-a/ord-701#2"), "waiting BEHIND")
	w.control(old)
	w.drain(old)
	assert.Empty(t, w.effects("tn-a"))

	deployed := w.consumer(inbox.Config{})
	inbox.Handle(deployed, envelope.Define[order]("orders", "OrderAccepted", 2), w.write)
	w.run(deployed, nil)
	w.await(3, `$.effects`)
	w.expect(deployed, msg("tn-a/ord-701#1", withVersion(2)), "duplicate")
	w.requireOrder(3)
	assert.Empty(t, w.open())
}

func TestA7_ForkAndConflictHaveNoEffect(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{})
	w.apply(c, msg("tn-a/forked#1"), msg("tn-a/altered#1"))

	w.expect(c, msg("tn-a/forked#1", withID("other")), "quarantined SEQUENCE_FORK")
	w.expect(c, msg("tn-a/forked#2"), "waiting BEHIND")
	w.expect(c, msg("tn-a/altered#1", withData(`{"note":"altered"}`)), "quarantined ID_CONFLICT")
	w.expect(c, msg("tn-a/altered#2"), "applied")
	w.control(c)

	w.requireOrder(4)
	assert.Equal(t, 1, w.position("tn-a/forked"))
	assert.Zero(t, w.count(`$.effects WHERE note <> 'ok'`))
	assert.Equal(t, 4, w.count(`$.receipts`))
}

func TestA8_FailureAfterAWriteLeavesNothing(t *testing.T) {
	w := newWorld(t)
	failure := errBoom
	c := w.consumer(inbox.Config{Retry: never}, failing("tn-a/ord-701#1", func() error { return failure }))

	w.expect(c, msg("tn-a/ord-701#1"), "retrying HANDLER_FAILED")
	assert.Zero(t, w.count(`$.effects`)+w.count(`$.receipts`)+w.position("tn-a/ord-701"))
	w.control(c)

	failure = nil
	w.retryNow(c)
	assert.Equal(t, []string{"tn-a/ord-701#1"}, w.effects("tn-a"))
	assert.Equal(t, 1, w.position("tn-a/ord-701"))
	assert.Equal(t, 1, w.count(`$.parked WHERE state = 'resolved' AND attempts = 1 AND history->0->>'error' = 'boom'`))
}

func TestA11_RewardPointsAreAddedOnce(t *testing.T) {
	w := newWorld(t)
	w.exec(`CREATE TABLE $.accounts AS SELECT unnest(ARRAY['tn-a/ann', 'tn-b/bob']) AS id, 100 AS points`)
	c := w.bare(inbox.Config{Retry: never})
	inbox.Handle(c, accepted, func(ctx context.Context, tx pgx.Tx, e orderEvent) error {
		tag, err := tx.Exec(ctx, w.sql(`UPDATE $.accounts SET points = points + 25 WHERE id = $1::text`), e.TenantID+"/"+e.AggregateID)
		if err == nil && tag.RowsAffected() == 0 {
			return errors.New("no such account")
		}
		return err
	})
	w.expect(c, msg("tn-a/ann#1"), "applied")
	w.expect(c, msg("tn-a/ann#1"), "duplicate")
	assert.Equal(t, []string{"retrying HANDLER_FAILED", "applied"}, w.apply(c, msg("tn-a/nobody#1"), msg("tn-b/bob#1")))

	assert.Equal(t, 2, w.count(`$.accounts WHERE points = 125`))
	assert.Equal(t, []string{"tn-a/ann#1", "tn-b/bob#1"}, w.texts(`SELECT event_id FROM $.receipts ORDER BY 1`))
}

func TestA12_OneConsumersFailureLeavesTheOtherAlone(t *testing.T) {
	w, broker := newWorld(t), membus.New()
	var runs atomic.Int32
	w.run(w.consumer(inbox.Config{Name: "healthy"}, failing("tn-a/ord-701#1", func() error { runs.Add(1); return nil })), broker)
	retries := quickly
	retries.MaxAttempts = 3
	w.run(w.consumer(inbox.Config{Name: "failing", Retry: retries}, failing("tn-a/ord-701#1", func() error { return errBoom })), broker)

	w.publish(broker, msg("tn-a/ord-701#1"), msg("tn-b/ord-901#1"))
	w.await(1, `$.parked WHERE owner = 'failing' AND cause = 'ATTEMPTS_EXHAUSTED' AND attempts = 3`)
	w.await(3, `$.receipts`)
	assert.EqualValues(t, 1, runs.Load())
	assert.Equal(t, []string{"tn-a/ord-701#1"}, w.effects("tn-a"))
	assert.Len(t, w.effects("tn-b"), 2)
}

func TestA13_OldAndNewRunTogetherAndRollBack(t *testing.T) {
	w, broker := newWorld(t), membus.New()
	type orderV2 struct{ Remark string }
	acceptedV2 := envelope.Define[orderV2]("orders", "OrderAccepted", 2)
	v2 := func(e *envelope.Event) { e.EventVersion, e.Data = 2, []byte(`{"remark":"ok"}`) }
	startOld := func() func() { return w.run(w.consumer(inbox.Config{}), broker) }
	startNew := func() func() {
		c := w.bare(inbox.Config{})
		inbox.Upcast(c, accepted, acceptedV2, func(old order) (orderV2, error) { return orderV2{Remark: old.Note}, nil })
		inbox.Handle(c, acceptedV2, func(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[orderV2]) error {
			return w.write(ctx, tx, orderEvent{Header: e.Header, Data: order{e.Data.Remark}})
		})
		return w.run(c, broker)
	}

	// The producer deploys first.
	startOld()
	w.publish(broker, msg("tn-a/o#1"), msg("tn-a/o#2", v2), msg("tn-a/o#3"), msg("tn-b/o#1"))
	w.await(2, `$.parked`)
	// Both kinds of consumer run, and both kinds of producer.
	stopNew := startNew()
	w.publish(broker, msg("tn-a/o#4", v2), msg("tn-a/o#5"), msg("tn-b/o#2", v2))
	w.await(7, `$.effects`)
	// The consumer is rolled back before the producer is.
	stopNew()
	w.publish(broker, msg("tn-a/o#6", v2), msg("tn-a/o#7"), msg("tn-b/o#3"))
	w.await(8, `$.effects`)
	w.await(2, `$.parked WHERE closed_at IS NULL`)
	assert.Equal(t, []string{"tn-a/o#6 quarantined UNSUPPORTED_VERSION", "tn-a/o#7 waiting BEHIND"}, w.open())
	// The last new event waits for the next try.
	startNew()
	w.await(10, `$.effects`)
	w.requireOrder(10)
	assert.Equal(t, 10, w.count(`$.effects WHERE note = 'ok'`))
}
