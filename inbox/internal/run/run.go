// Package run carries out jobs: it calls handlers, in transactions or outside
// them, and has every outcome committed. It does not choose which events run.
//
// An event takes one of five routes:
//
//   - express: it is new and next, so its transaction shares round trips with its neighbours'.
//   - lone: it may run, but needs the whole rule, under its stream's lock.
//   - shared: many events in one transaction, if the consumer asks for that.
//   - call: an outside call, with its start and its result recorded.
//   - recorded: no handler runs, as for a duplicate, a gap or a failure.
package run

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/semaphore"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/inbox/internal/decide"
	"github.com/parcelflow/waybill/inbox/internal/observe"
	"github.com/parcelflow/waybill/inbox/internal/schedule"
	"github.com/parcelflow/waybill/inbox/internal/store"
	"github.com/parcelflow/waybill/inbox/internal/work"
)

// A job should have at most JobSize events, and about JobTime of work. A shared
// transaction needs more to pay.
const (
	JobSize       = 64
	JobTime       = 50 * time.Millisecond
	SharedJobTime = 100 * time.Millisecond
)

// Config is fixed for the life of a runner.
type Config struct {
	Pool     *pgxpool.Pool
	Store    *store.Store
	Rules    *decide.Rules
	Observer *observe.Observer

	Middleware []work.Middleware
	// Shares lets the events of a job share a transaction.
	Shares       bool
	OnQuarantine func(context.Context, deadletter.Notice)
}

// Runner runs a consumer's jobs. It is safe for concurrent use.
type Runner struct {
	Config
	poolShare *semaphore.Weighted
	// merges says that transactions may share a round trip, and carries that a
	// handler's first statement may go in one too.
	merges, carries bool
	// starter records the starts of calls, which hold their slots meanwhile, and recorder all else.
	starter, recorder recorder
	sharing           sharing
	hooks             chan struct{}
	// calling has the [work.Identity] of each event whose call has no receipt yet.
	calling sync.Map
}

// New does not touch the database.
func New(config Config) *Runner {
	conn := config.Pool.Config().ConnConfig
	// The other modes prepare every statement anew, or cannot tell results apart.
	merges := slices.Contains(
		[]pgx.QueryExecMode{pgx.QueryExecModeCacheStatement, pgx.QueryExecModeCacheDescribe, pgx.QueryExecModeExec}, conn.DefaultQueryExecMode)
	return &Runner{
		Config: config, poolShare: shareOf(config.Pool), hooks: make(chan struct{}, hookSlots),
		merges: merges, carries: merges && conn.Tracer == nil, // a tracer would see a batch in place of the handler's query
		starter:  recorder{store: config.Store, rules: config.Rules, startsCalls: true},
		recorder: recorder{store: config.Store, rules: config.Rules},
	}
}

// Job is events to run one after another, with each stream's together and in order.
type Job struct {
	Events []*work.Event
	// Stop ends the starting of handlers. The job's context ends those that are running.
	Stop context.Context
	// Impatient lets an event that is stuck behind another run elsewhere. Its
	// outcome may then be a duplicate of itself.
	Impatient bool
	// Watchful has the runs recorded, since a replica has died lately.
	Watchful bool

	// Report hands events back, each once. The job does not touch them afterwards.
	Report func([]Report)
	// Release says, once, that the job needs its slot no longer.
	Release func()
}

// Report is the answer for the event at an index of [Job.Events].
type Report struct {
	Index int
	schedule.Report
}

// Run carries out a job, and returns once the hooks that it has called have too.
func (r *Runner) Run(ctx context.Context, order Job) {
	j := newJob(ctx, r, order)
	defer j.end()
	switch {
	case order.Events[0].IsCall():
		j.call(order.Events)
	case r.Shares && j.share(order.Events):
	default:
		j.route(order.Events)
	}
}
