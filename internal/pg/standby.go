package pg

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
	"github.com/jackc/pgx/v5/pgxpool"
)

// ErrUnconfirmed means that a commit is visible, but a failover could still undo it.
var ErrUnconfirmed = errors.New("the synchronous standby has not confirmed a commit")

// CommitOnStandby runs a statement that writes, and returns nil only once the
// synchronous standby, if there is one, has its commit. A standby takes the log
// in order, so it then has every commit that was visible before the call.
func CommitOnStandby(ctx context.Context, pool *pgxpool.Pool, sql string, args ...any) (err error) {
	conn, err := pool.Acquire(ctx)
	if err != nil {
		return err
	}
	defer conn.Release()
	defer func() { Abort(ctx, conn.Conn(), err) }()
	_, err = conn.Exec(ctx, `
		BEGIN ISOLATION LEVEL READ COMMITTED;
		SET LOCAL client_min_messages = warning;
		SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'`)
	if err != nil {
		return err
	}
	if _, err = conn.Exec(ctx, sql, args...); err != nil {
		return err
	}
	if err = commitUnwarned(ctx, conn.Conn().PgConn()); err != nil {
		_ = conn.Conn().Close(ctx) // its answer may be only half read
		return fmt.Errorf("%w: %w", ErrUnconfirmed, err)
	}
	return nil
}

// commitUnwarned reads the answer to a COMMIT itself. When the wait for the
// standby is cancelled, the server reports success with a warning, and pgx gives
// warnings only to a hook of the pool, which is the user's.
func commitUnwarned(ctx context.Context, conn *pgconn.PgConn) error {
	conn.Frontend().SendQuery(&pgproto3.Query{String: "COMMIT"})
	if err := conn.Frontend().Flush(); err != nil {
		return err
	}
	for {
		message, err := conn.ReceiveMessage(ctx)
		if err != nil {
			// Or the server would wait on, with a connection that nobody uses.
			cancelWait(ctx, conn)
			return err
		}
		switch message := message.(type) {
		case *pgproto3.NoticeResponse:
			if message.SeverityUnlocalized == "WARNING" {
				return errors.New(message.Message)
			}
		case *pgproto3.ErrorResponse:
			return pgconn.ErrorResponseToPgError(message)
		case *pgproto3.ReadyForQuery:
			return nil
		}
	}
}

func cancelWait(ctx context.Context, conn *pgconn.PgConn) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	_ = conn.CancelRequest(ctx) // the caller has an error already
}
