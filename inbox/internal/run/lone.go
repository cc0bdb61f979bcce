package run

import (
	"math"

	"github.com/parcelflow/waybill/inbox/internal/decide"
	"github.com/parcelflow/waybill/inbox/internal/work"
	"github.com/parcelflow/waybill/internal/pg"
)

// runLone gives each of a stream's events a transaction that shares nothing.
func (j *job) runLone(stream []*work.Event) {
	for _, e := range stream {
		passed := false
		if j.start(e) {
			j.guarded([]*work.Event{e}, func() { passed = j.runOne(e) })
		}
		if !passed {
			j.handBackWaiting(stream)
			return
		}
	}
}

// runOne reports whether the stream's next event could run now.
func (j *job) runOne(e *work.Event) (passed bool) {
	g, _ := decide.NewGroup([]*work.Event{e}, true)
	end := j.transact(j.ctx, g, math.MaxInt64)
	events, step := j.take(e), g.Steps[0]
	switch {
	case end.err == nil:
		j.settle(g.Steps)
		if step.Verdict.Result.IsParked() {
			j.recordLater(j.take(j.behind(e)...)) // they would each take a transaction to learn that they wait
		}
		return step.HasOutcome() && !step.Verdict.Result.IsParked()
	case end.handlersRan:
		j.failed(e, end.err, end.lost)
	case pg.IsBadContent(end.err):
		j.recordLater(events)
	default:
		j.stumble(events, end.err)
	}
	return false
}
