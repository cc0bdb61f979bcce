package decide

import (
	"cmp"
	"slices"
	"time"
	"uuid"

	"github.com/parcelflow/waybill/inbox/internal/work"
	"github.com/parcelflow/waybill/internal/parked"
)

// Group is the events of one transaction. The caller locks its streams, reads
// its facts, has it planned, and then writes what the plan says.
type Group struct {
	// Steps has each stream's events together, in order.
	Steps   []*Step
	Streams []*Stream
}

// Stream is the locked state of one stream. It changes as its group is planned.
type Stream struct {
	Line uuid.UUID
	// Last is its event with the highest number.
	Last *work.Event
	// LockedAt is the position before the group, and Position the one after it.
	LockedAt, Position int64
	// UnknownThrough is the time up to which the position cannot vouch for events.
	UnknownThrough time.Time
	// Closes means that the group ends the stream, and Wakes that it may free parked rows.
	Closes, Wakes bool
	// Woke is for the caller to set if it did.
	Woke bool

	// startedAt is the position that the group gave a new stream, under StartAtFirstSeen.
	startedAt int64
	// firstParked is the lowest number that holds up later ones, and firstStored the lowest in the backlog, or 0.
	firstParked, firstStored int64
	hasLine, changed         bool
	// stopped is set once an event is left without an outcome, so later ones are too.
	stopped bool
}

// Action is what the caller does for a step.
type Action int

const (
	// Record stores the verdict.
	Record Action = iota
	// RunHandler stores the verdict, and runs the handler in the same transaction.
	RunHandler
	// StartCall stores that an outside call is about to be made.
	StartCall
	// Postpone leaves the event as it is. Its handler may not run in this group, or an earlier event's may not.
	Postpone
	// Yield leaves the event to be run from the backlog.
	Yield
)

// Step is one event's part in a group.
type Step struct {
	*work.Event
	// MayStart lets the group run the event's handler, or start its call.
	MayStart bool
	Facts    Facts
	Stream   *Stream

	Action  Action
	Verdict Verdict
	// Change is nil unless a parked row is written. IsNews is false if it only clears a due time.
	Change *parked.Change
	IsNews bool
}

// NewGroup also returns the events that must wait for another group: two with
// one ID cannot claim the receipt in one statement.
func NewGroup(events []*work.Event, mayStart bool) (g *Group, rest []*work.Event) {
	events = slices.Clone(events)
	slices.SortStableFunc(events, func(a, b *work.Event) int {
		return cmp.Or(slices.Compare(a.Line[:], b.Line[:]), cmp.Compare(a.Sequence(), b.Sequence()))
	})
	g = &Group{Steps: make([]*Step, 0, len(events))}
	steps := make([]Step, len(events))
	seen, seenLetters := make(map[work.Identity]bool, len(events)), map[uuid.UUID]bool{}
	var stream *Stream
	for i, e := range events {
		identity, identified := e.Identity()
		if identified && seen[identity] || seenLetters[e.LetterID] || len(rest) > 0 && rest[len(rest)-1].Line == e.Line {
			rest = append(rest, e)
			continue
		}
		if seen[identity] = true; !identified {
			seenLetters[e.LetterID] = true
		}
		if stream == nil || stream.Line != e.Line {
			stream = &Stream{Line: e.Line}
			g.Streams = append(g.Streams, stream)
		}
		stream.Last = e
		steps[i] = Step{Event: e, MayStart: mayStart, Stream: stream, Facts: Facts{Claimed: true}}
		g.Steps = append(g.Steps, &steps[i])
	}
	return g, rest
}

// Events returns the events of the steps.
func (g *Group) Events() []*work.Event {
	events := make([]*work.Event, len(g.Steps))
	for i, step := range g.Steps {
		events[i] = step.Event
	}
	return events
}

// HasOutcome reports whether the step's verdict stands once its group has committed.
func (s *Step) HasOutcome() bool { return s.Action == Record || s.Action == RunHandler }

// EndsRun reports whether the step closes a run that may have been recorded.
func (s *Step) EndsRun() bool {
	return s.HasOutcome() && (s.WasCalled() || s.Deaths+s.Facts.Deaths > 0)
}

// Quarantines reports whether the step makes a dead letter, or gives one a new cause.
func (s *Step) Quarantines() bool { return s.IsNews && s.Verdict.Result == work.Quarantined }
