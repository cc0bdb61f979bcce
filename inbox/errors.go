package inbox

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/internal/pg"
)

// class is what a handler's error says about the next try.
type class int

const (
	unknown class = iota
	transient
	permanent
	rejection
	undecodable
)

type classedError struct {
	error
	class class
	delay time.Duration
}

func (e *classedError) Unwrap() error { return e.error }

func mark(err error, class class, delay time.Duration) error {
	if err == nil {
		return nil
	}
	return &classedError{error: err, class: class, delay: delay}
}

// Permanent marks a handler's error as one that no retry will mend. The event
// is quarantined at once. Like the other three, it returns nil for nil.
func Permanent(err error) error { return mark(err, permanent, 0) }

// Reject marks a handler's error as a business refusal. What the handler wrote
// is rolled back, the receipt records the refusal, and the stream goes on.
func Reject(err error) error { return mark(err, rejection, 0) }

// Transient marks a handler's error as no fault of the event's. It is retried
// with backoff for as long as it takes, and spends no attempt. Deadlocks,
// serialization failures and a lost or read-only database need no mark.
func Transient(err error) error { return mark(err, transient, 0) }

// RetryAfter marks a handler's error with the wait before the next attempt,
// in place of the retry policy's. It spends an attempt like an unmarked error.
func RetryAfter(err error, delay time.Duration) error { return mark(err, unknown, delay) }

func classOf(err error) (class, time.Duration) {
	if marked, ok := errors.AsType[*classedError](err); ok {
		return marked.class, marked.delay
	}
	if isConflict(err) || isDatabaseDown(err) {
		return transient, 0
	}
	return unknown, 0
}

// isConflict is a serialization failure, a deadlock, or a lock wait that ran out.
func isConflict(err error) bool {
	code := pg.Code(err)
	return code == "40001" || code == "40P01" || code == "55P03"
}

// isDatabaseDown is a lost connection, a server out of resources or shutting
// down, or a read-only one. A protocol violation is bad input, not an outage.
func isDatabaseDown(err error) bool {
	code := pg.Code(err)
	return strings.HasPrefix(code, "08") && code != "08P01" || strings.HasPrefix(code, "53") ||
		strings.HasPrefix(code, "57P") || pg.IsReadOnly(err)
}

// closesConnection is a handler's own fault that pgx answers by closing the
// connection: a context that ends, or an argument in a batch that it cannot encode.
func closesConnection(err error) bool {
	preprocessing, ok := errors.AsType[pgx.ErrPreprocessingBatch](err)
	return errors.Is(err, errTimeout) || errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled) ||
		ok && strings.HasPrefix(preprocessing.Error(), "error preprocessing batch (build)")
}
