package inbox_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/parked"
)

// leaveBehind writes what a replica leaves that died a month ago, as it ran an event from its backlog.
func (w *world) leaveBehind(consumer, name string, appended time.Time) {
	w.t.Helper()
	streamName, sequence := parseName(name)
	stream := streamOf(streamName)
	w.exec(`
		WITH stored AS (
			INSERT INTO $.backlog (stream, turn, id, appended_at, size, event_version, closes_stream,
				consumer, tenant_id, source, topic, aggregate_id, event_id, event_type, digest)
			VALUES ($1::uuid, $2::int8, gen_random_uuid(), $3::timestamptz, 1, 1, false, $4::text, $5::text, $6::text, $7::text, $8::text, $9::text, '', '')
			RETURNING *, now() - interval '30 days' AS died
		), leased AS (
			INSERT INTO $.leases (stream, holder, expires_at, consumer) SELECT stream, id, died, consumer FROM stored
		)
		INSERT INTO $.runs (stream, id, holder, expires_at, deaths, consumer, tenant_id) SELECT stream, id, id, died, 1, consumer, tenant_id FROM stored`,
		parked.UUID(parked.Line(consumer, stream)), sequence, appended, consumer, stream.Tenant, stream.Source, stream.Topic, stream.Aggregate, name)
}

const workInHand = `
	SELECT 'backlog of ' || consumer FROM $.backlog UNION ALL SELECT 'lease of ' || consumer FROM $.leases
	UNION ALL SELECT 'run of ' || consumer FROM $.runs ORDER BY 1`

func TestMoveSkipsNoEventOfTheBacklog(t *testing.T) {
	w := newWorld(t)
	w.apply(w.consumer(inbox.Config{}), msg("tn-a/o#1"))
	w.leaveBehind("fulfillment", "tn-a/o#4", time.Now())
	require.ErrorContains(t, w.admin.Move(w.ctx, operator, "fulfillment", streamOf("tn-a/o"), 9), "backlog, not gone: move to 3")
	assert.Equal(t, 1, w.position("tn-a/o"))
	require.NoError(t, w.admin.Move(w.ctx, operator, "fulfillment", streamOf("tn-a/o"), 3))
}

func TestDropRemovesAConsumersWorkInHand(t *testing.T) {
	w := newWorld(t)
	for _, name := range []string{"kept", "retired"} {
		w.apply(w.consumer(inbox.Config{Name: name}), msg("tn-a/o#1"))
		w.leaveBehind(name, "tn-a/o#2", time.Now())
	}
	require.NoError(t, w.admin.Drop(w.ctx, operator, "retired"))
	assert.Equal(t, []string{"backlog of kept", "lease of kept", "run of kept"}, w.texts(workInHand))
}

func TestRetentionKeepsWhatTheBacklogNeeds(t *testing.T) {
	w := newWorld(t)
	w.apply(w.consumer(inbox.Config{}),
		msg("tn-a/closed#1", appendedAt(longAgo.Add(-time.Hour)), closing), msg("tn-a/later#0", appendedAt(longAgo.Add(time.Hour))))
	w.leaveBehind("fulfillment", "tn-a/closed#2", longAgo)
	assert.Equal(t, inbox.Pruned{Receipts: 1}, w.prune())
	assert.Equal(t, 1, w.count(`$.consumers, $.backlog WHERE pruned_through < appended_at`), "the stored event has not expired")
	assert.Equal(t, []string{"backlog of fulfillment", "run of fulfillment"}, w.texts(workInHand))

	w.exec(`DELETE FROM $.backlog`)
	assert.Equal(t, inbox.Pruned{Receipts: 1, Positions: 1}, w.prune())
	assert.Empty(t, w.texts(workInHand))
}
