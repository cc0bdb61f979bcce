package schedule

import "time"

// A batch that keeps every slot busy is judged by its pace. Storing an event
// takes some 50 µs, so it pays only when handling one takes much longer.
const (
	paceWindow = 5 * patience
	// burstPace is too slow if one of several tenants has most of the batch, and slowPace is too slow in any case.
	burstPace = 150 * time.Microsecond
	slowPace  = 700 * time.Microsecond
	// Less work than longBatch is no sign that more waits with the broker.
	longBatch = patience / 2
)

// SetAside orders events to be stored in the backlog. After an error, any of them may be there.
type SetAside struct {
	Events []*Event
	// Lease has the streams that are running here meanwhile.
	Lease []Key
}

// joinsBacklog reports whether an event that has just arrived should not wait in memory.
func (s *Scheduler) joinsBacklog(e *Event) bool {
	st := e.stream
	if !e.batch.Impatient {
		return st.running > 0 && st.calling
	}
	return s.stored.active && (st.followsBacklog || st.tenant.bursting)
}

// review sets aside what is left of a batch when waiting for it would leave
// slots idle, or would keep other tenants' events with the broker for long.
func (s *Scheduler) review(b *Batch) {
	if !b.Impatient || !s.stored.active || b.open == 0 || b.withdrawn != nil {
		return
	}
	switch {
	case s.waitsForSlots(b):
		b.idleSince, b.crowded = time.Time{}, true
	case b.idleSince.IsZero():
		b.idleSince = s.now
	}
	if !b.idleSince.IsZero() && s.reached(b.idleSince.Add(patience)) {
		s.setBatchAside(b)
		b.idleSince = s.now
		s.reached(s.now.Add(patience))
	}
	if s.reached(b.measuredAt.Add(paceWindow)) && s.judgePace(b) {
		b.measuredAt, b.openThen = s.now, b.open
		s.reached(s.now.Add(paceWindow))
	}
}

func (s *Scheduler) waitsForSlots(b *Batch) bool {
	for i, l := range s.lanes {
		if b.queued[i] > 0 && l.running >= l.Slots {
			return true
		}
	}
	return false
}

// judgePace reports false if the batch is nearly over, which leaves that to the next.
func (s *Scheduler) judgePace(b *Batch) (judged bool) {
	pace := s.now.Sub(b.measuredAt) / time.Duration(max(b.openThen-b.open, 1))
	if pace < burstPace {
		return true
	}
	if time.Duration(b.open)*pace < longBatch {
		return false
	}
	waiting, largest := map[*tenant]int{}, 0
	for _, e := range b.Events {
		if e.batch == b {
			waiting[e.stream.tenant]++
			largest = max(largest, waiting[e.stream.tenant])
		}
	}
	if pace < slowPace && (largest <= b.open/2 || !s.now.Before(s.sharedUntil)) {
		return true
	}
	for t, count := range waiting {
		t.bursting = t.bursting || b.idleSince.IsZero() && count > b.open/4
	}
	s.setBatchAside(b)
	return true
}

// measurement is what a batch had seen of its pace when it ended. The next batch
// goes on from there, since a burst may come in batches shorter than paceWindow.
type measurement struct {
	took    time.Duration
	events  int
	endedAt time.Time
}

func (s *Scheduler) startMeasuring(b *Batch) {
	b.arrivedAt, b.measuredAt, b.openThen = s.now, s.now, b.open
	if last := s.measured; b.Impatient && s.now.Sub(last.endedAt) < patience {
		b.measuredAt, b.openThen, s.measured = s.now.Add(-last.took), b.open+last.events, measurement{}
	}
}

func (s *Scheduler) stopMeasuring(b *Batch) {
	if b.crowded && s.now.Sub(b.arrivedAt) >= longBatch {
		s.measured = measurement{took: s.now.Sub(b.measuredAt), events: b.openThen, endedAt: s.now}
	}
}

func (s *Scheduler) setBatchAside(b *Batch) {
	for _, e := range b.Events {
		if e.batch == b {
			s.setAside(e)
			s.refile(e.stream)
		}
	}
}

// setAside sends an event to the backlog, and reports whether its tenant had
// room there. A running event goes on running. The caller refiles the stream.
func (s *Scheduler) setAside(e *Event) bool {
	t := e.stream.tenant
	if e.home == beingStored {
		return true
	}
	// Only surveys show that rows have gone, so there is no limit without them.
	if s.stored.active && (t.rows >= s.config.BacklogRows || t.bytes >= s.config.BacklogBytes) {
		return false
	}
	t.rows, t.bytes = t.rows+1, t.bytes+int64(e.Bytes)
	e.home = beingStored
	e.stream.storing++
	s.toStore = append(s.toStore, e)
	if e.phase == queued {
		s.drop(e)
	}
	return true
}

func (s *Scheduler) orderSetAside() {
	if s.storing || len(s.toStore) == 0 {
		return
	}
	order := &SetAside{Events: s.toStore}
	for _, e := range order.Events {
		if e.phase == running && s.stored.active {
			order.Lease = append(order.Lease, e.Stream)
		}
	}
	s.toStore, s.storing, s.orders.SetAside = nil, true, order
}

// Stored answers a SetAside order. since is a time on the database's clock that
// is not after any of the new rows'.
func (s *Scheduler) Stored(now time.Time, order *SetAside, since time.Time, err error) {
	s.now, s.storing = now, false
	for _, e := range order.Events {
		if e.stream.storing--; err == nil {
			s.nowStored(e, since)
		} else {
			s.notStored(e, err)
		}
		s.refile(e.stream)
	}
	for _, key := range order.Lease {
		s.releaseUnlessHeld(key)
	}
}

func (s *Scheduler) nowStored(e *Event, since time.Time) {
	e.home = inBacklog
	e.leaveBatch()
	switch e.phase {
	case running:
		s.countLoaded(e, 1)
		e.stream.followsBacklog = true
	case done:
		s.stored.finished = append(s.stored.finished, e)
	default:
		s.Search(e.Tenant, since)
	}
}

func (s *Scheduler) notStored(e *Event, err error) {
	t := e.stream.tenant
	t.rows, t.bytes = t.rows-1, t.bytes-int64(e.Bytes)
	e.home = withCaller
	if e.phase == dropped {
		s.fail(e.batch, err)
		e.leaveBatch()
	}
}
