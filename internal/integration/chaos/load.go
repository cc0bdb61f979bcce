package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"
)

const (
	// burstTenant has no events but its bursts.
	burstTenant = "tn-burst"
	burstEvents = 3000
)

// The faults here are healthy events that take long. Each must take effect once and in order, like any other.

// slowStreams makes the handlers of a few busy streams take long enough for later events to be set aside.
func (w *world) slowStreams(ctx context.Context, s *strike) error {
	o := newOrder(s.Rand, plainCommit, 2)
	o.takes, o.outside = 150*time.Millisecond+s.upTo(600*time.Millisecond), s.IntN(2) == 0
	s.detail = o.tenant
	return missedIf(o.run(ctx, w.producer.Pool))
}

// hangTenant makes the handlers of more streams than there are workers hang until one timeout has passed.
func (w *world) hangTenant(ctx context.Context, s *strike) error {
	o := newOrder(s.Rand, plainCommit, 10)
	o.hangsUntil, o.outside = time.Now().Add(handlerTimeout+s.upTo(2*time.Second)), s.IntN(2) == 0
	s.detail = o.tenant
	return missedIf(o.run(ctx, w.producer.Pool))
}

// burst has one tenant write far faster than its handlers can follow.
func (w *world) burst(ctx context.Context, _ *strike) error {
	const streams, perStream = 100, 5
	if behind, err := w.behind(ctx); err != nil || behind > 2*maxBehind {
		return errMissed // bursts that pile up would only measure the machine
	}
	o := order{source: busyOutbox, tenant: burstTenant, manner: plainCommit, takes: 3 * time.Millisecond}
	batch := rand.Uint32()
	for stream := range streams {
		o.aggregates = append(o.aggregates, slices.Repeat([]string{fmt.Sprintf("%d-%d", batch, stream)}, perStream)...)
	}
	for range burstEvents / len(o.aggregates) {
		if err := o.run(ctx, w.producer.Pool); err != nil {
			return missedIf(err)
		}
	}
	return nil
}
