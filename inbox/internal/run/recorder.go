package run

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/parcelflow/waybill/inbox/internal/decide"
	"github.com/parcelflow/waybill/inbox/internal/store"
	"github.com/parcelflow/waybill/inbox/internal/work"
	"github.com/parcelflow/waybill/internal/pg"
)

// recordSize is about the most events in one of the recorder's transactions.
const recordSize = 1000

// errLeftOut means that an event must wait for another transaction.
var errLeftOut = errors.New("the event could not be recorded together with another")

// recorder commits what needs no handler, for all jobs together. While one
// transaction is under way, requests gather for the next.
type recorder struct {
	store *store.Store
	rules *decide.Rules
	// startsCalls says that each requester is ready to make its event's outside call.
	startsCalls bool

	mu       sync.Mutex
	requests []*request
	busy     bool
}

type request struct {
	events  []*work.Event
	answers chan []answer
}

// answer has an event's step, once that has committed, or else an error.
type answer struct {
	step *decide.Step
	err  error
}

// record returns an answer for each event.
func (r *recorder) record(ctx context.Context, events []*work.Event) []answer {
	// The recorder gets copies, since it may go on after ctx has ended.
	req := &request{events: make([]*work.Event, len(events)), answers: make(chan []answer, 1)}
	for i, e := range events {
		req.events[i] = new(*e)
	}
	r.mu.Lock()
	if r.requests = append(r.requests, req); !r.busy {
		r.busy = true
		go r.serve()
	}
	r.mu.Unlock()
	select {
	case answers := <-req.answers:
		for i, a := range answers {
			if a.err == nil {
				events[i].Malformed, a.step.Event = a.step.Malformed, events[i]
			}
		}
		return answers
	case <-ctx.Done():
		return slices.Repeat([]answer{{err: ctx.Err()}}, len(events))
	}
}

func (r *recorder) serve() {
	for requests := r.next(); len(requests) > 0; requests = r.next() {
		round := round{recorder: r, answers: map[*work.Event]answer{}}
		var events []*work.Event
		for _, req := range requests {
			events = append(events, req.events...)
		}
		round.write(events)
		for _, req := range requests {
			answers := make([]answer, len(req.events))
			for i, e := range req.events {
				answers[i] = round.answers[e]
			}
			req.answers <- answers
		}
	}
}

func (r *recorder) next() []*request {
	r.mu.Lock()
	defer r.mu.Unlock()
	n := 0
	for size := 0; n < len(r.requests) && size < recordSize; n++ {
		size += len(r.requests[n].events)
	}
	requests := slices.Clone(r.requests[:n])
	r.requests, r.busy = slices.Delete(r.requests, 0, n), n > 0
	return requests
}

// round is the requests that are recorded together.
type round struct {
	recorder *recorder
	answers  map[*work.Event]answer
}

// write answers each event. If a lock or some content fails the transaction,
// it narrows that down, so that the other streams are recorded all the same.
func (r *round) write(events []*work.Event) {
	g, rest := decide.NewGroup(events, r.recorder.startsCalls)
	r.fail(rest, errLeftOut)
	err := r.recorder.store.Record(context.Background(), g, r.recorder.rules)
	events = g.Events()
	switch first, isBad := events[0], pg.IsBadContent(err); {
	case err == nil:
		for _, step := range g.Steps {
			r.answers[step.Event] = answer{step: step}
		}
	case len(g.Streams) > 1 && (isBad || work.IsConflict(err)):
		half := slices.IndexFunc(events, func(e *work.Event) bool { return e.Line == g.Streams[len(g.Streams)/2].Line })
		r.write(events[:half])
		r.write(events[half:])
	case isBad && len(events) > 1:
		r.fail(events[1:], errLeftOut)
		r.write(events[:1])
	case isBad && !errors.Is(first.Malformed, work.ErrUnstorable):
		row := first.Row
		*first = *first.Unstorable(err)
		first.Row = row
		r.write(events)
	default:
		r.fail(events, err)
	}
}

func (r *round) fail(events []*work.Event, err error) {
	for _, e := range events {
		r.answers[e] = answer{err: err}
	}
}
