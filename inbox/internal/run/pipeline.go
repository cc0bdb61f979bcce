package run

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/parcelflow/waybill/inbox/internal/store"
	"github.com/parcelflow/waybill/inbox/internal/work"
	"github.com/parcelflow/waybill/internal/pg"
)

// commitDelay is how long a COMMIT waits for the next handler's first statement.
const commitDelay = time.Millisecond

var (
	// errNotClaimed is what a handler sees in place of an error that is not its own.
	errNotClaimed = errors.New("inbox: this event's transaction could not begin, so it will run again")
	errCutShort   = errors.New("a statement's argument or callback panicked")
)

// pipeline is a connection on which transactions follow one another. Statements
// wait in it until somebody needs an answer. Its first error ends it.
type pipeline struct {
	ctx  context.Context
	conn *pgx.Conn
	// merges and carries are as in [Runner].
	merges, carries bool
	onCommit        func([]*work.Event)
	// view is the connection as a pgx transaction, once a handler has needed that.
	view pgx.Tx

	// mu is held through a round trip, since the timer makes them too.
	mu      sync.Mutex
	pending []*pgx.QueuedQuery
	// timeout is the shortest of the handlers that have statements pending, or 0.
	timeout time.Duration
	timer   *time.Timer
	// open has the transactions that are not known to have committed, in order.
	open []*transaction
	// prepared has the SQL that has been sent, which pgx will not prepare again.
	prepared map[string]bool
	err      error
}

type transaction struct {
	event *work.Event
	// from is where its statements begin among the pending ones.
	from                                      int
	sent, claimed, guarded, ending, committed bool
}

func newPipeline(ctx context.Context, conn *pgx.Conn, onCommit func([]*work.Event)) *pipeline {
	return &pipeline{ctx: ctx, conn: conn, onCommit: onCommit, prepared: map[string]bool{}}
}

// hasStream reports whether an earlier event of e's stream has yet to commit.
func (p *pipeline) hasStream(e *work.Event) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.ContainsFunc(p.open, func(t *transaction) bool { return t.event.Key() == e.Key() })
}

// begin adds the start of an event's transaction.
func (p *pipeline) begin(t *transaction, s *store.Store) error {
	var claim pgx.Batch
	s.QueueClaim(&claim, t.event, &t.claimed)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.err != nil {
		return p.err
	}
	if len(p.pending) > 0 && p.timer == nil {
		p.timer = time.AfterFunc(commitDelay, func() { _ = supervise(p.ctx, p.flushOwn) }) // p.err has the error
	}
	// These need no preparing if a transaction is open, since its own were the same.
	t.from, p.pending, p.open = len(p.pending), append(p.pending, claim.QueuedQueries...), append(p.open, t)
	return nil
}

// add takes a handler's statements. They must be answered within its timeout.
func (p *pipeline) add(ctx context.Context, t *transaction, statements []*pgx.QueuedQuery, timeout time.Duration) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if slices.ContainsFunc(statements, func(q *pgx.QueuedQuery) bool { return !p.isPlain(q.Arguments) }) {
		p.guardLocked(t)
	}
	if slices.ContainsFunc(statements, func(q *pgx.QueuedQuery) bool { return p.wouldPrepareElsewhere(t, q.SQL) }) {
		p.send(ctx)
	}
	if len(statements) > 0 {
		p.pending, p.timeout = append(p.pending, statements...), min(cmp.Or(p.timeout, timeout), timeout)
	}
	return p.errFor(t)
}

// isPlain reports whether a statement with these arguments is a single one with
// parameters. That cannot end a transaction, and pgx treats it alike in a batch.
func (p *pipeline) isPlain(args []any) bool {
	if !p.merges || len(args) == 0 {
		return false
	}
	switch args[0].(type) {
	case pgx.QueryExecMode, pgx.QueryResultFormats, pgx.QueryResultFormatsByOID, pgx.QueryRewriter:
		return false
	}
	return true
}

// guard comes before anything of a handler's that is not plain.
func (p *pipeline) guard(t *transaction) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.guardLocked(t)
}

func (p *pipeline) guardLocked(t *transaction) {
	if !t.guarded {
		batch := pgx.Batch{QueuedQueries: p.pending}
		store.QueueGuard(&batch)
		t.guarded, p.pending = true, batch.QueuedQueries
	}
}

// wouldPrepareElsewhere reports whether pgx, which prepares a batch before it
// runs any of it, would prepare t's statement under another event's role and settings.
func (p *pipeline) wouldPrepareElsewhere(t *transaction, sql string) bool {
	return p.open[0] != t && p.open[0].sent && !p.prepared[sql]
}

// commit adds the end of the last transaction.
func (p *pipeline) commit() {
	p.mu.Lock()
	defer p.mu.Unlock()
	t, end := p.open[len(p.open)-1], pgx.Batch{QueuedQueries: p.pending}
	store.QueueCommit(&end, t.guarded, &t.committed)
	t.ending, p.pending = true, end.QueuedQueries
}

