package run

import (
	"errors"
	"time"
	"uuid"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/inbox/internal/decide"
	"github.com/parcelflow/waybill/inbox/internal/schedule"
	"github.com/parcelflow/waybill/inbox/internal/work"
	"github.com/parcelflow/waybill/internal/retry"
)

// applied follows the commits of the express route.
func (j *job) applied(events []*work.Event) {
	if events = j.take(events...); len(events) == 0 {
		return
	}
	j.mu.Lock()
	j.committedAt = time.Now()
	j.mu.Unlock()
	for _, e := range events {
		if e.Outcome.Result = e.LikelyResult(); e.Outcome.Result == work.Applied {
			j.runner.Rules.Outages.Succeeded(e, time.Now())
		}
		j.runner.Observer.Settled(j.ctx, e)
	}
	j.report(events, schedule.Report{Status: schedule.Done, Succeeded: true})
}

func (j *job) recordLater(events []*work.Event) {
	if len(events) > 0 {
		j.recording.Go(func() { j.record(events) })
	}
}

// record has taken events recorded, and reports them.
func (j *job) record(events []*work.Event) {
	if len(events) == 0 {
		return
	}
	// A call that a shutdown has cut short must not look like a crash.
	ctx, cancel := retry.WithGrace(j.ctx, time.Second)
	defer cancel()
	for tries := 1; len(events) > 0; tries++ {
		answers := j.runner.recorder.record(ctx, events)
		// An event that is handed back may be dropped, and its run forgotten. So its stream tries again here.
		stays := map[uuid.UUID]bool{}
		var staying []*work.Event
		var steps []*decide.Step
		var cause error
		for i, e := range events {
			switch err := answers[i].err; {
			case err == nil:
				steps = append(steps, answers[i].step)
			case stays[e.Key()] || e.Run != nil && j.ctx.Err() == nil && (j.order.Impatient || isBusy(err) || tries <= quickRetries):
				stays[e.Key()], staying, cause = true, append(staying, e), err
			default:
				j.stumble(events[i:i+1], err)
			}
		}
		j.settle(steps)
		if events = staying; len(events) > 0 {
			if tries > quickRetries {
				j.runner.Observer.Warn(j.ctx, "record a handler's result", cause)
			}
			retry.Sleep(j.ctx, quickDelay(tries))
		}
	}
}

// settle reports the taken events of steps that have committed.
func (j *job) settle(steps []*decide.Step) {
	var reports []Report
	var notices []deadletter.Notice
	for _, step := range steps {
		if j.runner.OnQuarantine != nil && step.Quarantines() {
			notices = append(notices, step.Change.Row.Notice())
		}
		reports = append(reports, Report{j.tickets[step.Event].index, j.conclude(step)})
	}
	if len(reports) > 0 {
		j.order.Report(reports)
	}
	if len(notices) > 0 {
		j.notify(notices)
	}
}

func (j *job) conclude(step *decide.Step) schedule.Report {
	e, verdict := step.Event, step.Verdict
	switch step.Action {
	case decide.Postpone:
		e.Alone, e.Deaths = true, max(e.Deaths, step.Facts.Deaths)
		return again
	case decide.Yield:
		return schedule.Report{Status: schedule.Elsewhere}
	}
	e.Outcome = work.Outcome{Result: verdict.Result, DueIn: verdict.DueIn, Woke: step.Stream.Woke}
	if verdict.Result.IsParked() {
		e.Outcome.Cause = verdict.Cause
	}
	succeeded := verdict.Result == work.Applied || verdict.Result == work.Rejected
	if succeeded {
		j.runner.Rules.Outages.Succeeded(e, time.Now())
	}
	j.runner.Observer.Recorded(j.ctx, step)
	return schedule.Report{Status: schedule.Done, Succeeded: succeeded, Failed: !succeeded && e.Failure() != nil}
}

// isBusy reports whether one of Waybill's own statements only has to wait its turn.
func isBusy(err error) bool { return work.IsConflict(err) || errors.Is(err, errLeftOut) }
