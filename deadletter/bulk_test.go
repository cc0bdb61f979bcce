package deadletter_test

import (
	"context"
	"flag"
	"fmt"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/lettertest"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/internal/retry"
)

var letters = flag.Int("letters", 600, "how many dead letters TestReplayAllUnderLiveTraffic replays")

func quarantineMany(s *lettertest.Service, count int) {
	for from := 0; from < count; from += 1000 {
		var events []envelope.Event
		for i := from; i < min(from+1000, count); i++ {
			events = append(events, s.Event("tn-a", fmt.Sprint("ord-", i), 1, order{Problem: "no depot"}))
		}
		s.Deliver(events...)
	}
}

func TestReplayAllUnderLiveTraffic(t *testing.T) {
	t.Parallel()
	s, ctx := lettertest.New(t), t.Context()
	quarantineMany(s, *letters)
	s.Deliver(s.Event("tn-a", "ord-0", 2, order{}))
	other := s.Quarantine("tn-b", "ord-other")
	s.Fixed.Store(true)
	s.RunConsumer()
	live := 0
	stopTraffic := pgtest.Go(t, func(ctx context.Context) error {
		for ok := true; ok; ok = retry.Sleep(ctx, 10*time.Millisecond) {
			live++
			message := s.Message(s.Event("tn-b", "ord-live", int64(live), order{Note: "live"}))
			if err := s.Bus.Publish(context.WithoutCancel(ctx), []bus.Message{message})[0].Err; err != nil {
				return err
			}
		}
		return nil
	})

	filter := deadletter.Filter{Tenant: "tn-a"}
	dry := must(s.Registry.ReplayAll(ctx, by(alice), filter, deadletter.BulkOptions{DryRun: true}))(t)
	assert.EqualValues(t, *letters, dry.Matched)
	assert.Zero(t, s.Count("audit"))

	var progress []int64
	var peakHeap uint64
	start := time.Now()
	result := must(s.Registry.ReplayAll(ctx, by(alice), filter, deadletter.BulkOptions{Progress: func(r deadletter.BulkResult) {
		var memory runtime.MemStats
		runtime.ReadMemStats(&memory)
		progress, peakHeap = append(progress, r.Requested), max(peakHeap, memory.HeapAlloc)
	}}))(t)
	requested := time.Since(start)
	assert.EqualValues(t, *letters, result.Requested)
	assert.Greater(t, len(progress), 1)
	assert.IsIncreasing(t, progress)

	for applied := 0; applied <= *letters; { // each wait is for progress, so any size has time enough
		before := applied
		pgtest.Eventually(t, func() bool {
			time.Sleep(time.Duration(*letters) * 5 * time.Microsecond) // counting is not free
			applied = s.Count("effects WHERE note = ''")
			return applied > before
		})
	}
	stopTraffic()
	t.Logf("requested in %v, applied in %v, peak heap %d MB; %d of %d live events applied by then",
		requested, time.Since(start), peakHeap>>20, s.Count("effects WHERE note = 'live'"), live)
	s.AwaitCount(live, "effects WHERE note = 'live'")
	assert.Equal(t, *letters+1, s.Count("effects WHERE note = ''"))
	assert.Equal(t, *letters, s.Count("audit WHERE action = 'outcome' AND outcome = 'applied'"))
	assert.Equal(t, []string{"ord-0.1", "ord-0.2"},
		pgtest.Column[string](t, s.Pool, `SELECT event_id FROM `+s.Schema+`.effects WHERE event_id LIKE 'ord-0.%' ORDER BY id`))
	assert.Equal(t, deadletter.Quarantined, evidence(t, s, other).State)
}

func TestReplayAllAsksOnceForLettersThatFailAgain(t *testing.T) {
	t.Parallel()
	s := lettertest.New(t)
	quarantineMany(s, 510)
	s.RunConsumer()
	result := must(s.Registry.ReplayAll(t.Context(), by(operator), deadletter.Filter{}, deadletter.BulkOptions{Progress: func(r deadletter.BulkResult) {
		s.AwaitCount(int(r.Requested), "audit WHERE outcome = 'quarantined'")
		// One of them moves to the end of the order, as when its stream becomes known.
		pgtest.Exec(t, s.Pool, `UPDATE `+s.Schema+`.parked SET tenant_id = 'tn-z' WHERE event_id = 'ord-0.1'`)
		s.Quarantine("tn-z", fmt.Sprint("late-", r.Requested))
	}}))(t)
	assert.EqualValues(t, 510, result.Requested)
	assert.Equal(t, 510, s.Count("audit WHERE outcome = 'requested'"))
}

func TestWaiveAllWaitsForALockedLetterWithoutHoldingOthers(t *testing.T) {
	t.Parallel()
	s, ctx := lettertest.New(t), t.Context()
	quarantineMany(s, 3)
	s.Deliver(s.Event("tn-a", "ord-0", 2, order{}))
	filter := deadletter.Filter{Tenant: "tn-a"}
	assert.ErrorIs(t, errorOf(s.Registry.WaiveAll(ctx, deadletter.Decision{Actor: alice}, filter, deadletter.BulkOptions{})), deadletter.ErrInvalid)

	owner := must(s.Pool.Begin(ctx))(t)
	defer owner.Rollback(ctx)
	pgtest.Exec(t, owner, `SELECT FROM `+s.Schema+`.parked WHERE event_id = 'ord-1.1' FOR UPDATE`)
	result := must(s.Registry.WaiveAll(ctx, by(alice), filter, deadletter.BulkOptions{Progress: func(r deadletter.BulkResult) {
		if r.Requested == 2 {
			pgtest.Exec(t, owner, `SELECT FROM `+s.Schema+`.parked FOR UPDATE NOWAIT`)
			require.NoError(t, owner.Commit(ctx))
		}
	}}))(t)
	assert.EqualValues(t, 3, result.Requested)

	s.RunConsumer()
	s.AwaitCount(3, "parked WHERE state = 'waived'")
	s.AwaitCount(1, "effects WHERE event_id = 'ord-0.2'") // only dead letters are waived by default
}
