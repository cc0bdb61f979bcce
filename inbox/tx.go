package inbox

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

var errOwnTransaction = errors.New("inbox: a handler cannot commit or roll back: return nil or an error instead")

// queuedStatements is what a group's queued handlers have yet to send.
type queuedStatements struct {
	batch pgx.Batch
	// steps has, for each statement, the step that queued it.
	steps []int
	// err ends the group, even if a handler hides it. It probably came from step culprit.
	err     error
	culprit int
}

// flush sends the statements and reads all their results.
func (q *queuedStatements) flush(ctx context.Context, tx pgx.Tx) error {
	if q.batch.Len() == 0 || q.err != nil {
		return q.err
	}
	batch, steps := q.batch, q.steps
	q.batch, q.steps = pgx.Batch{}, nil
	for i, statement := range batch.QueuedQueries {
		read := statement.Fn
		statement.Fn = func(results pgx.BatchResults) error {
			q.culprit = steps[i]
			if read != nil {
				return read(results)
			}
			_, err := results.Exec()
			return err
		}
	}
	q.culprit = steps[0]
	q.err = tx.SendBatch(ctx, &batch).Close()
	return q.err
}

// handlerTx is the group's transaction as one event's handler and middleware
// see it. It cannot be ended, it is closed once they return, and it sends the
// queued statements before any of its own.
type handlerTx struct {
	tx     pgx.Tx
	ctx    context.Context // for the methods that take none
	step   int
	queued *queuedStatements
	closed atomic.Bool
}

func (t *handlerTx) queue(batch *pgx.Batch) {
	for _, statement := range batch.QueuedQueries {
		t.queued.batch.QueuedQueries = append(t.queued.batch.QueuedQueries, statement)
		t.queued.steps = append(t.queued.steps, t.step)
	}
}

func (t *handlerTx) ready(ctx context.Context) error {
	if t.closed.Load() {
		return pgx.ErrTxClosed
	}
	return t.queued.flush(ctx, t.tx)
}

func (*handlerTx) Commit(context.Context) error   { return errOwnTransaction }
func (*handlerTx) Rollback(context.Context) error { return errOwnTransaction }

// Begin makes a savepoint, which the handler may end as it likes.
func (t *handlerTx) Begin(ctx context.Context) (pgx.Tx, error) {
	if err := t.ready(ctx); err != nil {
		return nil, err
	}
	return t.tx.Begin(ctx)
}

func (t *handlerTx) Exec(ctx context.Context, sql string, args ...any) (pgconn.CommandTag, error) {
	if err := t.ready(ctx); err != nil {
		return pgconn.CommandTag{}, err
	}
	return t.tx.Exec(ctx, sql, args...)
}

func (t *handlerTx) Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error) {
	if err := t.ready(ctx); err != nil {
		return pgx.FailedBatchResults(&pgx.Batch{}, err).Query()
	}
	return t.tx.Query(ctx, sql, args...)
}

func (t *handlerTx) QueryRow(ctx context.Context, sql string, args ...any) pgx.Row {
	if err := t.ready(ctx); err != nil {
		return pgx.FailedBatchResults(&pgx.Batch{}, err).QueryRow()
	}
	return t.tx.QueryRow(ctx, sql, args...)
}

func (t *handlerTx) SendBatch(ctx context.Context, batch *pgx.Batch) pgx.BatchResults {
	if err := t.ready(ctx); err != nil {
		return pgx.FailedBatchResults(batch, err)
	}
	return t.tx.SendBatch(ctx, batch)
}

func (t *handlerTx) CopyFrom(ctx context.Context, table pgx.Identifier, columns []string, rows pgx.CopyFromSource) (int64, error) {
	if err := t.ready(ctx); err != nil {
		return 0, err
	}
	return t.tx.CopyFrom(ctx, table, columns, rows)
}

func (t *handlerTx) Prepare(ctx context.Context, name, sql string) (*pgconn.StatementDescription, error) {
	if err := t.ready(ctx); err != nil {
		return nil, err
	}
	return t.tx.Prepare(ctx, name, sql)
}

func (t *handlerTx) LargeObjects() pgx.LargeObjects {
	_ = t.ready(t.ctx) // a failure is kept, and ends the group
	return t.tx.LargeObjects()
}

func (t *handlerTx) Conn() *pgx.Conn {
	_ = t.ready(t.ctx) // a failure is kept, and ends the group
	return t.tx.Conn()
}
