package run

import (
	"errors"
	"slices"
	"time"

	"github.com/parcelflow/waybill/inbox/internal/work"
)

// breakdown is how a pipeline ended early.
type breakdown struct {
	// current is the event that started last, and err is what stopped the work on it.
	current *work.Event
	err     error
	// tripErr is set if a round trip failed. Then stuck is the first transaction that did not commit.
	tripErr error
	stuck   transaction
}

// afterBreak charges the event that is surely at fault, if there is one. The others run again.
func (j *job) afterBreak(s *session, p *pipeline, current *work.Event, err error) {
	b := breakdown{current: current, err: err}
	if !errors.Is(err, errAbandoned) {
		b.stuck, b.tripErr = p.finishWithoutLast()
	}
	lost := s.abort(j.ctx, errors.Join(b.err, b.tripErr))

	events := j.take(j.unfinished()...)
	suspect, failure := b.blame(events)
	switch others := slices.DeleteFunc(slices.Clone(events), func(e *work.Event) bool { return e == suspect }); {
	case suspect == nil:
		j.sendAlone(events, 0)
	case len(others) == len(events): // it was handed back, and will fail where it runs now
		j.report(events, again)
	case failure == nil || isTimeout(failure) && j.wasDelayed(suspect):
		j.sendAlone([]*work.Event{suspect}, 0)
		j.report(others, again)
	default:
		j.failed(suspect, failure, lost)
		j.report(others, again)
	}
	for _, e := range events {
		j.handBackWaiting(j.behind(e))
	}
}

// blame returns the event whose transaction failed, or nil if any of the
// unfinished ones may have. It also returns the error, if that is its handler's or its commit's.
func (b breakdown) blame(unfinished []*work.Event) (*work.Event, error) {
	isOnly := func(e *work.Event) bool { return len(unfinished) == 1 && unfinished[0] == e }
	stuck := b.stuck.event
	switch {
	case isOnly(b.current) && b.current.Route.Handler != nil && (b.tripErr == nil || isTimeout(b.err) || stuck == b.current && b.stuck.claimed):
		return b.current, b.err
	case stuck == nil || !isFromServer(b.tripErr) && (!isOnly(stuck) || !b.stuck.claimed):
		return nil, nil
	case b.stuck.claimed && stuck.Route.Handler != nil:
		return stuck, b.tripErr
	}
	return stuck, nil
}

func isTimeout(err error) bool { return errors.Is(err, errTimeout) || errors.Is(err, errAbandoned) }

// wasDelayed reports whether the transactions ahead of an event took a real part of its handler's time.
func (j *job) wasDelayed(e *work.Event) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.committedAt.Sub(j.tickets[e].startedAt) > min(e.Route.Handler.Timeout/10, 500*time.Millisecond)
}
