package run

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/parcelflow/waybill/inbox/internal/decide"
	"github.com/parcelflow/waybill/inbox/internal/work"
	"github.com/parcelflow/waybill/internal/pg"
)

// A shared transaction is given up if one handler takes sharedPatience, or all
// take sharedLimit. The first is below PostgreSQL's deadlock_timeout, and it is
// kept here and not by the server, so no handler meets an error that is the group's.
const sharedPatience, sharedLimit = 500 * time.Millisecond, 5 * time.Second

// share runs the events in one transaction. If that fails, it counts against
// none of them, and they are still the job's to run one by one.
func (j *job) share(events []*work.Event) (done bool) {
	runsAlone := func(e *work.Event) bool { return e.Alone || e.Run != nil }
	if len(events) == 1 || j.isStopped() || !j.runner.sharing.isOn() || slices.ContainsFunc(events, runsAlone) {
		return false
	}
	g, _ := decide.NewGroup(events, true)
	end, ran := ending{}, false
	j.guarded(events, func() {
		ctx, cancel := context.WithTimeout(j.ctx, sharedLimit)
		defer cancel()
		end, ran = j.transact(ctx, g, sharedPatience), true
	})
	if !ran {
		return true
	}
	j.runner.sharing.note(end.err == nil)
	if end.err != nil {
		j.runner.Observer.GroupFailed(j.ctx, len(g.Steps), pg.Code(end.err))
		return false
	}
	j.take(g.Events()...)
	j.settle(g.Steps)
	return true
}

// sharing is off for a while after a failure, and for longer if failures go on.
// Each costs the work of a whole group.
type sharing struct {
	mu    sync.Mutex
	pause time.Duration
	until time.Time
}

func (s *sharing) isOn() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return time.Now().After(s.until)
}

func (s *sharing) note(succeeded bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if succeeded {
		s.pause -= s.pause / 4
		return
	}
	s.until = time.Now().Add(s.pause)
	s.pause = min(max(2*s.pause, 20*time.Millisecond), 10*time.Second)
}
