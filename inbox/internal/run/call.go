package run

import (
	"context"
	"errors"

	"github.com/parcelflow/waybill/inbox/internal/decide"
	"github.com/parcelflow/waybill/inbox/internal/schedule"
	"github.com/parcelflow/waybill/inbox/internal/work"
)

// call makes the outside call of a stream's first event. If it is not to be
// made, the later events are recorded too, since the same probably goes for them.
func (j *job) call(stream []*work.Event) {
	e, later := stream[0], stream[1:]
	if j.isStopped() {
		return
	}
	// Another event with this ID must not be called too, but be found to conflict.
	identity, _ := e.Identity()
	if _, taken := j.runner.calling.LoadOrStore(identity, nil); taken {
		j.stumble(j.take(e), errLeftOut)
		return
	}
	defer j.runner.calling.Delete(identity)
	var first answer
	called := false
	if !j.gated(stream[:1], func() {
		j.take(e)
		first = j.runner.starter.record(context.WithoutCancel(j.ctx), stream[:1])[0] // a start that is left behind would look like a crash
		if called = first.err == nil && first.step.Action == decide.StartCall; called {
			j.handBackWaiting(later)
			e.Run = &work.Run{Err: j.runner.callOutside(j.ctx, e)}
		}
	}) {
		return
	}
	if first.err != nil {
		j.stumble(stream[:1], first.err)
		return
	}
	if !called {
		if j.settle([]*decide.Step{first.step}); first.step.HasOutcome() {
			j.record(j.take(later...))
		}
		return
	}

	j.release()
	switch err := e.Run.Err; {
	case err == nil:
	case j.ctx.Err() == nil:
		j.noteFailure(e)
	case errors.Is(err, errAbandoned):
		// The call is still running, so its record must keep others off until it expires.
		j.report(stream[:1], schedule.Report{Status: schedule.Broken, Err: j.ctx.Err()})
		return
	case e.Row == nil:
		// A shutdown is no failure of the event's, so it makes no letter.
		j.endRuns(stream[:1])
		e.Run = nil
		j.report(stream[:1], again)
		return
	default:
		e.Run.Err = work.Mark(err, work.Transient, 0) // nor does it spend an attempt
	}
	if change := first.step.Change; change != nil {
		row := change.Row
		row.Revision++
		row.Scheduled, e.Row = true, &row
	}
	j.record(stream[:1])
}
