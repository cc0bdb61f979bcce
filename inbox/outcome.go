package inbox

import (
	"cmp"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/inbox/internal/work"
)

// Result is what became of a delivered event. Every result is durable, so the
// message may be acknowledged.
type Result string

// The last three results are parked: the consumer keeps the event.
const (
	// Applied means that the handler's effect committed.
	Applied Result = "applied"
	// Duplicate was dealt with before.
	Duplicate Result = "duplicate"
	// Ignored is of a type that the consumer ignores.
	Ignored Result = "ignored"
	// Rejected was refused by its handler with [Reject].
	Rejected Result = "rejected"
	// Superseded came after a newer event, under [Config.NewestWins].
	Superseded Result = "superseded"
	// Waived is a marker, or an event that was waived or erased.
	Waived Result = "waived"

	Waiting     = Result(deadletter.Waiting)
	Retrying    = Result(deadletter.Retrying)
	Quarantined = Result(deadletter.Quarantined)
)

// Outcome is [Consumer.Apply]'s answer for one message.
type Outcome struct {
	Result Result
	// Cause and LetterID are set if the event is parked. One that waits as
	// [deadletter.Queued] is in the backlog, and has no letter.
	Cause    deadletter.Cause
	LetterID string
	// Err is the handler's or the decoder's error, if this call met one.
	Err error
}

func outcomeOf(e *work.Event) Outcome {
	outcome := Outcome{Result: Result(e.Outcome.Result), Err: cmp.Or(e.Malformed, e.Failure())}
	switch {
	case outcome.Result == "":
		return Outcome{Result: Waiting, Cause: deadletter.Queued}
	case e.Outcome.Result.IsParked():
		outcome.Cause, outcome.LetterID = e.Outcome.Cause, e.LetterID.String()
	}
	return outcome
}
