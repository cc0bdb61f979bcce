package store

import (
	"context"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
)

// ownConnections is how many the running consumers of one pool have between them.
const ownConnections = 4

// ownPools has those connections, by the user's pool.
var ownPools = struct {
	sync.Mutex
	of map[*pgxpool.Pool]*sharedPool
}{of: map[*pgxpool.Pool]*sharedPool{}}

type sharedPool struct {
	*pgxpool.Pool
	users int
}

// Connect gives the store connections that neither handlers nor the service can
// use up, so that a busy pool stops no heartbeat and holds up no acknowledgement.
func (s *Store) Connect(ctx context.Context) (disconnect func(), err error) {
	ownPools.Lock()
	defer ownPools.Unlock()
	shared := ownPools.of[s.config.Pool]
	if shared == nil {
		config := s.config.Pool.Config()
		config.MaxConns, config.MinConns, config.MinIdleConns = ownConnections, 0, 0
		config.MaxConnIdleTime = min(config.MaxConnIdleTime, time.Minute)
		pool, err := pgxpool.NewWithConfig(ctx, config)
		if err != nil {
			return nil, err
		}
		shared = &sharedPool{Pool: pool}
		ownPools.of[s.config.Pool] = shared
	}
	shared.users++
	s.own.Store(shared.Pool)
	return func() { s.disconnect(shared) }, nil
}

func (s *Store) disconnect(shared *sharedPool) {
	ownPools.Lock()
	defer ownPools.Unlock()
	s.own.Store(nil)
	if shared.users--; shared.users == 0 {
		delete(ownPools.of, s.config.Pool)
		go shared.Close() // it waits for statements, which on a silent network take long to end
	}
}
