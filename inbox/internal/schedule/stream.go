package schedule

import (
	"container/list"
	"slices"
	"sort"
	"time"
)

// stream is one stream's events in memory. At most one job has any of them, so
// they run in order, and a slow one keeps only its own stream waiting.
type stream struct {
	key    Key
	tenant *tenant
	// queue is in order of sequence.
	queue []*Event
	// lane is that of its first event, as far as that is known, and movedAt is when one was last loaded or reported.
	lane    int
	movedAt time.Time
	// running counts the events that its job has yet to report, and calling says that one is an outside call.
	running int
	calling bool
	// yields is set if its job has found that it must go on from the backlog.
	yields bool
	// storing counts its events that are on their way to the backlog.
	storing int
	// wakeAt is set while the stream sleeps.
	wakeAt time.Time
	// ready is the list that the stream is in while its first event could start.
	ready *readyList
	place *list.Element

	// fromBacklog and fromParked count its events in memory that have those homes.
	fromBacklog, fromParked int
	// followsBacklog is set until a refill finds no more rows. needsRefill is
	// set from when those in memory have run out until the refill is answered.
	followsBacklog, needsRefill bool
}

func (s *Scheduler) streamOf(key Key, tenantName string) *stream {
	t := s.tenantOf(tenantName)
	st := s.streams[key]
	if st == nil {
		st = &stream{key: key, tenant: t}
		s.streams[key] = st
		t.streams++
	}
	return st
}

func (s *Scheduler) enqueue(st *stream, e *Event) {
	e.phase, e.stream = queued, st
	after := sort.Search(len(st.queue), func(i int) bool { return st.queue[i].Sequence > e.Sequence })
	st.queue = slices.Insert(st.queue, after, e)
	s.countQueued(e, 1)
}

func (s *Scheduler) dequeue(e *Event) {
	st := e.stream
	if i := slices.Index(st.queue, e); i > 0 {
		st.queue = slices.Delete(st.queue, i, i+1)
	} else {
		st.queue[0], st.queue = nil, st.queue[1:]
	}
	s.countQueued(e, -1)
}

func (s *Scheduler) countQueued(e *Event, change int) {
	if e.batch != nil {
		e.batch.queued[e.Lane] += change
		return
	}
	e.stream.tenant.queuedBytes += change * e.Bytes
	s.stored.queuedBytes += change * e.Bytes
}

// refile puts a stream where its state says that it belongs. It follows every
// change to a stream.
func (s *Scheduler) refile(st *stream) {
	if len(st.queue) > 0 {
		st.lane = st.queue[0].Lane
	}
	var ready *readyList
	// A new event would not find the earlier ones that are being stored, and look like a gap.
	if len(st.queue) > 0 && st.running == 0 && st.wakeAt.IsZero() && (st.storing == 0 || st.queue[0].batch == nil) {
		ready = s.readyListOf(st.tenant, st.queue[0])
	}
	if ready != st.ready {
		if st.ready != nil {
			st.ready.remove(st)
		}
		if ready != nil {
			ready.add(st)
		}
	}
	s.refileStored(st)
	if len(st.queue) == 0 && st.running+st.storing == 0 && !st.followsBacklog && s.streams[st.key] == st {
		delete(s.streams, st.key)
		st.tenant.streams--
	}
}

func (s *Scheduler) sleep(st *stream, d time.Duration) {
	if st.wakeAt.IsZero() {
		s.sleeping = append(s.sleeping, st)
	}
	st.wakeAt = s.now.Add(d)
}

func (s *Scheduler) wakeStreams() {
	s.sleeping = slices.DeleteFunc(s.sleeping, func(st *stream) bool {
		if !s.reached(st.wakeAt) {
			return false
		}
		st.wakeAt = time.Time{}
		s.refile(st)
		return true
	})
}
