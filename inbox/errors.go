package inbox

import (
	"time"

	"github.com/parcelflow/waybill/inbox/internal/work"
)

// Permanent marks a handler's error as one that no retry will mend. The event
// is quarantined at once. Like the other three, it returns nil for nil.
func Permanent(err error) error { return work.Mark(err, work.Permanent, 0) }

// Reject marks a handler's error as a business refusal. What the handler wrote
// is rolled back, the receipt records the refusal, and the stream goes on.
func Reject(err error) error { return work.Mark(err, work.Rejection, 0) }

// Transient marks a handler's error as no fault of the event's. It is retried
// with backoff for as long as it takes, and spends no attempt. Deadlocks,
// serialization failures and a lost or read-only database need no mark.
func Transient(err error) error { return work.Mark(err, work.Transient, 0) }

// RetryAfter marks a handler's error with the wait before the next attempt,
// in place of the retry policy's. It spends an attempt like an unmarked error.
func RetryAfter(err error, delay time.Duration) error { return work.Mark(err, work.Unknown, delay) }
