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

	// Loading stops while the queued events of one tenant, or of all, have so many bytes.
	tenantBytes, totalBytes = 2 << 20, 8 << 20
	// One exchange is for so many tenants, and about so many streams or rows.
	exchangeTenants, exchangeSize = 64, 1024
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
	// Refill asks for the first backlog rows of leased streams, RefillRows of each at most.
	Refill     []Key
	RefillRows int
	// Due asks for parked rows that are due, with leases on their streams.
	Due []Want

	refilling []*stream
}

// Want asks for up to Limit of a tenant's rows, of any streams but those in Skip.
type Want struct {
	Tenant string
	Limit  int
	Skip   []Key
	// From leaves out backlog rows that were stored earlier.
	From time.Time
}

// Answer is what an exchange brought.
type Answer struct {
	// Tenants answers Survey.
	Tenants []StoredTenant
	// Found answers Search, with an entry for each row.
	Found []Found
	// Backlog answers Refill, and Empty has the streams that have no more rows for this replica.
	Backlog []*Event
	Empty   []Key
	// Parked answers Due.
	Parked []*Event
	Err    error
}

// StoredTenant is what one tenant has stored.
type StoredTenant struct {
	Name string
	// Oldest is zero if it has no backlog. Rows and Bytes answer Count.
	Oldest      time.Time
	Rows, Bytes int64
	HasDue      bool
}

// Found is a backlog row whose stream is now leased.
type Found struct {
	Tenant   string
	Stream   Key
	StoredAt time.Time
}