// flush sends what is pending for the handler of t.
func (p *pipeline) flush(ctx context.Context, t *transaction) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.send(ctx)
	return p.errFor(t)
}

// flushOwn sends what is pending when no handler has asked for that.
func (p *pipeline) flushOwn(dog watchdog) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.pending) == 0 || p.err != nil {
		return p.err
	}
	hasHandlers := p.timeout != 0
	err := dog.limit(p.ctx, cmp.Or(p.timeout, pg.Timeout), func(ctx context.Context) error {
		p.send(ctx)
		return p.err
	})
	if hasHandlers {
		p.err = err
	} else if errors.Is(err, errTimeout) {
		p.err = work.Mark(p.err, work.Transient, 0)
	}
	return p.err
}

// carry sends what is pending together with a handler's statement, and returns
// the results from that statement on. It returns neither if they cannot go together.
func (p *pipeline) carry(ctx context.Context, t *transaction, sql string, args []any) (pgx.BatchResults, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.carries || t.sent || p.err != nil || p.wouldPrepareElsewhere(t, sql) {
		return nil, nil
	}
	results := p.trip(ctx, &pgx.QueuedQuery{SQL: sql, Arguments: args})
	return results, p.errFor(t)
}

func (p *pipeline) send(ctx context.Context) {
	if len(p.pending) > 0 && p.err == nil {
		p.trip(ctx, nil)
	}
}

// trip sends the pending statements and reads their results. If there is a last
// statement, and the others succeed, it leaves that one's to the caller.
func (p *pipeline) trip(ctx context.Context, last *pgx.QueuedQuery) pgx.BatchResults {
	own := p.pending
	batch := &pgx.Batch{QueuedQueries: own}
	if last != nil {
		batch.QueuedQueries = append(batch.QueuedQueries, last)
	}
	p.pending, p.timeout, p.err = nil, 0, errCutShort
	p.stopTimer()
	for _, t := range p.open {
		t.sent, t.from = true, 0
	}
	for _, statement := range batch.QueuedQueries {
		p.prepared[statement.SQL] = true
	}
	defer p.noteCommits()

	results := p.conn.SendBatch(ctx, batch)
	if err := read(results, own); err != nil || last == nil {
		p.err = cmp.Or(err, results.Close())
		return nil
	}
	p.err = nil
	return results
}

func read(results pgx.BatchResults, statements []*pgx.QueuedQuery) (err error) {
	for i, statement := range statements {
		if statement.Fn != nil {
			err = statement.Fn(results)
		} else {
			_, err = results.Exec()
		}
		if err != nil {
			// Close would go on to call the callbacks of statements that must not count.
			for _, later := range statements[i:] {
				later.Fn = nil
			}
			return err
		}
	}
	return nil
}

func (p *pipeline) stopTimer() {
	if p.timer != nil {
		p.timer.Stop()
		p.timer = nil
	}
}

func (p *pipeline) noteCommits() {
	var events []*work.Event
	for len(p.open) > 0 && p.open[0].committed {
		events, p.open = append(events, p.open[0].event), p.open[1:]
	}
	if len(events) > 0 {
		p.onCommit(events)
	}
}

// errFor keeps from a handler the server's errors that it could take for its own.
func (p *pipeline) errFor(t *transaction) error {
	if !t.claimed && isFromServer(p.err) {
		return errNotClaimed
	}
	return p.err
}

// check finds a handler that returned nil from a transaction that cannot go on.
func (p *pipeline) check(t *transaction) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch conn := p.conn.PgConn(); {
	case p.err != nil || !t.sent:
		return p.errFor(t)
	case conn.IsClosed():
		return errors.New("the handler returned nil, but its connection is closed")
	case conn.IsBusy():
		return errors.New("the handler returned with rows or batch results still open")
	case conn.TxStatus() == 'E':
		return errors.New("the handler returned nil after one of its statements failed")
	case conn.TxStatus() != 'T':
		return work.Mark(errOwnTransaction, work.Permanent, 0)
	}
	return nil
}

// finishWithoutLast commits the transactions before that of a handler that has
// failed. It returns the first that did not commit, and the pipeline's error, if any.
func (p *pipeline) finishWithoutLast() (stuck transaction, err error) {
	p.mu.Lock()
	if n := len(p.open) - 1; n >= 0 && !p.open[n].ending {
		p.pending = p.pending[:p.open[n].from]
	}
	p.mu.Unlock()
	if err := supervise(p.ctx, p.flushOwn); errors.Is(err, errAbandoned) {
		return stuck, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stopTimer()
	if len(p.open) > 0 {
		stuck = *p.open[0]
	}
	return stuck, p.err
}

// isFromServer reports whether a statement failed when it was its turn to run.
func isFromServer(err error) bool {
	_, early := errors.AsType[pgx.ErrPreprocessingBatch](err)
	_, fromServer := errors.AsType[*pgconn.PgError](err)
	return fromServer && !early
}
