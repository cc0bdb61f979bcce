package run

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

var errOwnTransaction = errors.New("inbox: a handler cannot commit or roll back: return nil or an error instead")

// handlerTx is a transaction as one event's handler and middleware see it. It
// cannot be ended, it is closed once they return, and it sends what is pending
// before any statement of its own.
type handlerTx struct {
	pipeline    *pipeline
	transaction *transaction
	ctx         context.Context // for the methods that take none
	queued      []*pgx.QueuedQuery
	closed      atomic.Bool
}

func (t *handlerTx) Queue(batch *pgx.Batch) { t.queued = append(t.queued, batch.QueuedQueries...) }

func (t *handlerTx) hasCallbacks() bool {
	return slices.ContainsFunc(t.queued, func(q *pgx.QueuedQuery) bool { return q.Fn != nil })
}

func (t *handlerTx) flush(ctx context.Context) error {
	queued := t.queued
	t.queued = nil
	if err := t.pipeline.add(ctx, t.transaction, queued, 0); err != nil {
		return err
	}
	return t.pipeline.flush(ctx, t.transaction)
}

// ready lets the handler do anything on the connection.
func (t *handlerTx) ready(ctx context.Context) error {
	if t.closed.Load() {
		return pgx.ErrTxClosed
	}
	t.pipeline.guard(t.transaction)
	return t.flush(ctx)
}

// readyFor is ready for one statement. If that has travelled with what was pending, it returns its results.
func (t *handlerTx) readyFor(ctx context.Context, sql string, args []any) (pgx.BatchResults, error) {
	if t.closed.Load() || !t.pipeline.isPlain(args) {
		return nil, t.ready(ctx)
	}
	if len(t.queued) == 0 {
		if results, err := t.pipeline.carry(ctx, t.transaction, sql, args); results != nil || err != nil {
			return results, err
		}
	}
	return nil, t.flush(ctx)
}

func (*handlerTx) Commit(context.Context) error   { return errOwnTransaction }
func (*handlerTx) Rollback(context.Context) error { return errOwnTransaction }

// view returns the open transaction as pgx's own type, which savepoints and
// large objects need. After an error it returns one that is closed.
func (t *handlerTx) view(ctx context.Context) (pgx.Tx, error) {
	p, err := t.pipeline, t.ready(ctx)
	if err == nil && p.view == nil {
		p.view, err = p.conn.BeginTx(ctx, pgx.TxOptions{BeginQuery: ";"})
	}
	if err != nil {
		var never pgx.Batch
		never.BeginTx(pgx.TxOptions{})
		return pgx.FailedBatchResults(&never, err).Tx(), err
	}
	return p.view, nil
}

// Begin makes a savepoint, which the handler may end as it likes.
func (t *handlerTx) Begin(ctx context.Context) (pgx.Tx, error) {
	view, err := t.view(ctx)
	if err != nil {
		return nil, err
	}
	return view.Begin(ctx)
}

func (t *handlerTx) LargeObjects() pgx.LargeObjects {
	view, _ := t.view(t.ctx)
	return view.LargeObjects()
}

func (t *handlerTx) Exec(ctx context.Context, sql string, args ...any) (pgconn.CommandTag, error) {
	results, err := t.readyFor(ctx, sql, args)
	switch {
	case err != nil:
		return pgconn.CommandTag{}, err
	case results == nil:
		return t.pipeline.conn.Exec(ctx, sql, args...)
	}
	tag, _ := results.Exec() // Close repeats the error
	return tag, results.Close()
}

func (t *handlerTx) Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error) {
	if !t.closed.Load() {
		t.pipeline.guard(t.transaction) // rows lead to the connection
	}
	results, err := t.readyFor(ctx, sql, args)
	switch {
	case err != nil:
		return pgx.FailedBatchResults(&pgx.Batch{}, err).Query()
	case results == nil:
		return t.pipeline.conn.Query(ctx, sql, args...)
	}
	rows, err := results.Query()
	if err != nil {
		_ = results.Close() // it repeats the error
		return rows, err
	}
	return carriedRows{rows, results}, nil
}

func (t *handlerTx) QueryRow(ctx context.Context, sql string, args ...any) pgx.Row {
	results, err := t.readyFor(ctx, sql, args)
	switch {
	case err != nil:
		return pgx.FailedBatchResults(&pgx.Batch{}, err).QueryRow()
	case results == nil:
		return t.pipeline.conn.QueryRow(ctx, sql, args...)
	}
	return carriedRow{results}
}

func (t *handlerTx) SendBatch(ctx context.Context, batch *pgx.Batch) pgx.BatchResults {
	if err := t.ready(ctx); err != nil {
		return pgx.FailedBatchResults(batch, err)
	}
	return t.pipeline.conn.SendBatch(ctx, batch)
}

func (t *handlerTx) CopyFrom(ctx context.Context, table pgx.Identifier, columns []string, rows pgx.CopyFromSource) (int64, error) {
	if err := t.ready(ctx); err != nil {
		return 0, err
	}
	return t.pipeline.conn.CopyFrom(ctx, table, columns, rows)
}

func (t *handlerTx) Prepare(ctx context.Context, name, sql string) (*pgconn.StatementDescription, error) {
	if err := t.ready(ctx); err != nil {
		return nil, err
	}
	return t.pipeline.conn.Prepare(ctx, name, sql)
}

// Conn cannot return an error. If the event's transaction did not begin, it
// closes the connection, on which a statement could otherwise commit by itself.
func (t *handlerTx) Conn() *pgx.Conn {
	if err := t.ready(t.ctx); err != nil && !t.closed.Load() {
		_ = t.pipeline.conn.Close(t.ctx) // the pipeline has an error already
	}
	return t.pipeline.conn
}

// carriedRows and carriedRow end their batch when they end. An error there has
// either reached the handler through them, or has closed the connection.
type carriedRows struct {
	pgx.Rows
	results pgx.BatchResults
}

func (r carriedRows) Next() bool {
	if r.Rows.Next() {
		return true
	}
	r.Close()
	return false
}

func (r carriedRows) Scan(into ...any) error {
	err := r.Rows.Scan(into...)
	if err != nil {
		r.Close()
	}
	return err
}

func (r carriedRows) Close() {
	r.Rows.Close()
	_ = r.results.Close()
}

type carriedRow struct{ results pgx.BatchResults }

func (r carriedRow) Scan(into ...any) error {
	defer r.results.Close()
	return r.results.QueryRow().Scan(into...)
}
