package run

import (
	"math"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/parcelflow/waybill/inbox/internal/decide"
	"github.com/parcelflow/waybill/inbox/internal/schedule"
	"github.com/parcelflow/waybill/inbox/internal/work"
	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/retry"
)

// A death is the whole process's, so all of its consumers share these gates.
var (
	// processGate is held in part by every job that runs handlers, and in whole for an event's last chance.
	processGate = semaphore.NewWeighted(wholeProcess)
	// suspectGate lets one suspect run at a time.
	suspectGate = semaphore.NewWeighted(1)
)

const wholeProcess = math.MaxInt32

// gated runs fn, which calls the events' handlers, with the care that the first
// of them needs. A suspect comes by itself. If it returns false, it has handed them back.
func (j *job) gated(events []*work.Event, fn func()) bool {
	care, part := decide.CareFor(events[0].Deaths), int64(1)
	if care != decide.Ordinary {
		// Waiting here would keep a slot from the events that are no suspects.
		if !suspectGate.TryAcquire(1) {
			j.report(j.take(events...), schedule.Report{Status: schedule.Again, Wait: 20 * time.Millisecond})
			return false
		}
		defer suspectGate.Release(1)
	}
	if care == decide.LastChance {
		part = wholeProcess
	}
	if processGate.Acquire(j.order.Stop, part) != nil {
		j.report(j.take(events...), again)
		return false
	}
	defer processGate.Release(part)
	fn()
	return true
}

// guarded is gated for transactional handlers. After a death it records their
// runs too, so that another death makes suspects of these events alone. The
// caller must hold no connection, which those who have the gate may need.
func (j *job) guarded(events []*work.Event, fn func()) {
	store, isSuspect := j.runner.Store, decide.CareFor(events[0].Deaths) != decide.Ordinary
	j.gated(events, func() {
		var err error
		switch {
		case isSuspect:
			err = store.BeginSuspectRun(j.ctx, events[0])
		case j.order.Watchful:
			err = store.BeginRuns(j.ctx, events)
		default:
			fn()
			return
		}
		if err != nil && !pg.IsBadContent(err) {
			j.stumble(j.take(events...), err)
			return
		}
		fn()
		j.endRuns(events)
	})
}

func (j *job) endRuns(events []*work.Event) {
	ctx, cancel := retry.WithGrace(j.ctx, time.Second)
	defer cancel()
	j.runner.Observer.Warn(j.ctx, "record the end of a run", j.runner.Store.EndRuns(ctx, events))
}
