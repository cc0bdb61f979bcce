package decide

import (
	"time"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/inbox/internal/work"
	"github.com/parcelflow/waybill/internal/retry"
)

// afterFailure turns a handler's error into the event's next state.
func (r *Rules) afterFailure(e *work.Event, now time.Time) Verdict {
	row, policy := e.AsRow(r.Consumer), e.Route.Handler.Retry
	class, asked := work.ClassOf(e.Failure())
	outageAge, inOutage := r.Outages.age(e, now)
	switch {
	case class == work.Rejection:
		return Verdict{Result: work.Rejected, Cause: deadletter.Rejected, Consumes: true}
	case class == work.Undecodable:
		return park(work.Quarantined, deadletter.Malformed)
	case class == work.Permanent:
		return park(work.Quarantined, deadletter.PermanentFailure)
	case class == work.Transient:
		return retryIn(policy.Delay(row.Deferrals+1), deadletter.TransientFailure)
	case inOutage && asked == 0 && outageAge < longestOutage && (e.Row == nil || now.Sub(row.ParkedAt) < longestOutage):
		slowed := retry.Delay(1, max(outageAge/4, 200*time.Millisecond), 5*time.Minute)
		return retryIn(max(slowed, policy.Delay(row.Attempts+1)), deadletter.Outage)
	case row.Attempts+1 >= policy.MaxAttempts:
		return park(work.Quarantined, deadletter.AttemptsExhausted)
	case asked > 0:
		return retryIn(asked, deadletter.HandlerFailed)
	}
	return retryIn(policy.Delay(row.Attempts+1), deadletter.HandlerFailed)
}

func retryIn(delay time.Duration, cause deadletter.Cause) Verdict {
	return Verdict{Result: work.Retrying, Cause: cause, DueIn: delay}
}

// Care is how an event is run, given the deaths that it was present at.
type Care int

const (
	// Ordinary events run beside any others.
	Ordinary Care = iota
	// Suspect events run one at a time, beside the ordinary ones.
	Suspect
	// LastChance runs with no other handler in the process, so that nothing else can explain a death.
	LastChance
)

// One death makes no suspect: it may be a SIGKILL. Only outside calls have a
// record of it, so the first record of any other run counts it too.
const (
	DeathsToSuspect    = 2
	deathsToLastChance = 4
	deathsToQuarantine = 5
)

// CareFor returns how to run an event after so many deaths.
func CareFor(deaths int) Care {
	switch {
	case deaths >= deathsToLastChance:
		return LastChance
	case deaths >= DeathsToSuspect:
		return Suspect
	}
	return Ordinary
}