func (s *Scheduler) orderExchange() {
	w := &s.stored
	if w.exchange != nil || !s.reached(w.notBefore) {
		return
	}
	x := &Exchange{}
	if w.active {
		if x.Survey = s.reached(w.surveyAt); x.Survey {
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

func (s *Scheduler) wantRefills(x *Exchange) {
	w := &s.stored
	if w.paused {
		return
	}
	w.toRefill = slices.DeleteFunc(w.toRefill, func(st *stream) bool {
		switch {
		case !st.followsBacklog || st.fromBacklog > 0:
			st.needsRefill = false
		case st.tenant.queuedBytes >= tenantBytes || len(x.Refill) == exchangeSize:
			return false
		default:
			x.Refill, x.refilling = append(x.Refill, st.key), append(x.refilling, st)
		}
		return true
	})
	x.RefillRows = min(max(exchangeSize/max(len(x.Refill), 1), 4), 256)
}

// wantStreams gives the waiting tenants their turns. One that asked goes to the back.
func (s *Scheduler) wantStreams(x *Exchange) {
	w := &s.stored
	var asked []*tenant
	fairShare := max(2*exchangeSize/max(len(w.tenants), 1), 2)
	w.tenants = slices.DeleteFunc(w.tenants, func(t *tenant) bool {
		if t.waitsToLoad = !t.searchFrom.IsZero() || !t.dueAt.IsZero(); !t.waitsToLoad {
			return true
		}
		if len(asked) == exchangeTenants || t.queuedBytes >= tenantBytes || !s.want(x, t, fairShare) {
			return false
		}
		asked = append(asked, t)
		return true
	})
	w.tenants = append(w.tenants, asked...)
}

// want asks for more of a tenant's streams if those in memory are running low.
// It takes only a little ahead, which leaves the rest to other replicas.
func (s *Scheduler) want(x *Exchange, t *tenant, most int) (asked bool) {
	search, due := !t.searchFrom.IsZero() && !s.stored.paused, !t.dueAt.IsZero() && s.reached(t.dueAt)
	if (!search || t.spareBacklog > 0) && (!due || t.spareParked > 0) {
		return false
	}
	ahead := min(s.streamsAhead(t), most)
	var backlog, parked Want
	var backlogWaiting, parkedWaiting int
	for key, st := range t.leased {
		// A stream that is running or asleep cannot use a free slot.
		waiting := 0
		if st.running == 0 && st.wakeAt.IsZero() {
			waiting = 1
		}
		if st.followsBacklog {
			backlog.Skip, backlogWaiting = append(backlog.Skip, key), backlogWaiting+waiting
		}
		if st.fromParked > 0 {
			parked.Skip, parkedWaiting = append(parked.Skip, key), parkedWaiting+waiting
		}
	}
	t.spareBacklog, t.spareParked = backlogWaiting-ahead/2, parkedWaiting-ahead/2
	if search && t.spareBacklog <= 0 {
		backlog.Tenant, backlog.Limit, backlog.From = t.name, ahead, t.searchFrom
		x.Search, t.searchFrom, asked = append(x.Search, backlog), time.Time{}, true
	}
	if due && t.spareParked <= 0 {
		parked.Tenant, parked.Limit = t.name, ahead
		x.Due, t.dueAt, asked = append(x.Due, parked), time.Time{}, true
	}
	return asked
}

// streamsAhead is about how many of a tenant's streams would keep the slots busy while more are loaded.
func (s *Scheduler) streamsAhead(t *tenant) int {
	ahead := 0
	for i, l := range s.lanes {
		if cost := t.shares[i].cost; cost != 0 {
			ahead += l.Slots * int(patience) / int(cost)
		}
	}
	return min(max(ahead, 8), exchangeSize/2)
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
	// The search goes on from its last row. Rows that it passed by are found after the next survey.
	last := map[string]time.Time{}
	for _, found := range a.Found {
		if found.StoredAt.After(last[found.Tenant]) {
			last[found.Tenant] = found.StoredAt
		}
		st := s.streamOf(found.Stream, found.Tenant)
		st.followsBacklog = true
		s.refile(st)
		s.releaseUnlessHeld(found.Stream)
	}
	for _, want := range x.Search {
		if from, found := last[want.Tenant]; found {
			s.search(s.tenantOf(want.Tenant), from)
		}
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

// takeParked asks for more at once only if a limit may have cut the answer short.
func (s *Scheduler) takeParked(wants []Want, events []*Event) {
	loaded, bytes := map[string]int{}, 0
	for _, e := range events {
		s.load(e, inParked)
		loaded[e.Tenant]++
		bytes += e.Bytes
	}
	for _, want := range wants {
		if loaded[want.Tenant] >= want.Limit || bytes >= tenantBytes/4 {
			s.Due(want.Tenant, s.now)
		} else if loaded[want.Tenant] > 0 {
			s.DueAbout(want.Tenant, s.now)
		}
	}
}

func (s *Scheduler) takeSurvey(stored []StoredTenant, counted bool) {
	hasBacklog := map[*tenant]bool{}
	for _, found := range stored {
		t := s.tenantOf(found.Name)
		if found.HasDue {
			s.due(t, s.now)
		}
		if hasBacklog[t] = !found.Oldest.IsZero(); hasBacklog[t] {
			s.search(t, found.Oldest)
			if counted {
				t.rows, t.bytes = found.Rows, found.Bytes
			}
		}
	}
	if s.storing {
		return // the survey did not see those rows
	}
	for _, t := range s.tenants {
		if !hasBacklog[t] {
			t.rows, t.bytes = 0, 0
		}
		// Under steady traffic, a backlog that takes every arrival is never quite empty.
		t.bursting = t.bursting && t.rows > int64(s.streamsAhead(t))
	}
}

func (s *Scheduler) load(e *Event, from home) {
	if !s.stored.active {
		s.releaseUnlessHeld(e.Stream)
		return
	}
	st := s.streamOf(e.Stream, e.Tenant)
	e.home, st.followsBacklog = from, st.followsBacklog || from == inBacklog // a stop meanwhile has forgotten that
	s.enqueue(st, e)
	s.countLoaded(e, 1)
	if !st.wakeAt.IsZero() {
		st.wakeAt = s.now // it may have slept for want of this event
	}
	s.refile(st)
}
