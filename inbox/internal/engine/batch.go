package engine

import (
	"context"
	"slices"
	"time"
	"uuid"

	"github.com/parcelflow/waybill/inbox/internal/schedule"
	"github.com/parcelflow/waybill/inbox/internal/store"
	"github.com/parcelflow/waybill/inbox/internal/work"
	"github.com/parcelflow/waybill/internal/retry"
)

// tidyTime is how long cancelled work gets to leave the database in order.
const tidyTime = 2 * time.Second

// caller waits for a batch.
type caller struct {
	*scope
	ended chan struct{}
}

func (c *caller) end() {
	c.orphaned = true
	close(c.ended)
}

// Deliver returns nil once each event has an outcome or is in the backlog. A
// handler that is slow goes on running.
func (g *Engine) Deliver(ctx context.Context, events []*work.Event) error {
	handlers, cancel := context.WithCancel(context.WithoutCancel(ctx))
	items, copies := g.distinct(events)
	err := g.process(&scope{ctx: handlers, stop: ctx, cancel: cancel}, items, true)
	if err == nil {
		g.config.Observer.Duplicates(ctx, len(copies))
	}
	return err
}

// Apply returns once each event has an outcome, and the stored events that they
// have freed have one too. An event that must wait in the backlog gets none.
func (g *Engine) Apply(ctx context.Context, events []*work.Event) error {
	items, copies := g.distinct(events)
	if err := g.process(&scope{ctx: ctx, stop: ctx}, items, false); err != nil {
		return err
	}
	var streams []uuid.UUID
	setAside := map[uuid.UUID]*work.Event{}
	for _, it := range items {
		if it.outcome.Result == "" {
			setAside[it.event.LetterID] = it.event
		}
		// Others may have been set aside while a call had the stream.
		if it.outcome.Result == "" || it.outcome.Woke || it.event.WasCalled() && !it.outcome.Result.IsParked() {
			streams = append(streams, it.place.Stream)
		}
	}
	if len(streams) > 0 {
		err := g.drain(ctx, streams, func(drained *work.Event) {
			if e := setAside[drained.LetterID]; e != nil {
				e.Outcome, e.Run = drained.Outcome, drained.Run
			}
		})
		if err != nil {
			return err
		}
	}
	g.config.Observer.Duplicates(ctx, len(copies))
	for repeat, first := range copies {
		if repeat.Outcome = first.Outcome; first.Outcome.Result != "" && !first.Outcome.Result.IsParked() {
			repeat.Outcome = work.Outcome{Result: work.Duplicate}
		}
	}
	return nil
}

// Enqueue stores events in the backlog, for any replica to run.
func (g *Engine) Enqueue(ctx context.Context, events []*work.Event) error {
	server := g.config.Store.Server()
	since, err := g.store(ctx, events, nil)
	if err != nil {
		return err
	}
	g.tell(func(s *schedule.Scheduler, _ time.Time) {
		for _, e := range events {
			s.Search(e.TenantID, since)
		}
	})
	return g.config.Store.Confirm(ctx, server)
}

// Drain runs every stored event that could run now.
func (g *Engine) Drain(ctx context.Context) error { return g.drain(ctx, nil, func(*work.Event) {}) }

func (g *Engine) drain(ctx context.Context, only []uuid.UUID, onOutcome func(*work.Event)) error {
	var finished []store.Place
	for {
		loaded, err := g.config.Store.Drain(ctx, only, finished)
		if err != nil || len(loaded) == 0 {
			return err
		}
		items := make([]*item, len(loaded))
		for i, l := range loaded {
			items[i] = newItem(l.Event, l.Place, true)
		}
		if err := g.process(&scope{ctx: ctx, stop: ctx}, items, false); err != nil {
			return err
		}
		// The rest are somebody else's just now.
		if items = slices.DeleteFunc(items, func(it *item) bool { return it.outcome.Result == "" }); len(items) == 0 {
			return nil
		}
		finished = finished[:0]
		for _, it := range items {
			if onOutcome(it.event); it.place.InBacklog() {
				finished = append(finished, it.place)
			}
		}
	}
}

// distinct also returns the events that are exact copies, each with its first.
func (g *Engine) distinct(events []*work.Event) (items []*item, copies map[*work.Event]*work.Event) {
	items, copies = make([]*item, 0, len(events)), map[*work.Event]*work.Event{}
	byLetter := make(map[uuid.UUID]*work.Event, len(events))
	for _, e := range events {
		if first := byLetter[e.LetterID]; first != nil {
			copies[e] = first
		} else {
			items, byLetter[e.LetterID] = append(items, newItem(e, g.config.Store.PlaceOf(e), false)), e
		}
	}
	return items, copies
}

// process returns nil once the items need nothing more from their caller.
func (g *Engine) process(in *scope, items []*item, impatient bool) error {
	server := g.config.Store.Server()
	c := &caller{scope: in, ended: make(chan struct{})}
	batch := &schedule.Batch{Events: make([]*schedule.Event, len(items)), Impatient: impatient, Payload: c}
	for i, it := range items {
		batch.Events[i] = &it.Event
	}
	g.tell(func(s *schedule.Scheduler, now time.Time) { s.Arrive(now, batch) })
	select {
	case <-c.ended:
	case <-in.stop.Done():
		if !g.withdraw(c, batch) {
			return in.stop.Err()
		}
	}
	if !impatient && in.stop.Err() == nil {
		in.running.Wait()
	}
	if batch.Err != nil {
		return batch.Err
	}
	return g.confirm(in.stop, server)
}

// confirm goes on for a while after a stop, since the work is done and only the acknowledgement is missing.
func (g *Engine) confirm(stop context.Context, server store.Server) error {
	ctx, cancel := retry.WithGrace(stop, tidyTime)
	defer cancel()
	return g.config.Store.Confirm(ctx, server)
}

// withdraw gives a batch's running handlers their grace, and reports whether the batch has ended.
func (g *Engine) withdraw(c *caller, batch *schedule.Batch) bool {
	g.tell(func(s *schedule.Scheduler, _ time.Time) { s.Withdraw(batch, c.stop.Err()) })
	if c.cancel != nil {
		if await(c.ended, g.config.Grace) {
			return true
		}
		c.cancel()
	}
	return await(c.ended, tidyTime)
}

func await(done <-chan struct{}, limit time.Duration) bool {
	select {
	case <-done:
		return true
	case <-time.After(limit):
		return false
	}
}
