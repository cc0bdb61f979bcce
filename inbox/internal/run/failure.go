package run

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/inbox/internal/schedule"
	"github.com/parcelflow/waybill/inbox/internal/work"
	"github.com/parcelflow/waybill/internal/retry"
)

// quickRetries is how often a passing error is retried before anything is recorded.
const quickRetries = 2

func quickDelay(tries int) time.Duration { return retry.Delay(tries, 10*time.Millisecond, time.Second) }

// failed deals with a taken event whose transactional handler, or commit, has failed.
func (j *job) failed(e *work.Event, err error, lost bool) {
	events := []*work.Event{e}
	if j.ctx.Err() != nil {
		j.report(events, again) // a shutdown spends no attempt
		return
	}
	if lost && !closesConnection(err) {
		err = work.Mark(err, work.Transient, 0)
	}
	class, _ := work.ClassOf(err)
	if class == work.Transient && e.QuickRetries < quickRetries {
		e.QuickRetries++
		j.sendAlone(events, quickDelay(e.QuickRetries))
		return
	}
	e.Run = &work.Run{Err: err}
	j.noteFailure(e)
	if class != work.Rejection {
		events = append(events, j.takeUpTo(waiting, j.behind(e))...) // they will wait behind it
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.failures = append(j.failures, events...)
}

func (j *job) noteFailure(e *work.Event) {
	if j.runner.Rules.Outages.Failed(e, time.Now()) {
		j.runner.Observer.OutageBegan(j.ctx, e)
	}
}

// stumble hands back taken events after a failure of Waybill's own statements.
func (j *job) stumble(events []*work.Event, err error) {
	for _, e := range events {
		report := schedule.Report{Status: schedule.Again}
		switch {
		case j.isStopped():
		case isBusy(err):
			e.Waits++
			report.Wait = quickDelay(e.Waits)
		case e.Stumbles < quickRetries && !errors.Is(err, context.DeadlineExceeded):
			e.Stumbles++
			report.Wait = quickDelay(e.Stumbles)
		default:
			report = schedule.Report{Status: schedule.Broken, Err: err}
		}
		j.report([]*work.Event{e}, report)
	}
}

// closesConnection is a handler's own fault that pgx answers by closing the
// connection: a context that ends, or an argument in a batch that it cannot encode.
func closesConnection(err error) bool {
	preprocessing, ok := errors.AsType[pgx.ErrPreprocessingBatch](err)
	return errors.Is(err, errTimeout) || errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled) ||
		ok && strings.HasPrefix(preprocessing.Error(), "error preprocessing batch (build)")
}
