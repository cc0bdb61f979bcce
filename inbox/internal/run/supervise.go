package run

import (
	"context"
	"errors"
	"fmt"
	"math"
	"runtime/debug"
	"time"
)

// lastCall is how long a handler gets to return after its context has ended.
const lastCall = 500 * time.Millisecond

var (
	errTimeout = errors.New("the handler ran out of time")
	// errAbandoned means that the handler is still running, and may be using its connection.
	errAbandoned = errors.New("the handler ran out of time and did not return when its context ended")
)

// watchdog watches handlers that run on a goroutine of their own, so that
// neither a panic, nor Goexit, nor a hang takes the job with them.
type watchdog struct {
	timer *time.Timer
}

func supervise(ctx context.Context, fn func(watchdog) error) error {
	dog := watchdog{timer: time.NewTimer(math.MaxInt64)}
	defer dog.timer.Stop()
	ended := make(chan error, 1)
	go func() {
		err := errors.New("the handler called runtime.Goexit")
		defer func() {
			if value := recover(); value != nil {
				err = fmt.Errorf("the handler panicked: %v\n%s", value, debug.Stack())
			}
			ended <- err
		}()
		if err = fn(dog); err != nil {
			_ = err.Error() // a nil pointer inside an error must panic here, not where it is stored
		}
	}()
	select {
	case err := <-ended:
		return err
	case <-dog.timer.C:
		return errAbandoned
	case <-ctx.Done():
	}
	select {
	case err := <-ended:
		return err
	case <-time.After(lastCall):
		return errAbandoned
	}
}

// limit runs fn with a timeout, and marks an error that the timeout explains.
func (w watchdog) limit(ctx context.Context, timeout time.Duration, fn func(context.Context) error) error {
	w.timer.Reset(timeout + lastCall)
	defer w.timer.Stop()
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, errTimeout)
	defer cancel()
	err := fn(ctx)
	if err != nil && errors.Is(context.Cause(ctx), errTimeout) {
		return fmt.Errorf("%w after %s: %w", errTimeout, timeout, err)
	}
	return err
}
