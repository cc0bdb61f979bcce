package inbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/handling"
)

const (
	// groupTime is when a group starts no more handlers.
	groupTime = 100 * time.Millisecond
	// groupPatience is how long one handler may keep a whole group waiting.
	groupPatience = time.Second
	// lastCall is how long a handler gets to return after its context has ended.
	lastCall = 500 * time.Millisecond
)

var (
	errTimeout = errors.New("the handler ran out of time")
	// errAbandoned means that the handler is still running, and may be using its connection.
	errAbandoned = errors.New("the handler ran out of time and did not return when its context ended")
)

// watchdog watches handlers that run on a goroutine of their own, so that
// neither a panic, nor Goexit, nor a hang takes the worker with them.
type watchdog struct {
	timer *time.Timer
}

func supervise(ctx context.Context, fn func(watchdog) error) error {
	dog := watchdog{timer: time.NewTimer(time.Hour)}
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
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, errTimeout)
	defer cancel()
	err := fn(ctx)
	if err != nil && errors.Is(context.Cause(ctx), errTimeout) {
		return fmt.Errorf("%w after %s: %w", errTimeout, timeout, err)
	}
	return err
}

// runHandlers runs the group's handlers in tx and sets g.done. With an error it
// returns the step that probably caused it.
func (g *group) runHandlers(ctx context.Context, tx pgx.Tx) (culprit *delivery, err error) {
	g.done = len(g.steps)
	if !g.callsHandlers() {
		return nil, nil
	}
	// An abandoned goroutine lives on, so it shares nothing but these with us.
	var current, done atomic.Int32
	err = supervise(ctx, func(dog watchdog) error {
		queued := &queuedStatements{}
		defer func() {
			if queued.err != nil {
				current.Store(int32(queued.culprit))
			}
		}()
		started, timeout := time.Now(), time.Duration(0)
		for i := range g.steps {
			if s := &g.steps[i]; s.callsHandler {
				if timeout != 0 && time.Since(started) > groupTime {
					break
				}
				current.Store(int32(i))
				if timeout = s.route.handler.timeout; !g.isLone() {
					timeout = min(timeout, groupPatience)
				}
				if err := dog.limit(ctx, timeout, func(ctx context.Context) error {
					return g.callInTx(ctx, s.delivery, &handlerTx{tx: tx, ctx: ctx, step: i, queued: queued})
				}); err != nil {
					return err
				}
			}
			done.Store(int32(i + 1))
		}
		return dog.limit(ctx, timeout, func(ctx context.Context) error {
			return cmp.Or(queued.flush(ctx, tx), checkTx(tx))
		})
	})
	g.done = int(done.Load())
	return g.steps[current.Load()].delivery, err
}

func (g *group) callsHandlers() bool {
	for i := range g.steps {
		if g.steps[i].callsHandler {
			return true
		}
	}
	return false
}

// callInTx runs the middleware and the handler for one event.
func (c *Consumer) callInTx(ctx context.Context, d *delivery, tx *handlerTx) (err error) {
	defer tx.closed.Store(true)
	return c.traced(handling.InTransaction(ctx), d, func(ctx context.Context) error {
		// Middleware that skips the handler or hides its error must not get a receipt for it.
		handlerErr := errSkipped
		next := func(ctx context.Context) error {
			handlerErr = c.routes.call(ctx, tx, d.route, d.event)
			return handlerErr
		}
		for _, middleware := range slices.Backward(c.config.Middleware) {
			inner := next
			next = func(ctx context.Context) error { return middleware(ctx, tx, d.event.Header, inner) }
		}
		err := next(ctx)
		return cmp.Or(tx.queued.err, err, handlerErr, checkTx(tx.tx))
	})
}

var errSkipped = errors.New("a middleware returned nil without calling next")

// checkTx finds a handler that returned nil from a transaction that cannot go on.
func checkTx(tx pgx.Tx) error {
	switch conn := tx.Conn().PgConn(); {
	case conn.IsClosed():
		return errors.New("the handler returned nil, but its connection is closed")
	case conn.IsBusy():
		return errors.New("the handler returned with rows or batch results still open")
	case conn.TxStatus() == 'E':
		return errors.New("the handler returned nil after one of its statements failed")
	case conn.TxStatus() != 'T':
		return Permanent(errOwnTransaction)
	}
	return nil
}

func (c *Consumer) callExternal(ctx context.Context, d *delivery) error {
	return supervise(ctx, func(dog watchdog) error {
		return dog.limit(ctx, d.route.handler.timeout, func(ctx context.Context) error {
			return c.traced(ctx, d, func(ctx context.Context) error { return c.routes.call(ctx, nil, d.route, d.event) })
		})
	})
}

// traced gives a handler a context in which new events know their cause.
func (c *Consumer) traced(ctx context.Context, d *delivery, fn func(context.Context) error) error {
	ctx, span := c.telemetry.startSpan(envelope.WithCause(ctx, d.event.Header), d)
	defer span.End()
	err := fn(ctx)
	if err != nil {
		markFailed(span, err)
	}
	return err
}
