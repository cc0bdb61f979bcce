package kafka

import (
	"sync"
	"time"
)

// stalls remembers the routes that kept a call waiting in vain.
type stalls struct {
	mu     sync.Mutex
	routes map[route]stall
}

type stall struct {
	cause error
	until time.Time
}

// set records cause for a while, or forgets the route if cause is nil.
func (s *stalls) set(r route, cause error, while time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if cause == nil {
		delete(s.routes, r)
		return
	}
	if s.routes == nil {
		s.routes = map[route]stall{}
	}
	s.routes[r] = stall{cause, time.Now().Add(while)}
}

func (s *stalls) cause(r route) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if stall, ok := s.routes[r]; ok && time.Now().Before(stall.until) {
		return stall.cause
	}
	return nil
}
