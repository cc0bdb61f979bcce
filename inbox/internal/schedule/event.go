package schedule

import "time"

// Key names a stream. An event that has no place in one gets a key to itself.
type Key [16]byte

// Event is what the scheduler knows of one event.
type Event struct {
	Stream   Key
	Tenant   string
	Sequence int64
	Bytes    int
	Lane     int
	// Call marks an outside call. Its job has no other stream.
	Call bool
	// Retry marks an event that has failed before.
	Retry bool
	// Payload is the caller's.
	Payload any

	phase phase
	home  home
	// batch waits for the event. It is nil once the event is done or stored.
	batch  *Batch
	stream *stream
	// part is set while the event is running.
	part *part
}

// phase is where an event is in memory.
type phase int

const (
	// queued is in its stream's queue.
	queued phase = iota
	// running belongs to a job.
	running
	// done has an outcome.
	done
	// dropped has left memory with no outcome. Its home still has it.
	dropped
)

// home is where an event would come from again after a crash.
type home int

const (
	withCaller home = iota
	// beingStored is on its way from the caller to the backlog.
	beingStored
	inBacklog
	inParked
)

// Batch is the events of one call, whose caller waits until each has an
// outcome or is set aside.
type Batch struct {
	Events []*Event
	// Impatient sets events aside when they are slow. Otherwise that happens
	// only to an event that cannot run here and now.
	Impatient bool
	// Payload is the caller's.
	Payload any
	// Err is set if the batch ended with events that are neither done nor stored.
	Err error

	// withdrawn is why no more of the batch's events may start, if so.
	withdrawn error
	// open counts the events that the batch waits for, and queued those of them that are queued for each lane.
	open   int
	queued []int
	// idleSince is when waiting for the batch began to leave slots free.
	idleSince time.Time
	// crowded is set once its events have waited for a slot.
	crowded   bool
	arrivedAt time.Time
	// The batch's pace is measured from measuredAt, when openThen events were open.
	measuredAt time.Time
	openThen   int
}

// Arrive adds a batch.
func (s *Scheduler) Arrive(now time.Time, b *Batch) {
	s.now = now
	b.open, b.queued = len(b.Events), make([]int, len(s.lanes))
	s.startMeasuring(b)
	s.batches = append(s.batches, b)
	for _, e := range b.Events {
		e.batch = b
		st := s.streamOf(e.Stream, e.Tenant)
		s.enqueue(st, e)
		if s.joinsBacklog(e) {
			s.setAside(e)
		}
		s.refile(st)
	}
}

// Withdraw starts no more of a batch's events. The batch ends with err, once
// its running events have been reported, unless those were all that it had left.
func (s *Scheduler) Withdraw(b *Batch, err error) {
	for _, e := range b.Events {
		if e.batch == b && e.phase == queued {
			s.fail(b, err)
			return
		}
	}
	b.withdrawn = err
}

// fail gives up a batch's queued events.
func (s *Scheduler) fail(b *Batch, err error) {
	if b.Err == nil {
		b.Err, b.withdrawn = err, err
	}
	for _, e := range b.Events {
		if e.batch == b && e.phase == queued {
			s.drop(e)
			s.refile(e.stream)
		}
	}
}

// leaveBatch notes that the batch waits for the event no longer.
func (e *Event) leaveBatch() {
	if e.batch != nil {
		e.batch.open--
		e.batch = nil
	}
}

// drop takes an event with no outcome out of memory. The caller refiles its stream.
func (s *Scheduler) drop(e *Event) {
	if e.phase == queued {
		s.dequeue(e)
	}
	s.leave(e, dropped)
}

// leave ends the life in memory of an event that is in no queue.
func (s *Scheduler) leave(e *Event, last phase) {
	e.phase = last
	s.countLoaded(e, -1)
	if last == done || e.home != beingStored {
		e.leaveBatch()
	}
}
