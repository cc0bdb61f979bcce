package schedule

import (
	"maps"
	"time"
)

// tenantMemory is how long a quiet tenant is remembered.
const tenantMemory = 10 * time.Minute

type tenant struct {
	name   string
	seenAt time.Time
	// streams counts its streams in memory.
	streams int
	// shares has an entry for each lane.
	shares []share

	// rows and bytes estimate its backlog.
	rows, bytes int64
	// bursting sends its arrivals straight to the backlog, until that is nearly empty.
	bursting bool
	// changes counts what has happened to its leased streams.
	changes int
	// waitsToLoad is set while it is in storedWork.tenants.
	waitsToLoad bool
	// leased has its streams that this replica has a lease on.
	leased map[Key]*stream
	// queuedBytes is the size of its queued events that were loaded.
	queuedBytes int
}

// share is one tenant's part in one lane.
type share struct {
	fresh, retries readyList
	supplies       [supplyKinds]supply
	// searchedTo is how far searches have got in its backlog. They go on from there until rescanWait after rescannedAt.
	searchedTo, rescannedAt time.Time
	rescanWait              time.Duration
	// running counts the jobs that are busy with its events.
	running int
	// runningLarge is the size of its large events that are running.
	runningLarge int
	// cost is the recent time in a slot for one of its events, or 0 if that is unknown.
	cost time.Duration
	// finishedAt is when one of its events was last done, and failed says that its handler failed.
	finishedAt time.Time
	failed     bool
}

// isQuick reports whether the slots that the tenant takes will soon be free again.
func (sh *share) isQuick(now time.Time) bool {
	return sh.cost != 0 && sh.cost < patience/4 && now.Sub(sh.finishedAt) < patience
}

func (sh *share) hasRoomFor(e *Event) bool {
	return e.Bytes < largeEvent || sh.runningLarge < largeBytes
}

func (sh *share) countRunning(e *Event, change int) {
	if e.Bytes >= largeEvent {
		sh.runningLarge += change * e.Bytes
	}
}

// isTroubled reports whether its handlers are slow and then fail, as after a timeout.
func (sh *share) isTroubled() bool { return sh.failed && sh.cost >= patience/4 }

func (s *Scheduler) tenantOf(name string) *tenant {
	t := s.tenants[name]
	if t == nil {
		t = &tenant{name: name, shares: make([]share, len(s.lanes))}
		for i, l := range s.lanes {
			sh := &t.shares[i]
			sh.fresh.lane, sh.fresh.share = l, sh
			sh.retries.lane, sh.retries.share, sh.retries.retries = l, sh, true
		}
		s.tenants[name] = t
	}
	if name != s.lastTenant && len(s.tenants) > 1 {
		s.sharedUntil = s.now.Add(tenantMemory)
	}
	t.seenAt, s.lastTenant = s.now, name
	return t
}

func (s *Scheduler) forgetIdleTenants() {
	if s.now.Before(s.sweepAt) {
		return
	}
	s.sweepAt = s.now.Add(time.Minute)
	maps.DeleteFunc(s.tenants, func(_ string, t *tenant) bool {
		return t.streams == 0 && !t.waitsToLoad && s.now.Sub(t.seenAt) > tenantMemory
	})
}
