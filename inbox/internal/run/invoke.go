package run

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox/internal/work"
	"github.com/parcelflow/waybill/internal/handling"
)

var errSkipped = errors.New("a middleware returned nil without calling next")

// callInTx runs the middleware and the handler for one event. ctx must end when it returns.
func (r *Runner) callInTx(ctx context.Context, e *work.Event, tx *handlerTx) error {
	defer tx.closed.Store(true)
	return r.traced(handling.InTransaction(ctx), e, func(ctx context.Context) error {
		// Middleware that skips the handler or hides its error must not get a receipt for it.
		handlerErr := errSkipped
		next := func(ctx context.Context) error {
			handlerErr = e.Route.Call(ctx, tx, e.Event)
			return handlerErr
		}
		for _, middleware := range slices.Backward(r.Middleware) {
			inner := next
			next = func(ctx context.Context) error { return middleware(ctx, tx, e.Header, inner) }
		}
		if err := cmp.Or(next(ctx), handlerErr); err != nil {
			return err
		}
		return tx.pipeline.check(tx.transaction)
	})
}

func (r *Runner) callOutside(ctx context.Context, e *work.Event) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return supervise(ctx, func(dog watchdog) error {
		return dog.limit(ctx, e.Route.Handler.Timeout, func(ctx context.Context) error {
			return r.traced(ctx, e, func(ctx context.Context) error { return e.Route.Call(ctx, nil, e.Event) })
		})
	})
}

// traced gives a handler a context in which new events know their cause.
func (r *Runner) traced(ctx context.Context, e *work.Event, fn func(context.Context) error) error {
	return r.Observer.Trace(envelope.WithCause(ctx, e.Header), e, fn)
}
