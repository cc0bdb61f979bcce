package inbox

import (
	"bytes"
	"time"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/parked"
)

// stream is the locked state of one stream. It changes as a group is planned.
type stream struct {
	position int64
	// lockedAt is the position before the group, and written is what locking stored.
	lockedAt, written int64
	// startedAt is the position that the group gave a new stream, under StartAtFirstSeen.
	startedAt int64
	// unknownThrough is the time up to which the position cannot vouch for events.
	unknownThrough time.Time
	// firstParked is the lowest number that holds up later ones, or 0.
	firstParked int64
}

func (s *stream) isBlocked(sequence int64) bool {
	return s.firstParked != 0 && s.firstParked < sequence
}

func (s *stream) block(sequence int64) {
	if sequence != 0 && (s.firstParked == 0 || sequence < s.firstParked) {
		s.firstParked = sequence
	}
}

// facts is what the database said about one event, under its stream's lock.
type facts struct {
	// claimed means that no receipt had the event's ID, and now ours does.
	claimed       bool
	receiptDigest []byte
	// receiptWaived means that the receipt is a marker's or a waive's, for this very number.
	receiptWaived bool
	// numberTaken means that another receipt has the event's number.
	numberTaken bool
	// postdates means that the event was appended after the position had passed its number.
	postdates bool

	// The parked row with the event's letter ID. Its revision is 0 if there is none.
	letterRevision int64
	letterState    deadletter.State
	letterCause    deadletter.Cause
	letterBlocks   bool

	// Only a stream's first event in the group has these. hasLine means that rows are parked in its order.
	firstParked int64
	hasLine     bool
	// hasRival means that another parked row has this number.
	hasRival bool
	// otherRuns means that another event of the stream holds a lease. See queueOtherRuns.
	otherRuns bool

	paused, erased, expired bool
}

// verdict is what to do with one event.
type verdict struct {
	result Result
	cause  deadletter.Cause
	// dueIn is the wait before a retry.
	dueIn time.Duration
	// consumes means that the event takes its turn: its receipt stays and the position moves.
	consumes bool
	// leaveAlone means that the event's row is somebody else's business just now.
	leaveAlone bool
	// keepsPlace is for a waived event whose turn has yet to come.
	keepsPlace bool
}

func park(result Result, cause deadletter.Cause) verdict {
	return verdict{result: result, cause: cause}
}

// classify is the consumer's whole rule. The first case that fits decides.
func classify(d *delivery, f *facts, s *stream, newestWins bool) verdict {
	sequence := d.sequence()
	passed := sequence != 0 && sequence <= s.position
	inOrder := sequence != 0 && !newestWins
	// A marker and an erased event have nothing to apply, but they take their turn.
	empty := d.isMarker() || f.erased
	// With no receipt for a number, only time shows that a restored producer has
	// used it again. An occurred-at would not do: it need not rise along a stream.
	reused := f.numberTaken || f.postdates && !d.event.AppendedAt.IsZero()

	switch {
	case f.letterRevision != d.revision():
		if f.letterState.Open() {
			return verdict{result: Result(f.letterState), cause: f.letterCause, leaveAlone: true}
		}
		return verdict{result: Duplicate, leaveAlone: true}
	case d.isWaived() || d.row != nil && f.erased:
		return classifyWaived(sequence, f, s, newestWins)
	case d.malformed != nil:
		return park(Quarantined, deadletter.Malformed)
	case empty && (passed || sequence == 0):
		return verdict{result: Duplicate}
	case !empty && !f.claimed && (bytes.Equal(f.receiptDigest, d.digest[:]) || f.receiptWaived):
		return verdict{result: Duplicate}
	case !empty && !f.claimed:
		return park(Quarantined, deadletter.IDConflict)
	case passed && newestWins && !reused:
		return verdict{result: Superseded}
	case passed && (reused || d.wasParkedFor(deadletter.SequenceFork) || s.tookInGroup(sequence)):
		return park(Quarantined, deadletter.SequenceFork)
	case passed:
		return verdict{result: Duplicate} // its receipt was pruned
	case !empty && f.expired && d.isFirstSight() && !s.vouchesFor(d):
		return park(Quarantined, deadletter.Expired)
	case inOrder && s.isBlocked(sequence) && !d.ran: // it was its turn when it ran
		return park(Waiting, deadletter.Behind)
	case inOrder && sequence > s.position+1:
		return park(Quarantined, deadletter.SequenceGap)
	case empty:
		return verdict{result: Waived, consumes: true}
	case f.paused && !d.ran:
		return park(Waiting, deadletter.Paused)
	case d.route.ignored:
		return verdict{result: Ignored, consumes: true}
	case d.route.missing != "":
		return park(Quarantined, d.route.missing)
	}
	return verdict{result: Applied, consumes: true}
}

// classifyWaived moves the position by one, when the event's turn comes and no
// other event holds its number.
func classifyWaived(sequence int64, f *facts, s *stream, newestWins bool) verdict {
	ahead := sequence > s.position
	itsTurn := sequence == s.position+1 && !s.isBlocked(sequence)
	return verdict{result: Waived, consumes: itsTurn && !f.hasRival, keepsPlace: ahead && !itsTurn && !newestWins}
}

func (s *stream) tookInGroup(sequence int64) bool { return sequence > max(s.lockedAt, s.startedAt) }

// vouchesFor reports whether the position would show it, had the event been applied.
func (s *stream) vouchesFor(d *delivery) bool {
	return d.sequence() != 0 && s.lockedAt != 0 && parked.AppendedAt(&d.event.Header).Time.After(s.unknownThrough)
}

func (d *delivery) revision() int64 {
	if d.row == nil {
		return 0
	}
	return d.row.Revision
}

func (d *delivery) wasParkedFor(cause deadletter.Cause) bool {
	return d.row != nil && d.row.Cause == cause
}

// isFirstSight reports whether the event is being classified for the first time.
func (d *delivery) isFirstSight() bool { return d.row == nil || d.row.Cause == deadletter.Queued }
