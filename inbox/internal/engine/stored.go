package engine

import (
	"context"
	"sync"
	"time"
	"uuid"

	"github.com/parcelflow/waybill/inbox/internal/schedule"
	"github.com/parcelflow/waybill/inbox/internal/store"
	"github.com/parcelflow/waybill/inbox/internal/work"
)

// shift is one spell of working on what is stored: the backlog, and the parked rows that are due.
type shift struct {
	scope
	// tidying ends last, so that finished rows can be deleted after the handlers have been cancelled.
	tidying context.Context
	// After the stop, idle is closed when no job is running that has no caller, and tidy when nothing is left to do.
	stopped            bool
	idle, tidy         chan struct{}
	markIdle, markTidy func()
}

// noteShift tells a shift that has stopped how far its work has settled.
func (g *Engine) noteShift() {
	s := g.shift
	if s == nil || !s.stopped || g.scheduler.RunsStored() {
		return
	}
	for _, in := range g.jobs {
		if in.orphaned && in.cancel != nil {
			return
		}
	}
	if s.markIdle(); g.scheduler.Stopped() {
		s.markTidy()
	}
}

// Start works on what is stored, and sets slow events aside, until ctx ends.
// The function that it returns waits for that, and for the work in flight to settle.
func (g *Engine) Start(ctx context.Context) (wait func()) {
	handlers, cancelHandlers := context.WithCancel(context.WithoutCancel(ctx))
	tidying, cancelTidying := context.WithCancel(context.WithoutCancel(ctx))
	s := &shift{
		ctx: handlers, stop: ctx, cancel: cancelHandlers, orphaned: true,
		tidying: tidying, idle: make(chan struct{}), tidy: make(chan struct{}),
	}
	s.markIdle, s.markTidy = sync.OnceFunc(func() { close(s.idle) }), sync.OnceFunc(func() { close(s.tidy) })
	g.tell(func(scheduler *schedule.Scheduler, _ time.Time) {
		g.shift = s
		scheduler.Start()
	})
	return func() {
		defer cancelTidying()
		defer cancelHandlers()
		<-ctx.Done()
		g.tell(func(scheduler *schedule.Scheduler, _ time.Time) {
			s.stopped = true
			scheduler.Stop()
		})
		if !await(s.idle, g.config.Grace) {
			cancelHandlers()
			g.cancelOrphans()
		}
		await(s.tidy, tidyTime)
	}
}

// cancelOrphans ends the handlers that no caller waits for.
func (g *Engine) cancelOrphans() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, in := range g.jobs {
		if in.orphaned && in.cancel != nil {
			in.cancel()
		}
	}
}

func (g *Engine) setAside(order *schedule.SetAside) {
	var events []*work.Event
	for _, e := range order.Events {
		if it := itemOf(e); !it.isStored {
			events = append(events, it.event)
		}
	}
	lease := make([]uuid.UUID, len(order.Lease))
	for i, key := range order.Lease {
		lease[i] = uuid.UUID(key)
	}
	since, err := g.store(context.Background(), events, lease)
	g.tell(func(s *schedule.Scheduler, now time.Time) { s.Stored(now, order, since, err) })
}

func (g *Engine) store(ctx context.Context, events []*work.Event, lease []uuid.UUID) (since time.Time, err error) {
	stored, err := g.config.Store.SetAside(ctx, events, lease)
	if err == nil {
		g.config.Observer.Duplicates(ctx, len(events)-stored.Added)
	}
	return stored.Since, err
}

func (g *Engine) exchange(in *shift, order *schedule.Exchange) {
	finished := make([]store.Place, len(order.Finished))
	for i, e := range order.Finished {
		finished[i] = itemOf(e).place
	}
	fetched := g.config.Store.Exchange(in.tidying, order, finished)
	g.config.Observer.Warn(in.stop, "load stored events", fetched.Err)
	for _, l := range fetched.Events {
		e := &newItem(l.Event, l.Place, true).Event
		if l.Place.InBacklog() {
			fetched.Backlog = append(fetched.Backlog, e)
		} else {
			fetched.Parked = append(fetched.Parked, e)
		}
	}
	g.tell(func(s *schedule.Scheduler, now time.Time) {
		s.Exchanged(now, fetched.Answer)
		for tenant, wait := range fetched.DueIn {
			s.Due(tenant, true, schedule.About(now.Add(wait)))
		}
	})
}
