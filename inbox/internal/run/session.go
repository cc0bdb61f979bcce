package run

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"time"
	"weak"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/semaphore"

	"github.com/parcelflow/waybill/internal/pg"
)

// PoolShare is how many of a pool's connections its consumers may hold together.
// A quarter stays with the service.
func PoolShare(pool *pgxpool.Pool) int {
	size := int(pool.Stat().MaxConns())
	return max(size-(size+3)/4, 1)
}

var poolShares sync.Map // weak.Pointer[pgxpool.Pool] to *semaphore.Weighted

func shareOf(pool *pgxpool.Pool) *semaphore.Weighted {
	key := weak.Make(pool)
	share, found := poolShares.LoadOrStore(key, semaphore.NewWeighted(int64(PoolShare(pool))))
	if !found {
		runtime.AddCleanup(pool, func(key weak.Pointer[pgxpool.Pool]) { poolShares.Delete(key) }, key)
	}
	return share.(*semaphore.Weighted)
}

// session is a connection of the user's pool, for handlers' transactions.
type session struct {
	conn      *pgx.Conn
	pooled    *pgxpool.Conn
	share     *semaphore.Weighted
	abandoned bool
}

func (j *job) openSession() (*session, error) {
	share := j.runner.poolShare
	if err := share.Acquire(j.order.Stop, 1); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(j.order.Stop, pg.Timeout)
	defer cancel()
	pooled, err := j.runner.Pool.Acquire(ctx)
	if err != nil {
		share.Release(1)
		return nil, err
	}
	return &session{conn: pooled.Conn(), pooled: pooled, share: share}, nil
}

func (s *session) close() {
	s.pooled.Release()
	s.share.Release(1)
}

func (s *session) isUsable() bool { return !s.abandoned && !s.conn.IsClosed() }

// abort ends the transaction after cause, and reports whether the connection had been lost.
func (s *session) abort(ctx context.Context, cause error) (lost bool) {
	if errors.Is(cause, errAbandoned) {
		s.abandon(ctx)
		return false
	}
	lost = s.conn.IsClosed()
	pg.Abort(ctx, s.conn, cause)
	return lost
}

// abandon leaves the connection to a handler that will not return, and cuts
// it, so that the handler can never commit and its locks are freed.
func (s *session) abandon(ctx context.Context) {
	s.abandoned = true
	conn := s.pooled.Hijack().PgConn()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	_ = conn.CancelRequest(ctx) // it may not be in a statement at all
	_ = conn.Conn().Close()
}
