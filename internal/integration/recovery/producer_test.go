package recovery_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/integration/rig"
	"github.com/parcelflow/waybill/internal/integration/servers"
	"github.com/parcelflow/waybill/internal/pgtest"
)

func TestF49_RestoredProducerForksUntilAMoveOrAWaive(t *testing.T) {
	t.Parallel()
	cluster, broker := servers.NewCluster(t, nil), membus.New()
	old, consumer := rig.New(t, cluster.DSN()), rig.New(t, pgtest.Database(t))
	consumer.RunConsumer(broker, inbox.Config{})
	old.Append(slices.Concat(rig.IDs("a%d", 1, 7), rig.IDs("b%d", 1, 7))...)
	old.Publish(broker)
	restored := rig.Open(t, cluster.NewClone(t).DSN())
	old.Append("a8", "a9", "a10", "b8", "b9", "b10", "c1")
	old.Publish(broker)
	consumer.AwaitEffects(old.Events()...)
	assert.Equal(t, map[string]int64{"a": -3, "b": -3, "c": -1}, reconcile(t, restored, consumer))

	restored.Append(slices.Concat(rig.IDs("a%d-new", 8, 12), rig.IDs("b%d-new", 8, 12), []string{"d1"})...)
	restored.Publish(broker)
	consumer.AwaitLetters(slices.Concat(
		rig.IDs("a%d-new SEQUENCE_FORK", 8, 10), rig.IDs("a%d-new BEHIND", 11, 12),
		rig.IDs("b%d-new SEQUENCE_FORK", 8, 10), rig.IDs("b%d-new BEHIND", 11, 12))...)
	consumer.AwaitEffects(append(old.Events(), "d1")...)

	consumer.Move("a", 7)
	consumer.AwaitLetters(slices.Concat(rig.IDs("b%d-new SEQUENCE_FORK", 8, 10), rig.IDs("b%d-new BEHIND", 11, 12))...)
	consumer.WaiveAll(deadletter.SequenceFork)
	require.NoError(t, consumer.Inbox.MoveAfterRestore(t.Context(), rig.Operator, rig.Consumer, rig.Stream("c"), 0)) // before it forks
	restored.Append("c1-new")
	restored.Publish(broker)
	want := slices.Concat(rig.IDs("a%d", 1, 10), rig.IDs("a%d-new", 8, 12),
		rig.IDs("b%d", 1, 10), rig.IDs("b%d-new", 11, 12), []string{"c1", "c1-new", "d1"})
	consumer.AwaitEffects(want...)
	consumer.AwaitLetters()
	assert.Empty(t, reconcile(t, restored, consumer))

	trail, err := consumer.Registry.Trail(t.Context(), rig.Operator.Actor, "", deadletter.Page{})
	require.NoError(t, err)
	for _, action := range []deadletter.Action{deadletter.ActionMove, deadletter.ActionWaive} {
		assert.True(t, slices.ContainsFunc(trail.Entries, func(e deadletter.AuditEntry) bool { return e.Action == action }), action)
	}

	broker.Rewind(rig.Consumer) // both histories come again
	consumer.AwaitOutcomes(broker)
	consumer.AwaitEffects(want...)
	consumer.AwaitLetters()
}

// In each case the consumer stands at 3 with no receipt for 2, which the restored producer then uses again.
func TestF49_ReusedNumberIsAForkEvenWithoutAReceipt(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		config  inbox.Config
		gets    []int // which of the old events reach the consumer at first
		then    func(t *testing.T, consumer *rig.Service)
		effects []string
	}{
		"receipts were pruned": {gets: []int{0, 1, 2}, effects: []string{"a1", "a2", "a3"}, then: func(t *testing.T, consumer *rig.Service) {
			pgtest.Exec(t, consumer.Pool, `UPDATE waybill.receipts SET applied_at = appended_at`)
			_, err := consumer.Inbox.Prune(t.Context(), rig.Operator, inbox.PruneRequest{})
			require.NoError(t, err)
			require.Zero(t, pgtest.Value[int](t, consumer.Pool, `SELECT count(*) FROM waybill.receipts`))
		}},
		"the position was moved": {gets: []int{0}, effects: []string{"a1"}, then: func(t *testing.T, consumer *rig.Service) {
			consumer.Move("a", 3)
			pgtest.Exec(t, consumer.Pool, `UPDATE waybill.positions SET moved_at = moved_at - interval '1 day'`)
		}},
		"newest wins":        {config: inbox.Config{NewestWins: true}, gets: []int{2}, effects: []string{"a3"}},
		"start at first one": {config: inbox.Config{StartAtFirstSeen: true}, gets: []int{2}, effects: []string{"a3"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dsn, history, broker := pgtest.Database(t), membus.New(), membus.New()
			old, consumer := rig.New(t, dsn), rig.New(t, pgtest.Database(t))
			old.Append("a1")
			backup := dump(t, dsn)
			old.Append("a2", "a3")
			pgtest.Exec(t, old.Pool, `UPDATE waybill.events SET appended_at = appended_at - interval '40 days'`)
			old.Publish(history)
			messages := history.Messages(rig.Topic)
			for _, i := range c.gets {
				broker.Publish(t.Context(), messages[i:i+1])
			}
			consumer.RunConsumer(broker, c.config)
			consumer.AwaitEffects(c.effects...)
			if c.then != nil {
				c.then(t, consumer)
			}

			broker.Publish(t.Context(), messages)
			consumer.AwaitOutcomes(broker)
			consumer.AwaitLetters() // late copies of the old history are no forks

			restored := restore(t, backup, pgtest.Database(t))
			pgtest.Exec(t, restored.Pool, `UPDATE waybill.events SET appended_at = appended_at - interval '40 days'`)
			restored.Append("a2-new")
			restored.Publish(broker)
			consumer.AwaitLetters("a2-new SEQUENCE_FORK")
			consumer.Move("a", 1)
			consumer.AwaitEffects(append(c.effects, "a2-new")...)
		})
	}
}

func TestProducerFailsOverToAStandbyThatLacksCommits(t *testing.T) {
	t.Parallel()
	producer, consumer, broker := newPair(t), rig.New(t, pgtest.Database(t)), membus.New()
	producer.RunRelay(broker)
	consumer.RunConsumer(broker, inbox.Config{})
	producer.Append("a1", "b1")
	consumer.AwaitEffects("a1", "b1")
	producer.fallBehind()
	producer.Append("a2")
	// More than the 32 positions that a sequence skips in a failover, so the new primary draws passed ones.
	lost := rig.IDs("c%d", 1, 50)
	producer.Append(lost...)
	consumer.AwaitEffects(append([]string{"a1", "a2", "b1"}, lost...)...)

	producer.failOver()
	assert.Equal(t, map[string]int64{"a": -1, "c": -50}, reconcile(t, producer.Service, consumer))
	producer.Append("a2-new", "a3-new", "b2")
	consumer.AwaitLetters("a2-new SEQUENCE_FORK", "a3-new BEHIND")
	consumer.Move("a", 1)
	consumer.AwaitEffects(append([]string{"a1", "a2", "a2-new", "a3-new", "b1", "b2"}, lost...)...)
	consumer.AwaitLetters()
}
