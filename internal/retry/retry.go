// Package retry times second tries and shutdowns.
package retry

import (
	"context"
	"math/rand/v2"
	"time"
)

// Delay returns the wait after the nth failure in a row. It doubles from first
// up to limit, and is cut by up to a quarter at random so that retries spread.
// The count comes from the caller, because it is often stored in a row.
func Delay(n int, first, limit time.Duration) time.Duration {
	delay := limit
	if doublings := max(n-1, 0); first <= limit>>doublings {
		delay = first << doublings
	}
	return delay - rand.N(delay/4+1) //nolint:gosec // jitter is no secret
}

// Sleep waits for d, and reports whether ctx is still alive.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err() == nil
}

// WithGrace returns a context that ends grace after ctx does, so that work in
// flight can settle.
func WithGrace(ctx context.Context, grace time.Duration) (context.Context, context.CancelFunc) {
	graced, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() {
		Sleep(graced, grace)
		cancel()
	})
	return graced, func() {
		stop()
		cancel()
	}
}
