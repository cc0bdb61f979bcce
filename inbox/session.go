package inbox

import (
	"context"
	"runtime"
	"sync"
	"time"
	"weak"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/semaphore"

	"github.com/parcelflow/waybill/internal/pg"
)

// poolShares has, for each pool, the connections that all consumers on it may hold together.
var poolShares sync.Map // weak.Pointer[pgxpool.Pool] to *semaphore.Weighted

func shareOf(pool *pgxpool.Pool) *semaphore.Weighted {
	size, key := int64(pool.Stat().MaxConns()), weak.Make(pool)
	share, found := poolShares.LoadOrStore(key, semaphore.NewWeighted(max(size-(size+3)/4, 1)))
	if !found {
		runtime.AddCleanup(pool, func(key weak.Pointer[pgxpool.Pool]) { poolShares.Delete(key) }, key)
	}
	return share.(*semaphore.Weighted)
}

// session is a connection on which a worker runs one transaction after another.
type session struct {
	*Consumer
	conn *pgxpool.Conn
	// tx is a view of conn that serves all of the session's transactions.
	tx pgx.Tx
}

func (c *Consumer) openSession(ctx context.Context) (*session, error) {
	if err := c.poolShare.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, pg.Timeout)
	defer cancel()
	conn, err := c.pool.Acquire(ctx)
	if err != nil {
		c.poolShare.Release(1)
		return nil, err
	}
	return &session{Consumer: c, conn: conn}, nil
}

func (s *session) close() {
	s.conn.Release()
	s.poolShare.Release(1)
}

// exchange commits one group and locks the next in a single round trip. Either may be nil.
func (s *session) exchange(ctx context.Context, finished, next *group) error {
	var batch pgx.Batch
	if finished != nil {
		finished.queueCommit(&batch)
	}
	if next != nil {
		if s.tx == nil {
			batch.BeginTx(pgx.TxOptions{IsoLevel: s.config.Isolation})
		} else {
			batch.Queue("BEGIN ISOLATION LEVEL " + string(s.config.Isolation))
		}
		next.queueLock(&batch)
	}
	// A lone run may wait for a handler in another replica, and COMMIT for deferred triggers.
	ctx, cancel := context.WithTimeout(ctx, pg.Timeout)
	defer cancel()
	results := s.conn.Conn().SendBatch(ctx, &batch)
	if s.tx == nil {
		s.tx = results.Tx()
	}
	return results.Close()
}

// abort ends the transaction after cause, and reports whether the connection had been lost.
func (s *session) abort(ctx context.Context, cause error) (lost bool) {
	lost = s.conn.Conn().IsClosed()
	pg.Abort(ctx, s.conn.Conn(), cause)
	return lost
}

// abandon leaves the connection to a handler that will not return, and cuts
// it, so that the handler can never commit and its locks are freed.
func (s *session) abandon(ctx context.Context) {
	conn := s.conn.Hijack().PgConn()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	_ = conn.CancelRequest(ctx) // it may not be in a statement at all
	_ = conn.Conn().Close()
}
