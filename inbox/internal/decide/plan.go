package decide

import (
	"cmp"
	"time"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/inbox/internal/work"
)

// Rules are a consumer's settings, and what it has learnt of outages.
type Rules struct {
	Consumer                     string
	NewestWins, StartAtFirstSeen bool
	Outages                      *Outages
}

// Plan decides every step in order, on the assumption that all handlers succeed.
func (r *Rules) Plan(g *Group, now time.Time) {
	for _, s := range g.Steps {
		stream := s.Stream
		stream.block(s.Facts.FirstParked)
		stream.firstStored = cmp.Or(s.Facts.FirstStored, stream.firstStored)
		stream.hasLine = stream.hasLine || s.Facts.HasLine

		switch {
		case s.belongsElsewhere():
			s.Action = Yield
		case stream.stopped && s.Sequence() != 0 && s.Run == nil:
			s.Action = Postpone
		default:
			r.decide(s, now)
		}
		stream.advance(s)
	}
}

// belongsElsewhere reports whether the backlog has an earlier event of the
// stream, or another replica is making a call for it.
func (s *Step) belongsElsewhere() bool {
	sequence, stream := s.Sequence(), s.Stream
	if s.Run != nil || sequence != 0 && sequence <= stream.Position {
		return false
	}
	return s.Facts.CalledElsewhere || s.Row == nil && stream.hasStoredBefore(sequence)
}

func (r *Rules) decide(s *Step, now time.Time) {
	stream, sequence := s.Stream, s.Sequence()
	before := stream.Position
	inDoubt := s.Facts.Expired && isFirstSight(s.Event)
	if r.StartAtFirstSeen && before == 0 && sequence > 1 && !stream.isBlocked(sequence) && !stream.hasStoredBefore(sequence) && !inDoubt {
		stream.Position, stream.startedAt = sequence-1, sequence-1
	}

	r.adoptQueuedCopy(s)
	s.Verdict = classify(s.Event, &s.Facts, stream, r.NewestWins)
	switch handler := s.Route.Handler; {
	case s.Verdict.Result != work.Applied:
	case s.Failure() != nil:
		s.Verdict = r.afterFailure(s.Event, now)
	case s.Run != nil:
	case s.Facts.Deaths >= deathsToQuarantine:
		s.Verdict = park(work.Quarantined, deadletter.Crashed)
	case !s.MayStart || CareFor(s.Facts.Deaths) > CareFor(s.Deaths):
		s.Action, s.Verdict = Postpone, Verdict{}
		return
	case handler.Kind == work.External:
		// A letter shows as running, which keeps operators' decisions off it.
		s.Action, s.Verdict = StartCall, retryIn(CallLease(handler), deadletter.Running)
		if s.Row == nil {
			return
		}
	default:
		s.Action = RunHandler
	}
	r.planRow(s)
}

// adoptQueuedCopy gives a run's result to a copy of its event that was queued meanwhile, and would repeat the run.
func (r *Rules) adoptQueuedCopy(s *Step) {
	if s.Run != nil && s.Row == nil && s.Facts.LetterCause == deadletter.Queued && s.Facts.LetterRevision == 1 {
		row := s.AsRow(r.Consumer)
		row.Revision, row.State, row.Cause, row.Scheduled, row.InLine = 1, deadletter.Waiting, deadletter.Queued, true, s.Facts.LetterBlocks
		s.Row = &row
	}
}

// MaySkipTo reports whether an event could be applied though it is not the next after position.
func (r *Rules) MaySkipTo(sequence, position int64) bool {
	return sequence > position && (r.NewestWins || r.StartAtFirstSeen && position == 0)
}

// CallLease is how long other replicas keep off a stream after its call has begun.
func CallLease(h *work.Handler) time.Duration { return h.Timeout + 5*time.Second }

// advance carries a step's effect on to the later steps of its stream.
func (s *Stream) advance(step *Step) {
	sequence := step.Sequence()
	switch {
	case sequence == 0:
		return
	case !step.HasOutcome():
		s.stopped = true
		return
	case step.Verdict.Consumes:
		s.Position = sequence
		s.Closes = s.Closes || step.ClosesStream
		s.hasLine = s.hasLine || s.firstParked != 0
	case step.holdsUpStream():
		s.block(sequence)
	}
	s.changed = s.changed || step.IsNews || s.Position != s.LockedAt
	s.Wakes = s.changed && s.hasLine
}

func (s *Step) holdsUpStream() bool {
	if s.Change != nil {
		return s.Change.Row.InLine && s.Change.Row.State.Open()
	}
	return s.Facts.LetterBlocks
}

func (s *Stream) isBlocked(sequence int64) bool {
	return s.firstParked != 0 && s.firstParked < sequence
}

func (s *Stream) hasStoredBefore(sequence int64) bool {
	return s.firstStored != 0 && s.firstStored < sequence
}

func (s *Stream) block(sequence int64) {
	if sequence != 0 && (s.firstParked == 0 || sequence < s.firstParked) {
		s.firstParked = sequence
	}
}
