package schedule

import (
	"maps"
	"slices"
	"time"
)

const (
	// surveyInterval is how soon a replica finds work that others have stored. Leases are renewed as often.
	surveyInterval = time.Second
	// countInterval is how often the backlog is counted, which takes a pass over it.
	countInterval = 5 * time.Second
	// tidyDelay lets finished rows gather, to be deleted together.
	tidyDelay = 20 * time.Millisecond
)

// Exchange orders one visit to the stored work. Its parts are to be done in this order.
type Exchange struct {
	// Finished have outcomes, so their backlog rows are to be deleted.
	Finished []*Event
	// Release and Renew are leases.
	Release, Renew []Key
	// Survey asks which tenants have stored work, and Count also how much.
	Survey, Count bool
	// Search asks for leases on streams that have backlog rows.
	Search []Want
	// Refill asks for the first backlog rows of leased streams. RefillRows has the most for each.
	Refill     []Key
	RefillRows []int
	// Due asks for parked rows that are due, with leases on their streams.
	Due []Want

	refilling []*stream
}

// Want asks for up to Limit of a tenant's rows that would run in one lane, of any streams but those in Skip.
type Want struct {
	Tenant string
	Lane   int
	Limit  int
	Skip   []Key
	// From leaves out backlog rows that were stored earlier.
	From time.Time
	// Retries asks for the due rows that are retries, in place of those that are not.
	Retries bool
}

// Answer is what an exchange brought.
type Answer struct {
	// Tenants answers Survey.
	Tenants []StoredTenant
	// Found answers Search, in its order.
	Found []Found
	// Backlog answers Refill, and Empty has the streams that have no more rows for this replica.
	Backlog []*Event
	Empty   []Key
	// Parked answers Due.
	Parked []*Event
	Err    error
}

// StoredTenant is one kind of thing that a tenant has stored.
type StoredTenant struct {
	Name string
	// Oldest is set for its backlog. Rows and Bytes answer Count.
	Oldest      time.Time
	Rows, Bytes int64
	// Otherwise it has due rows, which are retries or not.
	Retries bool
}

// Found is how far a search of the backlog got.
type Found struct {
	// Streams are now leased.
	Streams []Key
	// To is when the last row that it looked at was stored, and More says that it stopped before the end.
	To   time.Time
	More bool
	// Took grows with the rows that were of no use, and with deleted ones that an old snapshot keeps.
	Took time.Duration
}

func (s *Scheduler) orderExchange() {
	w := &s.stored
	if w.exchange != nil || !s.reached(w.notBefore) {
		return
	}
	x := &Exchange{}
	if w.active {
		if x.Survey = s.reached(w.surveyAt); x.Survey {
			s.evictStuck()
			w.surveyAt, x.Renew = s.now.Add(surveyInterval), slices.Collect(maps.Keys(w.leased))
			if x.Count = !s.now.Before(w.countAt); x.Count {
				w.countAt = s.now.Add(countInterval)
			}
		}
		if w.queuedBytes < totalBytes {
			s.wantRefills(x)
			s.wantStreams(x)
		}
	}
	if !x.Survey && len(x.Search)+len(x.Refill)+len(x.Due) == 0 &&
		(len(w.finished)+len(w.released) == 0 || w.active && !s.reached(w.tidyAt)) {
		return
	}
	x.Finished, x.Release = w.finished, slices.DeleteFunc(w.released, func(key Key) bool { return w.leased[key] != nil })
	w.finished, w.released, w.tidyAt = nil, nil, s.now.Add(tidyDelay)
	w.exchange, s.orders.Exchange = x, x
}

// Exchanged answers the Exchange order.
func (s *Scheduler) Exchanged(now time.Time, a Answer) {
	s.now = now
	w, x := &s.stored, s.stored.exchange
	w.exchange = nil
	if a.Err == nil {
		s.take(x, a)
	} else if w.active {
		w.finished, w.notBefore = append(w.finished, x.Finished...), now.Add(surveyInterval)
	}
	for _, st := range x.refilling {
		st.needsRefill = false
		s.refile(st)
	}
}

