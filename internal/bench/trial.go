package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"
)

// trialTimeout ends a run that hangs, as one that loses an event does.
const trialTimeout = 10 * time.Minute

// service runs until its context ends.
type service func(context.Context) error

// trial is one run of one side. Like a test, it ends at its first failure: see [check].
type trial struct {
	sample
	ctx      context.Context
	abort    context.CancelCauseFunc
	lab      *lab
	profile  *cpuProfile
	cleanups []func()
	started  time.Time
	checked  bool
}

type failure struct{ err error }

// check ends the trial if err is not nil. Only the trial's own goroutine may call it.
func check(err error) {
	if err != nil {
		panic(failure{err})
	}
}

// must is [check] for a call that also returns a value.
func must[T any](value T, err error) T {
	check(err)
	return value
}

// attempt returns the failure that ends f, if one does.
func attempt(f func()) (err error) {
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case failure:
			err = cause.err
		default:
			panic(cause)
		}
	}()
	f()
	return nil
}

func (t *trial) run(ctx context.Context, s *side) error {
	ctx, cancel := context.WithTimeoutCause(ctx, trialTimeout, fmt.Errorf("the work was not done after %v", trialTimeout))
	defer cancel()
	t.ctx, t.abort = context.WithCancelCause(ctx)

	err := attempt(func() { s.run(t) })
	for _, cleanup := range slices.Backward(t.cleanups) {
		err = cmp.Or(err, attempt(cleanup))
	}
	if err = cmp.Or(context.Cause(t.ctx), err); err == nil && !t.checked {
		return errors.New("the run did not measure its work and then check it")
	}
	return err
}

// cleanup runs f when the trial ends, last added first.
func (t *trial) cleanup(f func()) { t.cleanups = append(t.cleanups, f) }

// expect fails the trial unless got is want.
func (t *trial) expect(what string, got, want int) {
	if got != want {
		check(fmt.Errorf("%s: got %d, want %d", what, got, want))
	}
	t.checked = t.elapsed > 0
}

// background runs a service until stop is called or the trial ends. If the service fails, so does the trial.
func (t *trial) background(run service) (stop func()) {
	ctx, cancel := context.WithCancel(t.ctx)
	var running sync.WaitGroup
	running.Go(func() {
		if err := run(ctx); ctx.Err() == nil {
			t.abort(cmp.Or(err, errors.New("a service stopped by itself")))
		}
	})
	stop = func() {
		cancel()
		running.Wait()
	}
	t.cleanup(stop)
	return stop
}

// until polls for a condition, at a pace that neither loads the machine nor blurs a timing by much more than 1%.
func (t *trial) until(done func() bool) {
	for started := time.Now(); ; {
		asked := time.Now()
		if done() {
			return
		}
		t.sleep(max(time.Millisecond, time.Since(started)/100, min(5*time.Since(asked), time.Since(started)/20)))
	}
}

// within polls at leisure, and gives up after a while. It is for waits whose length is not what is measured.
func (t *trial) within(patience time.Duration, done func() bool) {
	for deadline := time.Now().Add(patience); !done() && time.Now().Before(deadline); {
		t.sleep(50 * time.Millisecond)
	}
}

func (t *trial) sleep(d time.Duration) {
	select {
	case <-t.ctx.Done():
		check(context.Cause(t.ctx))
	case <-time.After(d):
	}
}

func (t *trial) await(done <-chan struct{}) {
	select {
	case <-t.ctx.Done():
		check(context.Cause(t.ctx))
	case <-done:
	}
}
