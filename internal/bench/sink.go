package main

import (
	"context"
	"sync/atomic"

	"github.com/parcelflow/waybill/bus"
)

// sink is a broker that drops events, and notes which it has seen.
type sink struct {
	seen             []atomic.Bool
	distinct, strays atomic.Int64
	// full is closed when the last event has arrived.
	full chan struct{}
}

func newSink(w workload) *sink {
	return &sink{seen: make([]atomic.Bool, w.events), full: make(chan struct{})}
}

func (s *sink) take(n int) {
	if n < 0 || n >= len(s.seen) || s.seen[n].Swap(true) {
		s.strays.Add(1)
	} else if int(s.distinct.Add(1)) == len(s.seen) {
		close(s.full)
	}
}

func (s *sink) Publish(_ context.Context, messages []bus.Message) []bus.Result {
	for _, m := range messages {
		s.take(numberOf(m.Body))
	}
	return make([]bus.Result, len(messages))
}

func (s *sink) verify(t *trial) {
	t.expect("events that arrived", int(s.distinct.Load()), len(s.seen))
	t.expect("repeated or unknown events", int(s.strays.Load()), 0)
}

// tee passes messages to a publisher, and those that it accepts to a sink.
type tee struct {
	bus.Publisher
	accepted *sink
}

func (p tee) Publish(ctx context.Context, messages []bus.Message) []bus.Result {
	results := p.Publisher.Publish(ctx, messages)
	for i, result := range results {
		if result.Err == nil {
			p.accepted.take(numberOf(messages[i].Body))
		}
	}
	return results
}
