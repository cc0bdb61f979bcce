package schedule

import (
	"container/list"
	"time"
)

// While new events wait for slots, retries get about one part in retryShare of the time.
const retryShare = 10

// Slots alone do not bound the memory of large events. A tenant starts no more
// of them in a lane once those that it is running there have largeBytes.
const largeEvent, largeBytes = 64 << 10, 2 << 20

// Lane is a number of slots. A job holds one while it runs.
type Lane struct {
	Slots int
	// Spare slots are for a tenant that has nothing running, and only while
	// all the others are stuck.
	Spare int
}

type lane struct {
	Lane
	// fresh and retries hold the ready lists that have streams, in the order of their turns.
	fresh, retries list.List
	// ready counts the streams in those lists.
	ready int
	// running counts jobs. Of those, troubled counts retries and the jobs of troubled
	// tenants, and slow counts the jobs of tenants that were not known to be quick.
	running, troubled, slow int
	// startedAt is when a job last got a slot that was not a spare.
	startedAt time.Time
	// crowdedAt is when a new event last waited for a slot. Retries then wait for retryAt.
	crowdedAt, retryAt time.Time
	// cost stands in for that of a tenant that has run nothing yet.
	cost time.Duration
}

// readyList is one tenant's streams that could start in one lane, oldest first.
type readyList struct {
	lane    *lane
	share   *share
	retries bool
	streams list.List
	turn    *list.Element
}

func (s *Scheduler) readyListOf(t *tenant, first *Event) *readyList {
	if first.Retry {
		return &t.shares[first.Lane].retries
	}
	return &t.shares[first.Lane].fresh
}

func (r *readyList) turns() *list.List {
	if r.retries {
		return &r.lane.retries
	}
	return &r.lane.fresh
}

func (r *readyList) add(st *stream) {
	if r.streams.Len() == 0 {
		r.turn = r.turns().PushBack(r)
	}
	st.ready, st.place = r, r.streams.PushBack(st)
	r.lane.ready++
}

func (r *readyList) remove(st *stream) {
	r.streams.Remove(st.place)
	st.ready, st.place = nil, nil
	r.lane.ready--
	if r.streams.Len() == 0 {
		r.turns().Remove(r.turn)
	}
}

func (r *readyList) first() *stream { return r.streams.Front().Value.(*stream) }

func (r *readyList) isTroubled() bool { return r.retries || r.share.isTroubled() }

func (s *Scheduler) startJobs(l *lane) {
	for l.ready > 0 && s.hasSlot(l) {
		r := s.nextList(l)
		if r == nil {
			return
		}
		s.start(r)
	}
	if l.fresh.Len() > 0 {
		l.crowdedAt = s.now
	}
}

// nextList puts new events before retries, unless it is the retries' turn.
func (s *Scheduler) nextList(l *lane) *readyList {
	fresh, retries := s.nextInTurn(&l.fresh), s.nextInTurn(&l.retries)
	switch {
	case retries == nil:
		return fresh
	case s.reached(l.retryAt):
		l.retryAt = s.now.Add(retryShare * s.config.JobTime / time.Duration(l.Slots))
		return retries
	// A slot that is free between two batches would soon be missed.
	case fresh != nil || !s.reached(l.crowdedAt.Add(patience)):
		return fresh
	}
	return retries
}

func (s *Scheduler) hasSlot(l *lane) bool {
	return l.running < l.Slots || l.running < l.Slots+l.Spare && s.reached(l.startedAt.Add(patience))
}

func (s *Scheduler) nextInTurn(turns *list.List) *readyList {
	for turn := turns.Front(); turn != nil; turn = turn.Next() {
		if r := turn.Value.(*readyList); s.mayStart(r) {
			return r
		}
	}
	return nil
}

// mayStart keeps slots back from work that may hold them for long, since a
// running handler cannot be stopped to make room.
func (s *Scheduler) mayStart(r *readyList) bool {
	l := r.lane
	most := max(l.Slots-max(l.Slots/8, 1), 1)
	switch {
	case !r.share.hasRoomFor(r.first().queue[0]):
		return false
	case l.running >= l.Slots:
		return r.share.running == 0 && !r.isTroubled()
	case r.retries && l.troubled >= max(l.Slots/2, 1):
		return false
	case l.Spare > 0 && !s.now.Before(s.sharedUntil):
		return true // a second tenant would get a spare slot
	case r.share.isTroubled():
		// Jobs that began before their tenant's first timeout count only as slow.
		return l.troubled < most && r.share.running < most && (l.slow < most || l.troubled < l.Slots-most)
	case !s.now.Before(s.sharedUntil) || r.share.isQuick(s.now):
		return true
	}
	// Several slow tenants together leave the last slots to one that has few.
	return r.share.running < most && (l.slow < most || r.share.running < l.Slots-most)
}
