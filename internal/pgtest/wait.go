package pgtest

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Patience is how long the helpers wait before they fail a test. It is generous so that a busy machine fails none.
const Patience = time.Minute

// Eventually waits until condition holds. Unlike testify's, it calls condition on the test's own goroutine, so
// condition may use [Value] and require.
func Eventually(t testing.TB, condition func() bool, msgAndArgs ...any) {
	t.Helper()
	deadline := time.Now().Add(Patience)
	for pause := time.Millisecond; !condition(); pause = min(2*pause, 50*time.Millisecond) {
		if time.Now().After(deadline) {
			require.FailNow(t, "the condition did not hold within "+Patience.String(), msgAndArgs...)
		}
		time.Sleep(pause)
	}
}

// Go calls run in the background. The returned stop ends run's context and waits for it to return; it is also called
// when the test ends. The test fails unless run returns nil.
func Go(t testing.TB, run func(context.Context) error) (stop func()) {
	t.Helper()
	ctx, cancel := context.WithCancel(context.Background())
	result := make(chan error, 1)
	go func() { result <- run(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		await(t, result, "the background function did not return after its context ended")
	})
	t.Cleanup(stop)
	return stop
}

func await(t testing.TB, result <-chan error, stuck string) {
	t.Helper()
	select {
	case err := <-result:
		assert.NoError(t, err)
	case <-time.After(Patience):
		assert.Fail(t, stuck)
	}
}
