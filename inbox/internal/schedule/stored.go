package schedule

import (
	"slices"
	"time"
)

// storedWork is the scheduler's view of the backlog and of the parked rows.
type storedWork struct {
	// active is set while the consumer runs, and paused while an operator has paused it.
	active, paused bool
	// tenants may have rows to load, in the order of their turns.
	tenants []*tenant
	// leased has the streams that this replica has a lease on.
	leased map[Key]*stream
	// events counts the events in memory that no batch waits for, and queuedBytes the size of the queued ones.
	events, queuedBytes int

	// These wait for the next exchange.
	finished  []*Event
	released  []Key
	toRefill  []*stream
	exchange  *Exchange
	notBefore time.Time

	surveyAt, countAt, tidyAt time.Time
}

// Start begins to load stored work, and to set slow events aside.
func (s *Scheduler) Start() { s.stored.active = true }

// Stop ends what Start began. What is running goes on, until [Scheduler.Stopped].
func (s *Scheduler) Stop() {
	s.stored.active, s.stored.notBefore, s.stored.surveyAt = false, time.Time{}, time.Time{}
	for _, st := range s.stored.leased {
		s.dropLoaded(st)
		s.refile(st)
	}
}

// Stopped reports whether all stored work has left memory, and its leases are given up.
func (s *Scheduler) Stopped() bool {
	w := &s.stored
	return w.events == 0 && w.exchange == nil && !s.storing && len(w.finished)+len(w.released) == 0
}

// RunsStored reports whether an event that no batch waits for is running, or may be soon.
func (s *Scheduler) RunsStored() bool { return s.stored.events > 0 || s.storing }

// SetPaused leaves the backlog where it is, or takes it up again.
func (s *Scheduler) SetPaused(paused bool) { s.stored.paused = paused }

func (s *Scheduler) countLoaded(e *Event, change int) {
	switch e.home {
	case inBacklog:
		e.stream.fromBacklog += change
	case inParked:
		e.stream.fromParked += change
	default:
		return
	}
	s.stored.events += change
}

// dropLoaded forgets the queued events of a stream that can be loaded again.
func (s *Scheduler) dropLoaded(st *stream) {
	for _, e := range slices.Clone(st.queue) {
		if e.batch == nil {
			s.drop(e)
		}
	}
}

// refileStored keeps a stream leased for as long as it has stored work here.
func (s *Scheduler) refileStored(st *stream) {
	w, t := &s.stored, st.tenant
	if w.leased[st.key] == st {
		t.changes++
	}
	if st.followsBacklog && st.fromBacklog == 0 {
		if st.followsBacklog = w.active; w.active && !st.needsRefill {
			st.needsRefill = true
			w.toRefill = append(w.toRefill, st)
		}
	}
	switch needsLease, isLeased := st.followsBacklog || st.fromParked > 0, w.leased[st.key] == st; {
	case needsLease && !isLeased:
		if t.leased == nil {
			t.leased = map[Key]*stream{}
		}
		w.leased[st.key], t.leased[st.key] = st, st
	case isLeased && !needsLease:
		delete(w.leased, st.key)
		delete(t.leased, st.key)
		w.released = append(w.released, st.key)
	}
}

func (s *Scheduler) releaseUnlessHeld(key Key) {
	if s.stored.leased[key] == nil {
		s.stored.released = append(s.stored.released, key)
	}
}
