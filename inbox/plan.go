package inbox

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/parked"
)

// step is one event's part in a group.
type step struct {
	*delivery
	facts  facts
	stream *stream

	verdict verdict
	// callsHandler means that the handler runs in the group's transaction.
	callsHandler bool
	// position is the stream's after this step.
	position int64
	// change is nil unless a parked row is written. isNews is false if it only clears a due time.
	change *parked.Change
	isNews bool
}

// plan decides every step in order, on the assumption that all handlers succeed.
func (g *group) plan() {
	for i := range g.steps {
		s := &g.steps[i]
		stream, sequence := s.stream, s.sequence()
		stream.block(s.facts.firstParked)
		inDoubt := s.facts.expired && s.isFirstSight()
		if g.config.StartAtFirstSeen && stream.position == 0 && sequence > 1 && !stream.isBlocked(sequence) && !inDoubt {
			stream.position, stream.startedAt = sequence-1, sequence-1
		}

		s.verdict = classify(s.delivery, &s.facts, stream, g.config.NewestWins)
		if s.verdict.result == Applied {
			s.verdict = g.decideRun(s)
		}
		s.callsHandler = s.verdict.result == Applied && !s.ran
		g.planRow(s)

		switch {
		case s.verdict.consumes && sequence != 0:
			stream.position = sequence
		case s.holdsUpStream():
			stream.block(sequence)
		}
		s.position = stream.position
	}
}

// decideRun is for an event whose turn has come. Unlike classify, it looks at
// how earlier runs went.
func (g *group) decideRun(s *step) verdict {
	switch {
	case s.failure != nil:
		return g.afterFailure(s.delivery)
	case s.ran || s.leased:
		return s.verdict
	case s.row != nil && s.row.Crashes >= maxCrashes:
		return park(Quarantined, deadletter.Crashed)
	case s.facts.otherRuns:
		return retryIn(beatInterval, deadletter.Behind)
	case (s.row == nil || s.row.Request == "") && g.outages.holdsBack(s.delivery):
		return retryIn(g.outages.delay(s.delivery), deadletter.Outage)
	case g.leases:
		return retryIn(leaseFor(s.route.handler), deadletter.Running)
	}
	return s.verdict
}

// afterFailure turns a handler's error into the event's next state.
func (g *group) afterFailure(d *delivery) verdict {
	row, policy := d.asRow(g.config.Name), d.route.handler.retry
	switch class, delay := classOf(d.failure); {
	case class == rejection:
		return verdict{result: Rejected, cause: deadletter.Rejected, consumes: true}
	case class == undecodable:
		return park(Quarantined, deadletter.Malformed)
	case class == permanent:
		return park(Quarantined, deadletter.PermanentFailure)
	case class == transient:
		return retryIn(policy.delay(row.Deferrals+1), deadletter.TransientFailure)
	case g.outages.delay(d) > 0:
		return retryIn(max(delay, g.outages.delay(d)), deadletter.Outage)
	case row.Attempts+1 >= policy.MaxAttempts:
		return park(Quarantined, deadletter.AttemptsExhausted)
	case delay > 0:
		return retryIn(delay, deadletter.HandlerFailed)
	}
	return retryIn(policy.delay(row.Attempts+1), deadletter.HandlerFailed)
}

func retryIn(delay time.Duration, cause deadletter.Cause) verdict {
	return verdict{result: Retrying, cause: cause, dueIn: delay}
}

// planRow works out what the verdict does to the event's parked row, if anything.
func (g *group) planRow(s *step) {
	v, position := s.verdict, s.stream.position
	if v.leaveAlone || s.row == nil && !v.result.isParked() && v.result != Rejected {
		return
	}
	change := &parked.Change{Row: s.asRow(g.config.Name), DueIn: v.dueIn, Failure: s.explain(), Outcome: string(v.result)}
	row := &change.Row
	row.Cause = cmp.Or(v.cause, row.Cause)
	switch {
	case v.result.isParked():
		row.State = deadletter.State(v.result)
		row.InLine = row.Turn > position || v.cause == deadletter.SequenceFork
		if row.Turn != 0 {
			row.ExpectedSequence = position + 1
		}
	case v.result == Waived && (s.isWaived() || s.facts.erased):
		row.State, row.InLine = deadletter.Waived, v.keepsPlace
	default:
		row.State, row.InLine = deadletter.Resolved, false
	}
	s.count(row)
	if row.Repair != nil && s.malformed == nil {
		change.RepairedDigest = &s.digest
	}

	was := s.row
	s.isNews = was == nil || was.Request != "" || row.State == deadletter.Retrying ||
		was.State != row.State || was.Cause != row.Cause || was.InLine != row.InLine ||
		row.Cause == deadletter.SequenceGap && was.ExpectedSequence != row.ExpectedSequence
	if !s.isNews {
		change.Failure = nil
	}
	if s.isNews || was.Scheduled {
		s.change = change
	}
}

func (s *step) count(row *parked.Row) {
	cause := s.verdict.cause
	switch cause {
	case deadletter.HandlerFailed, deadletter.AttemptsExhausted, deadletter.PermanentFailure:
		row.Attempts++
	case deadletter.TransientFailure, deadletter.Outage:
		row.Deferrals++
	case deadletter.Running:
		row.Crashes++ // until the run is seen to end
	}
	if s.leased || cause == deadletter.Crashed {
		row.Crashes = 0
	}
}

func (s *step) holdsUpStream() bool {
	if s.change != nil {
		return s.change.Row.InLine && s.change.Row.State.Open()
	}
	return s.facts.letterBlocks
}

// explain returns what goes into the letter's history, if anything.
func (s *step) explain() error {
	e := &s.event
	switch s.verdict.cause {
	case deadletter.Malformed:
		return cmp.Or(s.malformed, s.failure)
	case deadletter.Crashed:
		return fmt.Errorf("the process ended %d times in a row while this event's handler ran", maxCrashes)
	case deadletter.IDConflict:
		return errors.New("an event with this ID and other content was applied before")
	case deadletter.SequenceFork:
		return fmt.Errorf("another event took sequence %d, and the stream stands at %d", e.AggregateSequence, s.stream.position)
	case deadletter.SequenceGap:
		return fmt.Errorf("expected sequence %d, observed %d", s.stream.position+1, e.AggregateSequence)
	case deadletter.Expired:
		return errors.New("the event is older than receipts that were pruned, so it may have been applied before")
	case deadletter.UnhandledType, deadletter.UnsupportedVersion:
		return fmt.Errorf("no handler for %s", kind{e.Topic, e.EventType, e.EventVersion})
	}
	return s.failure
}
