package inbox

import (
	"context"
	"errors"
	"math"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/semaphore"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
)

// A leased run is recorded before it begins, as a RUNNING row that is due when
// the lease ends. That keeps other replicas off an external call, and it counts
// the runs that took the process with them.
const (
	maxCrashes  = 3
	leaseMargin = 5 * time.Second

	// After a crash, this many runs are suspects. If the culprit is not among
	// them, they are at least out of the way for the next start.
	suspectRuns = 1000
	suspectTime = 10 * time.Minute
)

func leaseFor(h *handler) time.Duration {
	if h.external {
		return h.timeout + leaseMargin
	}
	return time.Second // from there on, its transaction's locks hold it
}

// suspicion is a consumer's state after an unclean restart.
type suspicion struct {
	runsLeft atomic.Int64
	until    atomic.Pointer[time.Time]
}

func (s *suspicion) begin() {
	s.until.Store(new(time.Now().Add(suspectTime)))
	s.runsLeft.Store(suspectRuns)
}

// isSuspect reports whether the event may be one that kills the process.
func (c *Consumer) isSuspect(d *delivery) bool {
	if d.row != nil && (d.row.Crashes > 0 || d.row.Cause == deadletter.Crashed) {
		return true
	}
	return c.suspicion.runsLeft.Load() > 0 && time.Now().Before(*c.suspicion.until.Load())
}

func (c *Consumer) needsLease(d *delivery) bool {
	return d.mayRun() && (d.route.handler.external || c.isSuspect(d))
}

// processGate is held in part by every running handler of every consumer, and in
// whole by a suspect's, so that a crash can be pinned on one event.
var processGate = semaphore.NewWeighted(wholeProcess)

const wholeProcess = math.MaxInt32

// runLeased sees the event at the front of the queue through to its outcome.
func (w *worker) runLeased(ctx, stop context.Context) error {
	d, part := w.queue[0], int64(1)
	if w.isSuspect(d) {
		part = wholeProcess
	}
	solo := &worker{Consumer: w.Consumer, job: w.job, queue: []*delivery{d}, leases: true}
	w.queue = w.queue[1:]
	return holding(stop, processGate, part, func() (err error) {
		for len(solo.queue) > 0 && err == nil {
			if d.leased && !d.ran && d.route.handler.external {
				err = solo.runExternal(ctx, d)
			} else {
				err = solo.stint(ctx, ctx)
			}
		}
		if err != nil && d.leased {
			solo.giveUpLease(ctx, d, err)
		}
		if d.outcome.Result.isParked() {
			w.dropFollowers(d)
		}
		return err
	})
}

// dropFollowers forgets the rows that were loaded only in the hope that d would
// pass. Each would take a transaction to learn that it still waits.
func (w *worker) dropFollowers(d *delivery) {
	for len(w.queue) > 0 && w.queue[0].line == d.line && w.queue[0].row != nil && !w.queue[0].row.Scheduled {
		w.queue = w.queue[1:]
	}
}

func (w *worker) runExternal(ctx context.Context, d *delivery) error {
	err := w.callExternal(ctx, d)
	if err != nil && ctx.Err() != nil {
		return errors.Join(ctx.Err(), err)
	}
	w.noteRun(d, err)
	return nil
}

// queueOtherRuns keeps a stream's external calls from overlapping under
// NewestWins, where no parked row holds up another event.
func (g *group) queueOtherRuns(batch *pgx.Batch) {
	s := &g.steps[0]
	if !g.config.NewestWins || !g.leases || s.leased || s.sequence() == 0 {
		return
	}
	batch.Queue(pg.PreferIndexes) // no handler runs in the transaction that takes a lease
	batch.Queue(g.schema.SQL(`
		SELECT EXISTS (SELECT FROM waybill.parked WHERE line = $1::uuid AND id <> $2::uuid AND state = 'retrying' AND cause = 'RUNNING')`),
		parked.UUID(s.line), parked.UUID(s.letterID),
	).QueryRow(func(row pgx.Row) error { return row.Scan(&s.facts.otherRuns) })
}

// holdLease follows the commit of a RUNNING row, which the event now goes on from.
func (w *worker) holdLease(s *step) {
	row := s.change.Row
	row.Revision++
	row.Scheduled = true
	s.row, s.leased = &row, true
	w.queue = append(w.queue, s.delivery)
	w.suspicion.runsLeft.Add(-1)
}

// giveUpLease makes one try to record a run that a shutdown or an outage cut
// short, so that it does not look like a crash.
func (w *worker) giveUpLease(ctx context.Context, d *delivery, cause error) {
	if errors.Is(cause, errAbandoned) {
		return // the call is still running, so the lease must run out
	}
	if !d.ran {
		d.ran, d.failure = true, Transient(cause)
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	_ = w.stint(ctx, ctx) // if it fails, the lease runs out
}
