package work

import (
	"time"

	"github.com/parcelflow/waybill/deadletter"
)

// Result is what became of an event. Package inbox documents each.
type Result string

// The last three are the states of an event that is parked.
const (
	Applied    Result = "applied"
	Duplicate  Result = "duplicate"
	Ignored    Result = "ignored"
	Rejected   Result = "rejected"
	Superseded Result = "superseded"
	Waived     Result = "waived"

	Waiting     = Result(deadletter.Waiting)
	Retrying    = Result(deadletter.Retrying)
	Quarantined = Result(deadletter.Quarantined)
)

// IsParked reports whether the consumer keeps the event as an open letter.
func (r Result) IsParked() bool { return deadletter.State(r).Open() }

// Outcome is a result that has committed. It is zero until then.
type Outcome struct {
	Result Result
	// Cause is set if the event is parked.
	Cause deadletter.Cause
	// DueIn is the wait before a retry.
	DueIn time.Duration
	// Woke says that parked rows of its stream have become due.
	Woke bool
}
