package inbox_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/pgtest"
)

func (w *world) status(actor, tenant string) inbox.Status {
	w.t.Helper()
	statuses, err := w.admin.Status(w.ctx, actor, tenant)
	require.NoError(w.t, err)
	require.Len(w.t, statuses, 1)
	return statuses[0]
}

func TestPausingATenant(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{})
	w.expect(c, msg("tn-a/o#1"), "applied")
	require.NoError(t, w.admin.Pause(w.ctx, operator, "fulfillment", "tn-a"))
	assert.Equal(t, []string{"duplicate", "waiting PAUSED", "waiting BEHIND", "waiting PAUSED"},
		w.apply(c, msg("tn-a/o#1"), msg("tn-a/o#2"), msg("tn-a/o#3"), msg("tn-a/unsequenced#0")))
	w.control(c)
	assert.Equal(t, []string{"tn-a"}, w.status("ops", "").PausedTenants)
	assert.Empty(t, w.status("responder of tn-b", "tn-b").PausedTenants)

	require.NoError(t, w.admin.Resume(w.ctx, operator, "fulfillment", "tn-a"))
	w.drain(c)
	assert.Equal(t, []string{"tn-a/o#1", "tn-a/o#2", "tn-a/o#3"}, w.effects("tn-a/o"))
	assert.Zero(t, w.count(`$.parked`))
	assert.Equal(t, []string{"pause done", "resume done"}, w.texts(`SELECT action || ' ' || outcome FROM $.audit ORDER BY id`))
}

func TestAPausedConsumerLeavesItsBacklogWithTheBroker(t *testing.T) {
	w, broker := newWorld(t), membus.New()
	c := w.consumer(inbox.Config{})
	w.drain(c)
	require.NoError(t, w.admin.Pause(w.ctx, operator, "fulfillment", deadletter.AllTenants))
	w.publish(broker, grid("tn-a", 5, 2)...)
	w.run(c, broker)
	w.await(1, `$.replicas, $.pauses WHERE seen_at > paused_at + interval '0.9 seconds'`)
	assert.Equal(t, 10, broker.Lag("fulfillment", "orders"))
	assert.Zero(t, w.count(`$.parked`)+w.count(`$.effects`))
	assert.True(t, w.status("ops", "").Paused)

	require.NoError(t, w.admin.Resume(w.ctx, operator, "fulfillment", deadletter.AllTenants))
	w.await(10, `$.effects`)
}

func TestMovePastAnEventThatIsGone(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{})
	w.apply(c, msg("tn-a/o#3"), msg("tn-a/o#4"))
	stream := streamOf("tn-a/o")
	assert.ErrorContains(t, w.admin.Move(w.ctx, operator, "fulfillment", stream, 3), "move to 2, or waive it")
	assert.ErrorContains(t, w.admin.Move(w.ctx, deadletter.Decision{Actor: "ops"}, "fulfillment", stream, 2), "needs a reason")
	assert.ErrorIs(t, w.admin.Move(w.ctx, operator, "misspelt", stream, 2), inbox.ErrNoConsumer)
	assert.Zero(t, w.position("tn-a/o"))

	require.NoError(t, w.admin.Move(w.ctx, operator, "fulfillment", stream, 2))
	w.drain(c)
	assert.Equal(t, []string{"tn-a/o#3", "tn-a/o#4"}, w.effects(""))
	assert.Equal(t, 1, w.count(`$.audit WHERE action = 'move' AND actor = 'ops' AND tenant_id = 'tn-a'`))
}

func TestMoveBackAppliesTheForks(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{})
	w.apply(c, grid("tn-a", 1, 3)...)
	assert.Equal(t, []string{"quarantined SEQUENCE_FORK", "quarantined SEQUENCE_FORK", "waiting BEHIND"},
		w.apply(c, msg("tn-a/o0#2", withID("new 2")), msg("tn-a/o0#3", withID("new 3")), msg("tn-a/o0#4", withID("new 4"))))
	require.NoError(t, w.admin.Move(w.ctx, operator, "fulfillment", streamOf("tn-a/o0"), 1))
	w.expect(c, msg("tn-a/o0#2"), "duplicate")
	w.drain(c)
	assert.Equal(t, []string{"new 2", "new 3", "new 4"}, w.effects("new"))
	assert.Empty(t, w.open())
}

func TestMoveBackOverAnAppliedEventIsRefused(t *testing.T) {
	w := newWorld(t)
	c, stream := w.consumer(inbox.Config{}), streamOf("tn-a/o0")
	w.apply(c, grid("tn-a", 1, 3)...)
	require.ErrorIs(t, w.admin.Move(w.ctx, operator, "fulfillment", stream, 2), inbox.ErrAlreadyApplied)
	assert.Zero(t, w.count(`$.audit`))
	w.expect(c, msg("tn-a/o0#4"), "applied")

	w.expect(c, msg("tn-a/o0#4", withID("new 4")), "quarantined SEQUENCE_FORK")
	require.ErrorIs(t, w.admin.Move(w.ctx, operator, "fulfillment", stream, 2), inbox.ErrAlreadyApplied, "nothing would be number 3")
	assert.Equal(t, 4, w.position("tn-a/o0"))
}

func TestMoveBackUndoesAMoveForward(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{})
	w.expect(c, msg("tn-a/o#1"), "applied")
	for _, to := range []int64{9, 1} {
		require.NoError(t, w.admin.Move(w.ctx, operator, "fulfillment", streamOf("tn-a/o"), to))
	}
	w.expect(c, msg("tn-a/o#2"), "applied")
}

