package schedule

import (
	"slices"
	"time"
)

// Status is how a job ended for one event.
type Status int

const (
	// Done means that the event has an outcome.
	Done Status = iota
	// Again means that the event is to be queued again.
	Again
	// Elsewhere means that its stream has earlier stored rows, or runs in
	// another replica. The event goes to the backlog, unless it is stored already.
	Elsewhere
	// Broken means that the database could not be used. The event's batch fails.
	Broken
)

// Report is a job's answer for one event.
type Report struct {
	Status Status
	// Failed says that the handler ran and failed, and Succeeded that it ran and did not.
	Failed, Succeeded bool
	// With Again, Wait is how long the stream sleeps first.
	Wait time.Duration
	// Err goes with Broken.
	Err error
}

// Report takes an event back from its job.
func (s *Scheduler) Report(now time.Time, e *Event, r Report) {
	s.now = now
	st := e.stream
	st.running, st.movedAt = st.running-1, now
	e.part.share.countRunning(e, -1)
	s.measure(e.part, r)
	e.part = nil

	switch {
	case r.Status == Done:
		if e.home == inBacklog {
			s.stored.finished = append(s.stored.finished, e)
		}
		s.leave(e, done)
	case e.home == beingStored:
		s.drop(e)
	case e.batch == nil:
		s.returnLoaded(e, r)
	case r.Status == Broken:
		s.fail(e.batch, r.Err)
		s.drop(e)
	case e.batch.withdrawn != nil:
		s.fail(e.batch, e.batch.withdrawn)
		s.drop(e)
	default:
		s.returnToQueue(e, r)
	}
	if st.yields && st.running == 0 {
		s.yield(st)
	}
	s.refile(st)
}

func (s *Scheduler) returnToQueue(e *Event, r Report) {
	st := e.stream
	s.enqueue(st, e)
	if r.Wait > 0 {
		s.sleep(st, r.Wait)
	}
	st.yields = st.yields || r.Status == Elsewhere
}

// yield sets aside all that a stream has from batches, since each would take a job
// to learn the same. They go in order, so that a tenant's limit leaves no gap.
func (s *Scheduler) yield(st *stream) {
	st.yields = false
	for _, e := range slices.Clone(st.queue) {
		if e.batch != nil && !s.setAside(e) {
			s.sleep(st, surveyInterval)
		}
	}
}

func (s *Scheduler) returnLoaded(e *Event, r Report) {
	if r.Status == Again && s.stored.active {
		s.returnToQueue(e, r)
		return
	}
	if r.Status == Broken {
		s.stored.notBefore = s.now.Add(surveyInterval)
	}
	s.drop(e)
	s.dropLoaded(e.stream)
}

// measure learns from a report how long a tenant's events take.
func (s *Scheduler) measure(p *part, r Report) {
	job, sh := p.job, p.share
	if r.Status == Done {
		p.finished++
		job.finished++
		sh.finishedAt = s.now
	}
	if r.Failed || r.Succeeded {
		sh.failed = r.Failed
	}
	if p.open--; p.open > 0 {
		return
	}
	p.uncount()
	if p.finished > 0 {
		cost := max(s.now.Sub(job.startedAt)/time.Duration(job.finished), 1)
		sh.cost, job.lane.cost = blend(sh.cost, cost), blend(job.lane.cost, cost)
	}
}

// blend follows a rise at once and a fall within a few jobs.
func blend(old, latest time.Duration) time.Duration {
	return max(latest, (old+3*latest)/4)
}
