// Package decide gives each event its verdict, and says what follows a failure.
// It works on facts that the caller has read, and does no I/O.
package decide

import (
	"bytes"
	"time"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/inbox/internal/work"
	"github.com/parcelflow/waybill/internal/parked"
)

// Facts is what the database said about one event, under its stream's lock.
type Facts struct {
	// Claimed means that no receipt had the event's ID, and now ours does.
	Claimed       bool
	ReceiptDigest []byte
	// ReceiptWaived means that the receipt is a marker's or a waive's, for this very number.
	ReceiptWaived bool
	// NumberTaken means that another receipt has the event's number.
	NumberTaken bool
	// Postdates means that the event was appended after the position had passed its number.
	Postdates bool

	// These describe the parked row with the event's letter ID. Its revision is 0 if there is none.
	LetterRevision int64
	LetterState    deadletter.State
	LetterCause    deadletter.Cause
	LetterBlocks   bool

	// Only a stream's first event in the group has the next three. They leave out the group's own rows.
	FirstParked, FirstStored int64
	// HasLine means that rows are parked in the stream's order.
	HasLine bool
	// HasRival means that another parked row has this number.
	HasRival bool

	// CalledElsewhere means that another replica is making an outside call for the stream.
	CalledElsewhere bool
	// Deaths is how many processes in a row ended while the event was running.
	Deaths int

	Paused, Erased, Expired bool
}

// Verdict is what to do with one event.
type Verdict struct {
	Result work.Result
	Cause  deadletter.Cause
	// DueIn is the wait before a retry.
	DueIn time.Duration
	// Consumes means that the event takes its turn: its receipt stays and the position moves.
	Consumes bool
	// LeaveAlone means that the event's row is somebody else's business just now.
	LeaveAlone bool
	// keepsPlace is for a waived event whose turn has yet to come.
	keepsPlace bool
}

func park(result work.Result, cause deadletter.Cause) Verdict {
	return Verdict{Result: result, Cause: cause}
}

// classify is the consumer's whole rule. The first case that fits decides.
func classify(e *work.Event, f *Facts, s *Stream, newestWins bool) Verdict {
	sequence := e.Sequence()
	passed := sequence != 0 && sequence <= s.Position
	inOrder := sequence != 0 && !newestWins
	// A marker and an erased event have nothing to apply, but they take their turn.
	empty := e.IsMarker() || f.Erased || e.Message == nil
	// With no receipt for a number, only time shows that a restored producer has
	// used it again. An occurred-at would not do: it need not rise along a stream.
	reused := f.NumberTaken || f.Postdates && !e.AppendedAt.IsZero()

	switch {
	case f.LetterRevision != revision(e):
		if f.LetterState.Open() {
			return Verdict{Result: work.Result(f.LetterState), Cause: f.LetterCause, LeaveAlone: true}
		}
		return Verdict{Result: work.Duplicate, LeaveAlone: true}
	case e.IsWaived() || e.Row != nil && f.Erased:
		return classifyWaived(sequence, f, s, newestWins)
	case e.Malformed != nil:
		return park(work.Quarantined, deadletter.Malformed)
	case empty && (passed || sequence == 0 && (e.Message != nil || !f.Claimed)):
		return Verdict{Result: work.Duplicate}
	case !empty && !f.Claimed && (bytes.Equal(f.ReceiptDigest, e.Digest[:]) || f.ReceiptWaived):
		return Verdict{Result: work.Duplicate}
	case !empty && !f.Claimed:
		return park(work.Quarantined, deadletter.IDConflict)
	case passed && newestWins && !reused:
		return Verdict{Result: work.Superseded}
	case passed && (reused || wasParkedFor(e, deadletter.SequenceFork) || s.tookInGroup(sequence)):
		return park(work.Quarantined, deadletter.SequenceFork)
	case passed:
		return Verdict{Result: work.Duplicate} // its receipt was pruned
	case !empty && f.Expired && isFirstSight(e) && e.Run == nil && !s.vouchesFor(e):
		return park(work.Quarantined, deadletter.Expired)
	case inOrder && s.isBlocked(sequence) && e.Run == nil: // it was its turn when it ran
		return park(work.Waiting, deadletter.Behind)
	case inOrder && sequence > s.Position+1:
		return park(work.Quarantined, deadletter.SequenceGap)
	case empty:
		return Verdict{Result: work.Waived, Consumes: true}
	case f.Paused && e.Run == nil:
		return park(work.Waiting, deadletter.Paused)
	case e.Route.Ignored:
		return Verdict{Result: work.Ignored, Consumes: true}
	case e.Route.Missing != "":
		return park(work.Quarantined, e.Route.Missing)
	}
	return Verdict{Result: work.Applied, Consumes: true}
}

// classifyWaived moves the position by one, when the event's turn comes and no
// other event holds its number.
func classifyWaived(sequence int64, f *Facts, s *Stream, newestWins bool) Verdict {
	ahead := sequence > s.Position
	itsTurn := sequence == s.Position+1 && !s.isBlocked(sequence)
	return Verdict{Result: work.Waived, Consumes: itsTurn && !f.HasRival, keepsPlace: ahead && !itsTurn && !newestWins}
}

func (s *Stream) tookInGroup(sequence int64) bool { return sequence > max(s.LockedAt, s.startedAt) }

// vouchesFor reports whether the position would show it, had the event been applied.
func (s *Stream) vouchesFor(e *work.Event) bool {
	return e.Sequence() != 0 && s.LockedAt != 0 && parked.AppendedAt(&e.Header).Time.After(s.UnknownThrough)
}

func revision(e *work.Event) int64 {
	if e.Row == nil {
		return 0
	}
	return e.Row.Revision
}

func wasParkedFor(e *work.Event, cause deadletter.Cause) bool {
	return e.Row != nil && e.Row.Cause == cause
}

// isFirstSight reports whether the event is being classified for the first time.
func isFirstSight(e *work.Event) bool { return e.Row == nil || e.Row.Cause == deadletter.Queued }