func TestMoveAfterRestoreNeedsNoFork(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{})
	w.apply(c, grid("tn-a", 1, 3)...)
	require.NoError(t, w.admin.MoveAfterRestore(w.ctx, operator, "fulfillment", streamOf("tn-a/o0"), 1))
	w.expect(c, msg("tn-a/o0#2", withID("new 2")), "applied")
}

func TestPruneAndDropAreAuditedAsDoneOnlyOnceTheyAre(t *testing.T) {
	w := newWorld(t)
	w.apply(w.consumer(inbox.Config{}), msg("tn-a/o#1", appendedAt(longAgo)))
	w.exec(`
		UPDATE $.receipts SET applied_at = appended_at;
		CREATE TABLE $.obstacle (event_id text, consumer text, tenant_id text, source text,
			FOREIGN KEY (event_id, consumer, tenant_id, source) REFERENCES $.receipts);
		INSERT INTO $.obstacle SELECT event_id, consumer, tenant_id, source FROM $.receipts`)
	both := func() (pruneErr, dropErr error) {
		_, pruneErr = w.admin.Prune(w.ctx, operator, inbox.PruneRequest{})
		return pruneErr, w.admin.Drop(w.ctx, operator, "fulfillment")
	}
	const trail = `SELECT action || ' ' || outcome FROM $.audit ORDER BY id`

	pruneErr, dropErr := both()
	require.Error(t, pruneErr)
	require.Error(t, dropErr)
	assert.Equal(t, []string{"prune requested", "drop requested"}, w.texts(trail))

	w.exec(`DROP TABLE $.obstacle`)
	require.NoError(t, errors.Join(both()))
	assert.Equal(t, []string{"prune requested", "prune done", "drop requested", "drop done"}, w.texts(trail)[2:])
}

func TestDropRemovesOneConsumer(t *testing.T) {
	w := newWorld(t)
	retired := w.consumer(inbox.Config{Name: "retired"})
	for _, c := range []*inbox.Consumer{retired, w.consumer(inbox.Config{})} {
		w.apply(c, msg("tn-a/o#1"), msg("tn-a/o#3"))
	}
	stop := w.run(retired, nil)
	w.await(1, `$.replicas`)
	assert.ErrorContains(t, w.admin.Drop(w.ctx, operator, "retired"), "is running")
	stop()
	require.NoError(t, w.admin.Drop(w.ctx, operator, "retired"))
	assert.Equal(t, []string{"fulfillment", "fulfillment", "fulfillment", "fulfillment"}, w.texts(`
		SELECT consumer FROM $.receipts UNION ALL SELECT consumer FROM $.positions
		UNION ALL SELECT owner FROM $.parked UNION ALL SELECT name FROM $.consumers`))
}

func TestAdminKeepsTenantsApart(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{})
	w.run(c, nil)
	w.apply(c, msg("tn-a/o#1", withID("evt")), msg("tn-b/o#1", withID("evt")), msg("tn-b/o#2"))
	w.apply(c, msg("tn-b/o#2"))
	pgtest.Eventually(t, func() bool { return w.status("ops", "").Duplicates == 1 })
	assert.Equal(t, 1, w.status("ops", "").Replicas)

	const actor = "responder of tn-a"
	assert.Equal(t, inbox.Status{Consumer: "fulfillment", Topics: []string{"orders"}, Replicas: 1, PausedTenants: []string{}}, w.status(actor, "tn-a"))
	receipts, err := w.admin.Receipts(w.ctx, actor, "tn-a", "evt")
	require.NoError(t, err)
	require.Len(t, receipts, 1)
	assert.Equal(t, []any{"tn-a", inbox.Applied, int64(1)}, []any{receipts[0].TenantID, receipts[0].Result, receipts[0].Position})
	positions, err := w.admin.Positions(w.ctx, actor, "fulfillment", streamOf("tn-a/unseen"), streamOf("tn-a/o"))
	require.NoError(t, err)
	assert.Equal(t, []int64{0, 1}, []int64{positions[0].LastSequence, positions[1].LastSequence})
	var all []inbox.Position
	for position, err := range w.admin.AllPositions(w.ctx, actor, "tn-a") {
		require.NoError(t, err)
		all = append(all, position)
	}
	assert.Equal(t, positions[1:], all)

	decision := deadletter.Decision{Actor: actor, Reason: "test"}
	_, statusErr := w.admin.Status(w.ctx, actor, "")
	_, receiptsErr := w.admin.Receipts(w.ctx, actor, "tn-b", "evt")
	_, positionsErr := w.admin.Positions(w.ctx, actor, "fulfillment", streamOf("tn-a/o"), streamOf("tn-b/o"))
	_, pruneErr := w.admin.Prune(w.ctx, decision, inbox.PruneRequest{})
	for _, err := range []error{
		statusErr, receiptsErr, positionsErr, pruneErr,
		w.admin.Pause(w.ctx, decision, "fulfillment", ""), w.admin.Resume(w.ctx, decision, "fulfillment", "tn-b"),
		w.admin.Move(w.ctx, decision, "fulfillment", streamOf("tn-b/o"), 9), w.admin.Drop(w.ctx, decision, "fulfillment"),
	} {
		assert.ErrorIs(t, err, deadletter.ErrDenied)
	}
	assert.Equal(t, 5, w.count(`$.audit WHERE outcome = 'denied'`))
}

func TestMoveSeesAParkedEventPastAQueuedRepeat(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{})
	w.apply(c, msg("tn-a/o#1"), msg("tn-a/o#3"))
	w.publish(inbox.NewDirect(c), msg("tn-a/o#1"))
	assert.ErrorContains(t, w.admin.Move(w.ctx, operator, "fulfillment", streamOf("tn-a/o"), 3), "move to 2, or waive it")
	w.drain(c)
	assert.Equal(t, []string{"tn-a/o#3 quarantined SEQUENCE_GAP"}, w.open())
}
