// Package engine drives a consumer's scheduler. It tells it what happens and
// what time it is, and carries out its orders on goroutines.
package engine

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/parcelflow/waybill/inbox/internal/observe"
	"github.com/parcelflow/waybill/inbox/internal/run"
	"github.com/parcelflow/waybill/inbox/internal/schedule"
	"github.com/parcelflow/waybill/inbox/internal/store"
	"github.com/parcelflow/waybill/inbox/internal/work"
)

// Config is the parts that an engine joins.
type Config struct {
	Schedule schedule.Config
	Runner   *run.Runner
	Store    *store.Store
	Observer *observe.Observer
	// Grace is how long running handlers get after a stop.
	Grace time.Duration
}

// Engine is safe for concurrent use.
type Engine struct {
	config Config
	// pulse is nil until the first heartbeat.
	pulse atomic.Pointer[store.Pulse]

	mu        sync.Mutex
	scheduler *schedule.Scheduler
	timer     *time.Timer
	wakeAt    time.Time
	// shift is set while the engine works on what is stored.
	shift *shift
	// jobs has the contexts of the running jobs.
	jobs map[*schedule.Job]*scope
}

// scope is the contexts of some jobs. They start no handler after stop has
// ended, and their handlers end with ctx.
type scope struct {
	ctx, stop context.Context
	// cancel is set if the jobs may outlive their caller, and orphaned once they do.
	cancel   context.CancelFunc
	orphaned bool
	// running waits for the jobs, which can go on a little after their last report.
	running sync.WaitGroup
}

// item is an event in the scheduler.
type item struct {
	schedule.Event
	event *work.Event
	// place is its row. Unless isStored, that is where it would be set aside.
	place    store.Place
	isStored bool
	// outcome is a copy, made when the event was last reported.
	outcome work.Outcome
}

// New starts nothing.
func New(config Config) *Engine {
	return &Engine{config: config, scheduler: schedule.New(config.Schedule), jobs: map[*schedule.Job]*scope{}}
}

func newItem(e *work.Event, place store.Place, isStored bool) *item {
	it := &item{event: e, place: place, isStored: isStored}
	it.Event = schedule.Event{
		Stream: schedule.Key(place.Stream), Tenant: place.Tenant, Sequence: e.Sequence(), Bytes: e.Bytes(),
		Call: e.IsCall(), Retry: e.IsRetry(), Payload: it,
	}
	if e.MayRun() {
		it.Lane = e.Route.Handler.Lane
	}
	return it
}

func itemOf(e *schedule.Event) *item { return e.Payload.(*item) }

// tell gives the scheduler some news, and carries out the orders that follow.
func (g *Engine) tell(news func(s *schedule.Scheduler, now time.Time)) {
	g.mu.Lock()
	defer g.mu.Unlock()
	now := time.Now()
	news(g.scheduler, now)
	orders := g.scheduler.Next(now)
	for _, job := range orders.Jobs {
		g.startJob(job)
	}
	if orders.SetAside != nil {
		go g.setAside(orders.SetAside)
	}
	if orders.Exchange != nil {
		go g.exchange(g.shift, orders.Exchange)
	}
	for _, b := range orders.Ended {
		b.Payload.(*caller).end()
	}
	g.noteShift()
	g.wakeAtLatest(orders.WakeAt, now)
}

func (g *Engine) wakeAtLatest(at, now time.Time) {
	if at.IsZero() || g.wakeAt.After(now) && !at.Before(g.wakeAt) {
		return
	}
	if g.timer != nil {
		g.timer.Stop()
	}
	g.wakeAt = at
	g.timer = time.AfterFunc(at.Sub(now), func() { g.tell(func(*schedule.Scheduler, time.Time) {}) })
}

func (g *Engine) startJob(job *schedule.Job) {
	order := run.Job{Events: make([]*work.Event, len(job.Events)), Impatient: job.Batch == nil || job.Batch.Impatient}
	for i, e := range job.Events {
		order.Events[i] = itemOf(e).event
	}
	var in *scope
	if job.Batch != nil {
		in = job.Batch.Payload.(*caller).scope
	} else {
		in = &g.shift.scope
	}
	g.jobs[job], order.Stop = in, in.stop
	// A broker may deliver before the first heartbeat has told of a death.
	pulse := g.pulse.Load()
	order.Watchful = pulse == nil && order.Impatient || pulse != nil && pulse.Watchful

	order.Report = func(reports []run.Report) {
		g.tell(func(s *schedule.Scheduler, now time.Time) {
			for _, r := range reports {
				report(s, now, itemOf(job.Events[r.Index]), r.Report)
			}
		})
	}
	order.Release = func() { g.tell(func(s *schedule.Scheduler, _ time.Time) { s.Release(job) }) }
	in.running.Go(func() {
		g.config.Runner.Run(in.ctx, order)
		g.mu.Lock()
		defer g.mu.Unlock()
		delete(g.jobs, job)
		g.noteShift()
	})
}

func report(s *schedule.Scheduler, now time.Time, it *item, r schedule.Report) {
	it.outcome, it.Call = it.event.Outcome, it.event.IsCall()
	s.Report(now, &it.Event, r)
	if it.outcome.Woke {
		s.Due(it.Tenant, false, now)
	}
	switch wait := it.outcome.DueIn; {
	case wait > time.Second/2:
		s.Due(it.Tenant, true, schedule.About(now.Add(wait)))
	case wait > 0:
		s.Due(it.Tenant, true, now.Add(wait))
	}
}
