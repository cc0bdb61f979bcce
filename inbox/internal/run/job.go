package run

import (
	"context"
	"sync"
	"time"

	"github.com/parcelflow/waybill/inbox/internal/schedule"
	"github.com/parcelflow/waybill/inbox/internal/work"
)

// job keeps track of which of its events it still holds. Its own goroutine, its
// timer and the recording of failures all report, so they take turns here.
type job struct {
	runner *Runner
	order  Job
	ctx    context.Context
	// recording waits for the events that are with the recorder, and notifying for OnQuarantine.
	recording, notifying sync.WaitGroup
	release              func()

	mu      sync.Mutex
	tickets map[*work.Event]*ticket
	// timer is set once a handler has started, and watches for one that is slow.
	timer *time.Timer
	// started has the events whose handlers were called, in that order.
	started []*work.Event
	// committedAt is when one of them was last found to have committed.
	committedAt time.Time
	// failures wait to be recorded together, with the events behind them.
	failures []*work.Event
}

type ticket struct {
	index     int
	phase     phase
	startedAt time.Time
}

type phase int

const (
	// waiting may be handed back at any time.
	waiting phase = iota
	// running has begun its transaction.
	running
	// taken belongs to whoever took it, who must report it.
	taken
)

func newJob(ctx context.Context, r *Runner, order Job) *job {
	j := &job{runner: r, order: order, ctx: ctx, release: sync.OnceFunc(order.Release), tickets: make(map[*work.Event]*ticket, len(order.Events))}
	tickets := make([]ticket, len(order.Events))
	for i, e := range order.Events {
		tickets[i].index, j.tickets[e] = i, &tickets[i]
	}
	return j
}

func (j *job) end() {
	j.mu.Lock()
	if j.timer != nil {
		j.timer.Stop()
	}
	j.mu.Unlock()
	j.report(j.take(j.order.Events...), again)
	j.recordFailures()
	j.recording.Wait()
	j.release()
	j.notifying.Wait()
}

func (j *job) isStopped() bool { return j.order.Stop.Err() != nil || j.ctx.Err() != nil }

// start reports whether the event is still the job's to run.
func (j *job) start(e *work.Event) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.tickets[e].phase != waiting || j.isStopped() {
		return false
	}
	if j.timer == nil && len(j.tickets) > 1 {
		j.timer = time.AfterFunc(jobPatience, j.relieve)
	}
	t := j.tickets[e]
	t.phase, t.startedAt, j.started = running, time.Now(), append(j.started, e)
	return true
}

// unfinished returns the events that have started, and of which nothing more is known.
func (j *job) unfinished() (events []*work.Event) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, e := range j.started {
		if j.tickets[e].phase == running {
			events = append(events, e)
		}
	}
	return events
}

// take returns those of the events that were waiting or running, for the caller to settle.
func (j *job) take(events ...*work.Event) []*work.Event { return j.takeUpTo(running, events) }

func (j *job) takeUpTo(last phase, events []*work.Event) (got []*work.Event) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, e := range events {
		if t := j.tickets[e]; t.phase <= last {
			t.phase, got = taken, append(got, e)
		}
	}
	return got
}

func (j *job) recordFailures() {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.recordLater(j.failures)
	j.failures = nil
}

// behind returns the job's later events of e's stream.
func (j *job) behind(e *work.Event) []*work.Event {
	later := j.order.Events[j.tickets[e].index+1:]
	return later[:leading(later, func(next *work.Event) bool { return next.Key() == e.Key() })]
}

// leading counts the events at the front that fit.
func leading(events []*work.Event, fits func(*work.Event) bool) (n int) {
	for n < len(events) && fits(events[n]) {
		n++
	}
	return n
}

// report gives the same answer for events that the caller has taken.
func (j *job) report(events []*work.Event, r schedule.Report) {
	if len(events) == 0 {
		return
	}
	reports := make([]Report, len(events))
	for i, e := range events {
		reports[i] = Report{j.tickets[e].index, r}
	}
	j.order.Report(reports)
}

var again = schedule.Report{Status: schedule.Again}

func (j *job) handBackWaiting(events []*work.Event) { j.report(j.takeUpTo(waiting, events), again) }

// sendAlone hands taken events back, to take the lone route next time.
func (j *job) sendAlone(events []*work.Event, wait time.Duration) {
	for _, e := range events {
		e.Alone = true
	}
	j.report(events, schedule.Report{Status: schedule.Again, Wait: wait})
}
