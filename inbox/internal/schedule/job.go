package schedule

import (
	"cmp"
	"time"
)

// Job is events to run one after another in one slot. Quick events go many to
// a job, so that they can share round trips.
type Job struct {
	// Events has each stream's events together, in order.
	Events []*Event
	// Batch is where they came from. It is nil if they were loaded.
	Batch *Batch

	lane      *lane
	troubled  bool
	slow      bool
	startedAt time.Time
	parts     []*part
	// finished counts the events that were reported done.
	finished int
}

// part is one tenant's events in a job.
type part struct {
	job   *Job
	share *share
	// open counts those that are not reported yet, and finished those that are done.
	open, finished int
	// counted is set while the part is included in share.running.
	counted bool
}

func (p *part) uncount() {
	if p.counted {
		p.counted = false
		p.share.running--
	}
}

// start makes a job that begins with r's first stream.
func (s *Scheduler) start(r *readyList) {
	l, first := r.lane, r.first().queue[0]
	job := &Job{Batch: first.batch, lane: l, troubled: r.isTroubled(), slow: !r.share.isQuick(s.now), startedAt: s.now}
	free := max(l.Slots-l.running, 1)
	room := room{events: s.config.JobSize, time: s.config.JobTime, streams: (l.ready + free - 1) / free}
	if first.Call {
		room.streams = 1
	}
	for turns := r.turns(); s.fill(job, r, &room) && s.config.MixTenants; {
		if r = s.nextInTurn(turns); r == nil || r.isTroubled() != job.troubled {
			break
		}
	}

	if l.running < l.Slots {
		l.startedAt = s.now
	}
	l.running++
	if job.troubled {
		l.troubled++
	}
	if job.slow {
		l.slow++
	}
	s.orders.Jobs = append(s.orders.Jobs, job)
}

// room is what more a job may take.
type room struct {
	events, streams int
	time            time.Duration
}

// fill adds one tenant's streams to a job. It reports whether it took them all.
func (s *Scheduler) fill(job *Job, r *readyList, room *room) bool {
	p := &part{job: job, share: r.share}
	cost := cmp.Or(r.share.cost, r.lane.cost, s.config.JobTime)
	for ; r.streams.Len() > 0 && room.streams > 0; room.streams-- {
		st := r.first()
		for len(st.queue) > 0 && job.takes(st.queue[0], room, cost) {
			e := st.queue[0]
			s.dequeue(e)
			e.phase, e.part, st.calling = running, p, job.isCall(e)
			st.running++
			r.share.countRunning(e, 1)
			p.open++
			job.Events = append(job.Events, e)
			room.events, room.time = room.events-1, room.time-cost
		}
		if st.running == 0 {
			break
		}
		s.refile(st)
	}
	if p.open > 0 {
		p.counted = true
		r.share.running++
		job.parts = append(job.parts, p)
		if r.streams.Len() > 0 {
			r.turns().MoveToBack(r.turn)
		}
	}
	return r.streams.Len() == 0
}

// isCall reports whether the job, with e added, is for an outside call.
func (j *Job) isCall(e *Event) bool { return e.Call || len(j.Events) > 0 && j.Events[0].Call }

func (j *Job) takes(e *Event, room *room, cost time.Duration) bool {
	if len(j.Events) == 0 {
		return true
	}
	first := j.Events[0]
	fits := room.events > 0 && e.Bytes < largeEvent && e.batch == j.Batch && e.Lane == first.Lane && e.Call == first.Call
	// The events behind a call come along in case it is not made. Otherwise they are handed back at once.
	return fits && (first.Call || room.time >= cost)
}

// Release frees a job's slot. Some of its events may be reported later.
func (s *Scheduler) Release(job *Job) {
	job.lane.running--
	if job.troubled {
		job.lane.troubled--
	}
	if job.slow {
		job.lane.slow--
	}
	for _, p := range job.parts {
		p.uncount()
	}
}
