package inbox

import (
	"context"
	"database/sql"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox/internal/work"
	"github.com/parcelflow/waybill/internal/ident"
	"github.com/parcelflow/waybill/internal/sqltx"
)

// Handle applies one type and version of event. What fn writes in tx commits
// once, together with the event's receipt. fn itself may run more than once,
// so it should touch nothing but tx.
//
// Like all that registers, it panics if the event is already registered or the
// consumer has started.
func Handle[T any](c *Consumer, event envelope.Definition[T], fn func(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[T]) error, options ...HandlerOption) {
	register(c, event, work.Interactive, options, func(ctx context.Context, tx work.Tx, e envelope.DomainEvent[T]) error {
		return fn(ctx, tx, e)
	})
}

// HandleQueued is [Handle] for a handler that only queues statements. Those of
// many events go to the database together, which makes it the fastest kind. A
// statement's error, or its callback's, is the handler's.
func HandleQueued[T any](c *Consumer, event envelope.Definition[T], fn func(ctx context.Context, b *pgx.Batch, e envelope.DomainEvent[T]) error, options ...HandlerOption) {
	register(c, event, work.Queued, options, func(ctx context.Context, tx work.Tx, e envelope.DomainEvent[T]) error {
		var batch pgx.Batch
		if err := fn(ctx, &batch, e); err != nil {
			return err
		}
		tx.Queue(&batch)
		return nil
	})
}

// HandleSQL is [Handle] for code on database/sql, such as sqlc, sqlx and GORM.
func HandleSQL[T any](c *Consumer, event envelope.Definition[T], fn func(ctx context.Context, tx *sql.Tx, e envelope.DomainEvent[T]) error, options ...HandlerOption) {
	Handle(c, event, func(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[T]) error {
		return sqltx.With(ctx, tx, func(tx *sql.Tx) error { return fn(ctx, tx, e) })
	}, options...)
}

// HandleExternal is [Handle] for a call to the outside, such as an e-mail or a
// payment. No transaction is open while fn runs, the stream waits for it, and
// only one replica runs it at a time, provided that it returns when ctx ends.
// After a crash or a failure it runs again with the same idempotency key: pass
// that to the provider. Up to 64 streams are called at once; see [WithConcurrency].
func HandleExternal[T any](c *Consumer, event envelope.Definition[T], fn func(ctx context.Context, idempotencyKey string, e envelope.DomainEvent[T]) error, options ...HandlerOption) {
	register(c, event, work.External, options, func(ctx context.Context, _ work.Tx, e envelope.DomainEvent[T]) error {
		return fn(ctx, ident.Of(c.config.Name, e.TenantID, e.Source, e.EventID).String(), e)
	})
}

// Upcast lets the handler of one version take another. Upcasters chain, and
// the stored event stays as it came. An error quarantines it as malformed.
func Upcast[From, To any](c *Consumer, from envelope.Definition[From], to envelope.Definition[To], fn func(From) (To, error)) {
	c.routes.add(kindOf(from), &route{next: kindOf(to), upcast: func(event envelope.Event) (envelope.Event, error) {
		old, err := from.Decode(event)
		if err != nil {
			return event, err
		}
		data, err := fn(old.Data)
		if err != nil {
			return event, err
		}
		return to.Encode(envelope.DomainEvent[To]{Header: old.Header, Data: data})
	}})
}

// Ignore subscribes to a topic and drops every version of the named types that
// has no handler. They still move their stream's position.
func Ignore(c *Consumer, topic string, eventTypes ...string) {
	for _, eventType := range eventTypes {
		c.routes.add(kind{topic: topic, eventType: eventType, version: anyVersion}, ignoredRoute)
	}
}

// Middleware runs around a handler, once per event, in the handler's
// transaction. It must call next, or return an error.
type Middleware func(ctx context.Context, tx pgx.Tx, e envelope.Header, next func(context.Context) error) error

// HandlerOption overrides a part of the consumer's [Config] for one handler.
type HandlerOption func(*handler)

// WithRetry overrides the non-zero fields of [Config.Retry].
func WithRetry(policy RetryPolicy) HandlerOption {
	return func(h *handler) { h.Retry = work.RetryPolicy(policy.or(RetryPolicy(h.Retry))) }
}

// WithTimeout overrides [Config.HandlerTimeout].
func WithTimeout(timeout time.Duration) HandlerOption {
	return func(h *handler) { h.Timeout = timeout }
}

// WithConcurrency sets how many calls a [HandleExternal] handler makes at once
// in each replica. The default is 64, or a part of [Config.Workers] if that is set.
// To bound memory, a tenant's events of over 64 KiB run only about 4 MiB at a time.
func WithConcurrency(calls int) HandlerOption {
	if calls < 1 {
		panic("inbox: WithConcurrency needs at least 1")
	}
	return func(h *handler) { h.concurrency = calls }
}

type handler struct {
	work.Handler
	concurrency int
}

func register[T any](c *Consumer, event envelope.Definition[T], kind work.HandlerKind, options []HandlerOption, fn func(context.Context, work.Tx, envelope.DomainEvent[T]) error) {
	h := &handler{Kind: kind, Timeout: c.config.HandlerTimeout, Retry: work.RetryPolicy(c.config.Retry)}
	for _, option := range options {
		option(h)
	}
	switch {
	case h.Timeout <= 0 || RetryPolicy(h.Retry).isNegative():
		panic("inbox: the timeout and the retry policy of " + kindOf(event).String() + " must be positive")
	case h.concurrency != 0 && kind != work.External:
		panic("inbox: WithConcurrency is for HandleExternal: Config.Workers limits " + kindOf(event).String())
	}
	call := func(ctx context.Context, tx work.Tx, encoded envelope.Event) error {
		e, err := event.Decode(encoded)
		if err != nil {
			return work.Mark(err, work.Undecodable, 0)
		}
		return fn(ctx, tx, e)
	}
	c.routes.add(kindOf(event), &route{Handler: &h.Handler, Call: call, own: h})
}
