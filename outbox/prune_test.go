package outbox_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

func (f *fixture) age(by string) {
	f.exec(`UPDATE waybill.publications SET recorded_at = recorded_at - $1::text::interval`, by)
	f.exec(`UPDATE waybill.events SET appended_at = appended_at - $1::text::interval`, by)
}

func TestF14_ConcurrentPruningSparesWhatIsNotPublished(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	late := f.begin(note("late", "late"))
	f.append(note("a", "dead"), note("a", "behind"), note("r", "retried"))
	f.append(series(billed, "s", 5000, 50)...)
	f.failing(bus.ErrRejected, "dead", "retried")
	f.drain()
	require.NoError(t, late.Commit(ctx))
	f.age("8 days")

	dry, err := f.admin.Prune(ctx, deadletter.Decision{Actor: "ops"}, outbox.PruneRequest{DryRun: true})
	require.NoError(t, err)
	assert.EqualValues(t, 5000, dry.Events)
	_, err = f.admin.Prune(ctx, deadletter.Decision{Actor: "ops"}, outbox.PruneRequest{})
	require.ErrorContains(t, err, "needs a reason")
	require.Equal(t, 5004, f.count(`waybill.events`))

	var replicas errgroup.Group
	var deleted atomic.Int64
	for range 3 {
		replicas.Go(func() error {
			pruned, err := f.admin.Prune(ctx, ops, outbox.PruneRequest{})
			deleted.Add(pruned.Events)
			return err
		})
	}
	require.NoError(t, replicas.Wait())
	assert.EqualValues(t, 5000, deleted.Load())
	assert.Equal(t, 3, f.count(`waybill.audit WHERE action = 'prune' AND outcome = 'done'`))

	// The window counts from the publication, however old the event.
	f.heal()
	f.replay("retried")
	f.drain()
	_, err = f.admin.Prune(ctx, ops, outbox.PruneRequest{})
	require.NoError(t, err)
	assert.Equal(t, []string{"late", "dead", "behind", "retried"}, f.texts(`SELECT event_id FROM waybill.events ORDER BY position`))
	assert.Equal(t, outbox.Published, f.publication("late").State)
	assert.EqualValues(t, 101, f.append(draft(billed, "tn-a", "s0", ""))[0].AggregateSequence, "counters stay")
}

func TestF15_TablesLevelOffUnderSteadyLoad(t *testing.T) {
	f := setUp(t)
	f.bus.SetFaults(membus.Faults{LoseAck: func(bus.Message) bool { return len(f.bus.Messages("orders")) == 1 }})
	f.run(outbox.RelayConfig{ReplayWindow: 50 * time.Millisecond})
	// Each wave is gone, with all its traces, while later ones keep coming.
	for wave := range 4 {
		id := f.append(note("a", fmt.Sprint("wave-", wave)))[0].EventID
		pgtest.Eventually(t, func() bool {
			f.append(note("a", ""), note("b", ""))
			return f.count(`waybill.events WHERE event_id = $1::text`, id) == 0
		})
	}
	pgtest.Eventually(t, func() bool {
		return f.count(`waybill.events`)+f.count(`waybill.publications`)+f.count(`waybill.parked`) == 0
	})
	assert.Equal(t, 1, f.count(`waybill.checkpoint`))
	assert.Equal(t, 2, f.count(`waybill.streams`))
}

func TestEventsStayUntilTheArchiveHasThem(t *testing.T) {
	f, log := setUp(t), &logbook{}
	stored := f.append(note("a", "a1"), note("a", "a2"))
	var full atomic.Bool
	full.Store(true)
	var mu sync.Mutex
	var archived []envelope.Event
	f.run(outbox.RelayConfig{ReplayWindow: 20 * time.Millisecond, Logger: log.logger(), Archive: func(_ context.Context, events []envelope.Event) error {
		if full.Load() {
			return errors.New("the archive is full")
		}
		mu.Lock()
		defer mu.Unlock()
		archived = append(archived, events...)
		return nil
	}})
	log.await(t, "the archive is full")
	stored = append(stored, f.append(note("a", "a3"))...)
	f.awaitPublished("a1 a2 a3")
	_, err := f.admin.Prune(t.Context(), ops, outbox.PruneRequest{OlderThan: time.Microsecond})
	require.ErrorContains(t, err, "the relay archives")
	require.Equal(t, 3, f.count(`waybill.events`))

	full.Store(false)
	pgtest.Eventually(t, func() bool { return f.count(`waybill.events`) == 0 })
	mu.Lock()
	defer mu.Unlock()
	assert.Equal(t, stored, archived)
}

func TestUnfinishedRepublishKeepsItsEvents(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	f.append(note("a", "a1"))
	f.drain()
	_, err := f.admin.Republish(ctx, ops, outbox.RepublishRequest{})
	require.NoError(t, err)
	f.exec(`UPDATE waybill.republishes SET requested_at = requested_at - '2 hours'::interval`)
	f.age("7 days 1 hour")
	for _, want := range []int64{0, 1} {
		pruned, err := f.admin.Prune(ctx, ops, outbox.PruneRequest{})
		require.NoError(t, err)
		assert.Equal(t, want, pruned.Events)
		f.drain()
	}
	assert.Equal(t, "a1 a1", f.published())
}

