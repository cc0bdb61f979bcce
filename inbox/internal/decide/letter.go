package decide

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/inbox/internal/work"
	"github.com/parcelflow/waybill/internal/parked"
)

// planRow works out what the verdict does to the event's parked row, if anything.
func (r *Rules) planRow(s *Step) {
	v, position := s.Verdict, s.Stream.Position
	if v.LeaveAlone || s.Row == nil && !v.Result.IsParked() && v.Result != work.Rejected {
		return
	}
	change := &parked.Change{Row: s.AsRow(r.Consumer), DueIn: v.DueIn, Failure: s.explain(), Outcome: string(v.Result)}
	row := &change.Row
	row.Cause = cmp.Or(v.Cause, row.Cause)
	if s.Facts.Erased {
		row.Message, row.Header.TraceID = nil, ""
	}
	switch {
	case v.Result.IsParked():
		row.State = deadletter.State(v.Result)
		row.InLine = row.Turn > position || v.Cause == deadletter.SequenceFork
		if row.Turn != 0 {
			row.ExpectedSequence = position + 1
		}
	case v.Result == work.Waived && (s.IsWaived() || s.Facts.Erased):
		row.State, row.InLine = deadletter.Waived, v.keepsPlace
	default:
		row.State, row.InLine = deadletter.Resolved, false
	}
	switch v.Cause {
	case deadletter.HandlerFailed, deadletter.AttemptsExhausted, deadletter.PermanentFailure:
		row.Attempts++
	case deadletter.TransientFailure, deadletter.Outage:
		row.Deferrals++
	}
	if row.Repair != nil && s.Malformed == nil {
		change.RepairedDigest = &s.Digest
	}

	was := s.Row
	s.IsNews = was == nil || was.Request != "" || row.State == deadletter.Retrying ||
		was.State != row.State || was.Cause != row.Cause || was.InLine != row.InLine ||
		row.Cause == deadletter.SequenceGap && was.ExpectedSequence != row.ExpectedSequence
	if !s.IsNews {
		change.Failure = nil
	}
	if s.IsNews || was.Scheduled {
		s.Change = change
	}
}

// explain returns what goes into the letter's history, if anything.
func (s *Step) explain() error {
	switch s.Verdict.Cause {
	case deadletter.Malformed:
		return cmp.Or(s.Malformed, s.Failure())
	case deadletter.Crashed:
		return errors.New("the process kept ending while this event's handler ran, the last time with no other handler running")
	case deadletter.IDConflict:
		return errors.New("an event with this ID and other content was applied before")
	case deadletter.SequenceFork:
		return fmt.Errorf("another event took sequence %d, and the stream stands at %d", s.AggregateSequence, s.Stream.Position)
	case deadletter.SequenceGap:
		return fmt.Errorf("expected sequence %d, observed %d", s.Stream.Position+1, s.AggregateSequence)
	case deadletter.Expired:
		return errors.New("the event is older than receipts that were pruned, so it may have been applied before")
	case deadletter.UnhandledType, deadletter.UnsupportedVersion:
		return fmt.Errorf("no handler for %s v%d on topic %s", s.EventType, s.EventVersion, s.Topic)
	}
	return s.Failure()
}
