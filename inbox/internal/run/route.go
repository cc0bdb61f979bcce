package run

import (
	"slices"

	"github.com/parcelflow/waybill/inbox/internal/work"
	"github.com/parcelflow/waybill/internal/pg"
)

// route sends the front of each stream down the route that fits it. What lies
// behind that is handed back, and comes again in another job.
func (j *job) route(events []*work.Event) {
	var unscreened, lone [][]*work.Event
	var recorded []*work.Event
	for len(events) > 0 {
		first := events[0]
		stream := events[:1+len(j.behind(first))]
		events = events[len(stream):]
		switch {
		case first.MayRun() && needsLock(first):
			lone = append(lone, j.front(stream, leading(stream, needsLock)))
		case isPlain(first) && slices.ContainsFunc(stream, (*work.Event).MayRun):
			unscreened = append(unscreened, stream)
		default:
			recorded = append(recorded, stream...)
		}
	}
	j.recordLater(j.take(recorded...))
	if len(unscreened) > 0 {
		j.guarded(slices.Concat(unscreened...), func() { lone = append(lone, j.screenAndRun(unscreened)...) })
	}
	for _, stream := range lone {
		j.runLone(stream)
	}
}

// needsLock reports whether the event is known not to fit the express route.
func needsLock(e *work.Event) bool { return e.Run == nil && (e.Alone || e.Row != nil) }

// isPlain reports whether the event will be applied or ignored, if it is new and next.
func isPlain(e *work.Event) bool {
	return !needsLock(e) && (e.MayRun() || e.Route.Ignored && e.Malformed == nil && e.Message != nil && !e.IsMarker() && e.Run == nil)
}

// front keeps a stream's first n events, and hands back the rest.
func (j *job) front(stream []*work.Event, n int) []*work.Event {
	j.handBackWaiting(stream[n:])
	return stream[:n]
}

// screenAndRun runs the events that are new and next. It returns those for the lone route.
func (j *job) screenAndRun(streams [][]*work.Event) (lone [][]*work.Event) {
	all := slices.Concat(streams...)
	s, err := j.openSession()
	if err != nil {
		j.stumble(j.take(all...), err)
		return nil
	}
	defer s.close()
	positions, err := j.runner.Store.Screen(j.ctx, s.conn, all)
	if pg.IsBadContent(err) {
		j.recordLater(j.take(all...)) // the recorder finds the event that is at fault
		return nil
	}
	if err != nil {
		s.abort(j.ctx, err)
		j.stumble(j.take(all...), err)
		return nil
	}

	var express [][]*work.Event
	var recorded []*work.Event
	for _, stream := range streams {
		at := positions[:len(stream)]
		positions = positions[len(stream):]
		if n := countNext(stream, at); n > 0 {
			express = append(express, j.front(stream, n))
		} else if at[0] >= 0 && stream[0].MayRun() && j.runner.Rules.MaySkipTo(stream[0].Sequence(), at[0]) {
			lone = append(lone, j.front(stream, 1))
		} else {
			// Duplicates are often followed by events that are new and next.
			for n = 1; n < len(stream) && countNext(stream[n:n+1], at[n:]) == 0; {
				n++
			}
			recorded = append(recorded, j.front(stream, n)...)
		}
	}
	j.recordLater(j.take(recorded...))
	j.express(s, interleave(express))
	return lone
}

// countNext counts the events at a stream's front that are new, and follow on from its position.
func countNext(stream []*work.Event, positions []int64) int {
	for i, e := range stream {
		if sequence := e.Sequence(); !isPlain(e) || positions[i] < 0 || sequence != 0 && sequence != positions[i]+int64(i)+1 {
			return i
		}
	}
	return len(stream)
}

// interleave takes an event of each stream in turn, since a handler must wait
// for the commit of the event before it in its own stream.
func interleave(streams [][]*work.Event) (events []*work.Event) {
	for len(streams) > 0 {
		for i, stream := range streams {
			events, streams[i] = append(events, stream[0]), stream[1:]
		}
		streams = slices.DeleteFunc(streams, func(stream []*work.Event) bool { return len(stream) == 0 })
	}
	return events
}
