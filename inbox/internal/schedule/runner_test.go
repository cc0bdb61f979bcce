package schedule

import (
	"slices"
	"time"
)

// runner models a job's goroutine.
type runner struct {
	*world
	job     *Job
	waiting []*Event
}

func (w *world) startJob(job *Job) {
	w.countOrder()
	lane, first := job.Events[0].Lane, job.Events[0]
	w.jobs[lane]++
	w.mostJobs = max(w.mostJobs, w.jobs[lane])
	if l := w.s.config.Lanes[lane]; w.jobs[lane] > l.Slots+l.Spare || len(job.Events) > w.s.config.JobSize {
		w.Fatalf("%d jobs in lane %d, the last with %d events", w.jobs[lane], lane, len(job.Events))
	}
	for i, e := range job.Events {
		l := messageOf(e).line
		switch {
		case l.held > 0 && l.job != job:
			w.Fatal("two jobs have one stream")
		case l.held > 0 && (job.Events[i-1].Stream != e.Stream || job.Events[i-1].Sequence > e.Sequence):
			w.Fatal("a job has a stream's events apart, or out of order")
		case e.Lane != lane, first.Call && e.Stream != first.Stream, !w.s.config.MixTenants && e.Tenant != first.Tenant:
			w.Fatal("a job has events that must not share one")
		}
		l.job, l.held = job, l.held+1
	}
	r := &runner{world: w, job: job, waiting: slices.Clone(job.Events)}
	if r.isStopped() {
		w.Fatal("a job started after its batch was withdrawn, or after the stop")
	}
	w.after(ms/5, r.next)
	w.after(50*ms, func() { r.handBack(nil) })
}

func (r *runner) isStopped() bool {
	if r.job.Batch == nil {
		return !r.s.stored.active
	}
	return r.job.Batch.Payload.(*delivery).withdrawn
}

func (r *runner) next() {
	if r.isStopped() {
		r.handBack(nil)
	}
	if len(r.waiting) == 0 {
		r.release()
		return
	}
	e, m := r.waiting[0], messageOf(r.waiting[0])
	r.waiting = r.waiting[1:]
	report, runs := r.judge(e, m)
	if !runs {
		r.report(e, report)
		if report.Status != Done {
			r.handBack(m.line)
		}
		r.after(ms/20, r.next)
		return
	}

	if m.tries++; m.tries == 1 {
		m.startedAt = r.now
	}
	r.achieved()
	if !m.call {
		r.after(m.takes, func() { r.settle(e, m); r.next() })
		return
	}
	// A call gives up its slot before its result is recorded.
	r.handBack(nil)
	r.after(m.takes, func() { r.release(); r.after(ms, func() { r.settle(e, m) }) })
}

// judge answers for an event whose handler is not to run.
func (r *runner) judge(e *Event, m *message) (report Report, runs bool) {
	l := m.line
	switch {
	case r.fails():
		return oneOf(r.world, Report{Status: Broken, Err: errFault}, Report{Status: Again, Wait: r.upTo(200 * ms)}), false
	case m.isApplied(), m.isParked && e.home != inParked:
		// It is a duplicate.
	case r.now.Before(l.elsewhereUntil):
		return Report{Status: Elsewhere}, false
	case m.sequence == l.position+1:
		return Report{}, true
	case slices.ContainsFunc(l.messages[l.position:m.sequence-1], func(m *message) bool { return m.isStored() && !m.isParked }):
		return Report{Status: Elsewhere}, false
	case !r.hadFaults && !l.messages[m.sequence-2].isParked:
		r.Fatal("an event ran ahead of its stream, and looks like a gap")
	default:
		r.park(m, time.Time{})
	}
	r.achieved()
	return Report{Status: Done}, false
}

func (r *runner) settle(e *Event, m *message) {
	r.achieved()
	failed := m.tries <= m.failures
	if failed {
		r.park(m, r.now.Add(time.Second<<min(m.tries-1, 6)))
	} else {
		m.line.position, m.appliedAt, m.isParked, m.dueAt = m.sequence, r.now, false, time.Time{}
		r.unapplied--
		if later := m.line.messages[m.sequence:]; len(later) > 0 && later[0].isParked {
			r.park(later[0], r.now)
		}
	}
	r.report(e, Report{Status: Done, Failed: failed, Succeeded: !failed})
}

func (r *runner) park(m *message, dueAt time.Time) {
	if !m.isParked {
		r.parked = append(r.parked, m)
	}
	if m.isParked, m.dueAt = true, dueAt; !dueAt.IsZero() {
		r.s.Due(m.line.tenant, m.tries > 0, dueAt)
	}
}

// handBack returns the waiting events of one stream, or of all.
func (r *runner) handBack(only *line) {
	var back []*Event
	r.waiting = slices.DeleteFunc(r.waiting, func(e *Event) bool {
		if only != nil && messageOf(e).line != only {
			return false
		}
		back = append(back, e)
		return true
	})
	for _, e := range back {
		r.report(e, Report{Status: Again})
	}
}

func (r *runner) report(e *Event, report Report) {
	messageOf(e).line.held--
	r.tell(func() { r.s.Report(r.now, e, report) })
}

func (r *runner) release() {
	r.jobs[r.job.Events[0].Lane]--
	r.tell(func() { r.s.Release(r.job) })
}