func (s *Scheduler) take(x *Exchange, a Answer) {
	for _, e := range x.Finished {
		t := e.stream.tenant
		t.rows, t.bytes = max(t.rows-1, 0), max(t.bytes-int64(e.Bytes), 0)
	}
	if x.Survey {
		s.takeSurvey(a.Tenants, x.Count)
	}
	for i, found := range a.Found {
		s.takeFound(x.Search[i], found)
	}
	for _, key := range a.Empty {
		if st := s.streams[key]; st != nil && st.fromBacklog == 0 {
			st.followsBacklog = false
		}
	}
	for _, e := range a.Backlog {
		s.load(e, inBacklog)
	}
	s.takeParked(x.Due, a.Parked)
}

func (s *Scheduler) takeFound(want Want, found Found) {
	for _, key := range found.Streams {
		st := s.streamOf(key, want.Tenant)
		st.followsBacklog, st.lane = true, want.Lane
		s.refile(st)
		s.releaseUnlessHeld(key)
	}
	t := s.tenantOf(want.Tenant)
	sh := &t.shares[want.Lane]
	if found.Took > slowSearch {
		sh.rescanWait = min(sh.rescanWait+rescanFactor*found.Took, longestRescanWait)
	}
	if found.To.After(sh.searchedTo) {
		sh.searchedTo = found.To
	}
	if found.More {
		s.expect(t, &sh.supplies[backlogRows], found.To)
	}
}

// takeParked asks for more at once only if a limit may have cut the answer short.
func (s *Scheduler) takeParked(wants []Want, events []*Event) {
	loaded, bytes := map[string]int{}, 0
	for _, e := range events {
		s.load(e, inParked)
		loaded[e.Tenant]++
		bytes += e.Bytes
	}
	for _, want := range wants {
		t, at := s.tenantOf(want.Tenant), s.now
		if loaded[want.Tenant] < want.Limit && bytes < tenantBytes/4 {
			at = About(at)
		}
		if loaded[want.Tenant] > 0 || bytes >= tenantBytes/4 {
			s.expect(t, &t.shares[want.Lane].supplies[dueRows(want.Retries)], at)
		}
	}
}

func (s *Scheduler) takeSurvey(stored []StoredTenant, counted bool) {
	hasBacklog := map[*tenant]bool{}
	for _, found := range stored {
		if found.Oldest.IsZero() {
			s.Due(found.Name, found.Retries, s.now)
			continue
		}
		t := s.tenantOf(found.Name)
		if hasBacklog[t] = true; counted {
			t.rows, t.bytes = found.Rows, found.Bytes
		}
		s.searchAgain(t, found.Oldest)
	}
	if s.storing {
		return // the survey did not see those rows
	}
	for _, t := range s.tenants {
		if !hasBacklog[t] {
			t.rows, t.bytes = 0, 0
		}
		// Under steady traffic, a backlog that takes every arrival is never quite empty.
		ahead := 0
		for i := range t.shares {
			ahead += s.streamsAhead(t, i)
		}
		t.bursting = t.bursting && t.rows > int64(ahead)
	}
}

func (s *Scheduler) load(e *Event, from home) {
	if !s.stored.active {
		s.releaseUnlessHeld(e.Stream)
		return
	}
	st := s.streamOf(e.Stream, e.Tenant)
	e.home, st.followsBacklog = from, st.followsBacklog || from == inBacklog // a stop meanwhile has forgotten that
	st.movedAt = s.now
	s.enqueue(st, e)
	s.countLoaded(e, 1)
	if !st.wakeAt.IsZero() {
		st.wakeAt = s.now // it may have slept for want of this event
	}
	s.refile(st)
}