func TestPruningByAgeAloneIsExplicitAndNeedsNoRelay(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	f.append(series(noted, "s", 2500, 5)...)
	f.age("8 days")
	f.append(note("a", "young"))
	for _, step := range []struct {
		request outbox.PruneRequest
		want    int64
	}{
		{outbox.PruneRequest{}, 0},
		{outbox.PruneRequest{ByAgeAlone: true, DryRun: true}, 2500},
		{outbox.PruneRequest{ByAgeAlone: true}, 2500},
	} {
		pruned, err := f.admin.Prune(ctx, ops, step.request)
		require.NoError(t, err)
		assert.Equal(t, step.want, pruned.Events)
	}
	f.run(outbox.RelayConfig{})
	f.awaitPublished("young")
	_, err := f.admin.Prune(ctx, ops, outbox.PruneRequest{ByAgeAlone: true})
	assert.ErrorContains(t, err, "a relay is live")
}

func TestRepairOutlivesItsEvent(t *testing.T) {
	f, ctx, log := setUp(t), t.Context(), &logbook{}
	f.append(note("a", "a1"))
	f.failing(bus.ErrRejected, "a1")
	f.drain()
	f.heal()
	_, err := f.registry.Repair(ctx, ops, f.publication("a1").LetterID, deadletter.Repair{Body: []byte(`"mended"`)})
	require.NoError(t, err)
	f.drain()
	f.age("7 days 1 hour")
	f.exec(`UPDATE waybill.parked SET closed_at = closed_at - '7 days 1 hour'::interval`)
	const mended = `waybill.parked WHERE repair_body IS NOT NULL`

	// Two things keep an event past its window: an archive that fails, and an unfinished republish.
	stop := f.run(outbox.RelayConfig{Logger: log.logger(), Archive: func(context.Context, []envelope.Event) error { return errors.New("full") }})
	log.await(t, "retention failed")
	stop()
	require.Equal(t, 1, f.count(mended))

	_, err = f.admin.Republish(ctx, ops, outbox.RepublishRequest{})
	require.NoError(t, err)
	f.exec(`UPDATE waybill.republishes SET requested_at = requested_at - '2 hours'::interval, due_at = 'infinity';
		INSERT INTO waybill.republishes (id, tenant_id, source, topic, aggregate_id, next_position, end_position, events, due_at, finished_at)
		VALUES (gen_random_uuid(), '*', '', '', '', 0, 0, 0, NULL, now() - '8 days'::interval)`)
	stop = f.run(outbox.RelayConfig{})
	pgtest.Eventually(t, func() bool { return f.count(`waybill.republishes`) == 1 }, "a pass of retention ends with old requests")
	stop()
	f.exec(`UPDATE waybill.republishes SET due_at = now()`)
	f.drain()
	assert.Equal(t, "a1 a1", f.published(), "not a marker, which a new consumer would skip")

	f.run(outbox.RelayConfig{})
	pgtest.Eventually(t, func() bool { return f.count(`waybill.events`)+f.count(mended) == 0 })
}

func TestArchiveThatPanicsKeepsItsEvents(t *testing.T) {
	f, log := setUp(t), &logbook{}
	f.append(note("a", "a1"))
	f.run(outbox.RelayConfig{ReplayWindow: 20 * time.Millisecond, Logger: log.logger(), Archive: func(context.Context, []envelope.Event) error {
		panic("no bucket")
	}})
	log.await(t, "no bucket")
	f.append(note("a", "a2"))
	f.awaitPublished("a1 a2")
	assert.Equal(t, 2, f.count(`waybill.events`))
}

func TestPruneKeepsEventsAsLongAsTheRelayDoes(t *testing.T) {
	const day = 24 * time.Hour
	f, ctx := setUp(t), t.Context()
	prunable := func() int64 {
		pruned, err := f.admin.Prune(ctx, ops, outbox.PruneRequest{DryRun: true})
		require.NoError(t, err)
		return pruned.Events
	}
	stop := f.run(outbox.RelayConfig{ReplayWindow: 20 * day, Archive: func(context.Context, []envelope.Event) error { return nil }})
	f.append(note("a", "a1"))
	f.settled()
	stop()
	f.drain() // with no settings
	f.exec(`UPDATE waybill.publications SET recorded_at = now() - $1::interval`, 19*day)
	assert.Zero(t, prunable())
	f.exec(`UPDATE waybill.publications SET recorded_at = now() - $1::interval`, 21*day)
	assert.EqualValues(t, 1, prunable())
	_, err := f.admin.Prune(ctx, ops, outbox.PruneRequest{})
	require.ErrorContains(t, err, "the relay archives")

	f.exec(`UPDATE waybill.lease SET replay_window = NULL, expires_at = 'infinity'`) // as an older build leaves it
	_, err = f.admin.Prune(ctx, ops, outbox.PruneRequest{DryRun: true})
	assert.ErrorContains(t, err, "set PruneRequest.OlderThan")
}
