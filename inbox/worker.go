package inbox

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/retry"
)

const (
	// stintTime is how long a worker keeps its connection before others get a turn.
	stintTime = 100 * time.Millisecond
	// maxStumbles is how often a transient error is retried on the spot.
	maxStumbles = 3
)

// worker takes streams from a job and settles their events in order.
type worker struct {
	*Consumer
	job *job
	// queue is what the worker has taken and not yet settled.
	queue []*delivery
	// leases is set on a worker that sees one event through a recorded run.
	leases bool
	// hasTurn is set while no other worker may run a group.
	hasTurn bool

	// These wait until the worker holds no connection.
	notices []deadletter.Notice
	rest    time.Duration
}

func (w *worker) run(ctx, stop context.Context) error {
	for w.refill() {
		err := holding(stop, w.workers, 1, func() error {
			if w.needsLease(w.queue[0]) {
				return w.runLeased(ctx, stop)
			}
			turns := int64(0)
			if _, m := w.nextShape(); m == inTurns {
				turns = 1
			}
			w.hasTurn = turns == 1
			return holding(stop, w.turn, turns, func() error {
				return holding(stop, processGate, 1, func() error { return w.stint(ctx, stop) })
			})
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// holding runs fn with n units of a semaphore. For none, it does not queue.
func holding(ctx context.Context, s *semaphore.Weighted, n int64, fn func() error) error {
	if n > 0 {
		if err := s.Acquire(ctx, n); err != nil {
			return err
		}
		defer s.Release(n)
	}
	return fn()
}

// nextShape returns the most events that the next group may have, and its mode.
func (w *worker) nextShape() (int, mode) {
	size, m := w.pace.current()
	if size = min(size, len(w.queue)); w.queue[0].alone {
		size = 1
	}
	if size == 1 && m == inTurns {
		m = lone // which may take long, so it takes no turn
	}
	return size, m
}

func (w *worker) refill() bool {
	if len(w.queue) == 0 && !w.leases {
		size, _ := w.pace.current()
		w.queue = w.job.take(size, w.config.MixTenants)
	}
	return len(w.queue) > 0
}

// stint runs groups on one connection until one fails or its time is up. It
// returns an error only if the worker cannot go on.
func (w *worker) stint(ctx, stop context.Context) error {
	defer w.afterStint(ctx, stop)
	session, err := w.openSession(stop)
	if err != nil {
		return err
	}
	defer session.close()

	var finished *group
	for started := time.Now(); ; {
		var next *group
		if finished == nil || stop.Err() == nil && time.Since(started) < stintTime {
			next = w.nextGroup()
		}
		if finished == nil && next == nil {
			return nil
		}
		sent := time.Now()
		err := session.exchange(ctx, finished, next)
		if finished != nil && !finished.committed {
			w.putBack(next, 0)
			return w.regroup(ctx, session, finished, nil, err)
		}
		if finished != nil {
			w.settle(ctx, finished)
		}
		if next == nil {
			return nil
		}
		if err != nil {
			return w.regroup(ctx, session, next, nil, err)
		}

		next.plan()
		began := time.Now()
		if culprit, err := next.runHandlers(ctx, session.tx); err != nil {
			return w.regroup(ctx, session, next, culprit, err)
		}
		w.pace.succeeded(next.mode, next.done, time.Since(began), time.Since(sent))
		w.putBack(next, next.done)
		finished = next
	}
}

func (w *worker) afterStint(ctx, stop context.Context) {
	for _, notice := range w.notices {
		w.config.OnQuarantine(ctx, notice)
	}
	if w.rest > 0 {
		retry.Sleep(stop, w.rest)
	}
	w.notices, w.rest = nil, 0
}

// nextGroup takes as much from the front of the queue as may share a transaction.
func (w *worker) nextGroup() *group {
	if !w.refill() {
		return nil
	}
	type identity struct{ id, source, tenant string }
	size, m := w.nextShape()
	if w.hasTurn != (m == inTurns) {
		return nil
	}
	seen := make(map[identity]bool, size)
	n := 0
	for _, d := range w.queue[:size] {
		// Two events with one ID cannot both claim the receipt in one statement.
		who := identity{d.event.EventID, d.event.Source, d.event.TenantID}
		// After a failed commit, the queue can hold the next tenant's events too.
		mixes := !w.config.MixTenants && d.event.TenantID != w.queue[0].event.TenantID
		if !w.leases && w.needsLease(d) || n > 0 && (d.alone || mixes || seen[who] && d.hasIdentity()) {
			break
		}
		seen[who] = true
		n++
	}
	if n == 0 {
		return nil
	}
	g := w.newGroup(w.queue[:n], w.leases)
	g.mode = m
	w.queue = w.queue[n:]
	return g
}

// putBack returns a group's steps from the given one on to the front of the queue.
func (w *worker) putBack(g *group, from int) {
	if g == nil || from >= g.held {
		return
	}
	queue := make([]*delivery, 0, g.held-from+len(w.queue))
	for i := from; i < g.held; i++ {
		queue = append(queue, g.steps[i].delivery)
	}
	w.queue, g.held = append(queue, w.queue...), from
}

// regroup rolls a failed group back and decides how its events are tried
// again. culprit is set if a handler failed. Only a lone run counts against an event.
func (w *worker) regroup(ctx context.Context, session *session, g *group, culprit *delivery, err error) error {
	lost := false
	if errors.Is(err, errAbandoned) {
		session.abandon(ctx)
	} else {
		lost = session.abort(ctx, err) && (culprit == nil || !closesConnection(err))
	}
	w.putBack(g, 0)
	if ctx.Err() != nil {
		return ctx.Err()
	}

	if !g.isLone() {
		w.config.Logger.DebugContext(ctx, "a group failed and is being split", "events", len(g.steps), "sqlstate", pg.Code(err))
		conflict := isConflict(err)
		w.pace.failed(g.mode, conflict)
		for i := range g.steps {
			d := g.steps[i].delivery
			d.alone = !conflict && (d == culprit || culprit == nil)
		}
		return nil
	}

	d := g.steps[0].delivery
	handlerRan := g.steps[0].callsHandler
	if class, _ := classOf(err); lost || class == transient || !handlerRan {
		err = Transient(err)
		if d.stumbles++; d.stumbles < maxStumbles {
			w.rest = retry.Delay(d.stumbles, 10*time.Millisecond, time.Second)
			return nil
		}
	}
	d.stumbles = 0
	if !handlerRan {
		return err
	}
	w.noteRun(d, err)
	return nil
}

// noteRun keeps how a handler ended for the next transaction to record.
func (w *worker) noteRun(d *delivery, failure error) {
	d.ran, d.failure, d.alone = true, failure, false
	if failure != nil {
		w.outages.failed(d)
	}
}
