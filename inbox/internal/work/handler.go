package work

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/retry"
)

// Route is what this replica does with a kind of event.
type Route struct {
	// Handler is nil if the kind is Ignored, or is to be quarantined as Missing.
	Handler *Handler
	// Call takes the event through its upcasters, if any, to the handler.
	Call    Call
	Ignored bool
	Missing deadletter.Cause
}

// Call runs user code. For an outside call, tx is nil.
type Call func(ctx context.Context, tx Tx, event envelope.Event) error

// Tx is the transaction that a handler gets.
type Tx interface {
	pgx.Tx
	// Queue adds statements to be sent later, before any other of the transaction's.
	Queue(*pgx.Batch)
}

// Middleware runs around a handler that has a transaction.
type Middleware = func(ctx context.Context, tx pgx.Tx, e envelope.Header, next func(context.Context) error) error

// HandlerKind says how a handler reaches its effect.
type HandlerKind int

const (
	// Interactive handlers send statements and wait for the answers.
	Interactive HandlerKind = iota
	// Queued handlers only queue statements.
	Queued
	// External handlers call the outside.
	External
)

// Handler is the settings of one registered handler.
type Handler struct {
	Kind    HandlerKind
	Timeout time.Duration
	Retry   RetryPolicy
	// Lane is the index of the slots that it runs in.
	Lane int
}

// RetryPolicy is inbox.RetryPolicy with its defaults filled in.
type RetryPolicy struct {
	MaxAttempts          int
	FirstDelay, MaxDelay time.Duration
}

// Delay returns the wait after so many failures.
func (p RetryPolicy) Delay(failures int) time.Duration {
	return retry.Delay(failures, p.FirstDelay, p.MaxDelay)
}
