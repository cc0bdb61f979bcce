package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/inbox"
)

const (
	callTime = 150 * time.Millisecond
	// callsAtOnce is a consumer's default, which River gets too.
	callsAtOnce = 64
)

func outsideCases(s sizing) []benchCase {
	events := 5 * callsAtOnce * s.of(8, 2)
	against := func(variant string, w workload) match { return versus(variant, waybillCalling(w), riverCalling(w), 1) }
	return []benchCase{{name: "outside-calls", about: fmt.Sprintf("make a call of %v for each event of a backlog", callTime), matches: []match{
		against("distinct streams", newOrders(events)),
		against("five in a row to a stream", orders(events).withStreams(events/5)),
	}}}
}

func waybillCalling(w workload) *side {
	return &side{name: "Waybill", settings: "HandleExternal, with defaults; " + w.String(), run: func(t *trial) {
		p := newProvider(w)
		in := t.newIntake(waybillConsumer("", inbox.Config{}, func(c *inbox.Consumer, topic string, _ handler) {
			inbox.HandleExternal(c, definedOn(topic), func(_ context.Context, _ string, e delivery) error {
				p.call(e.Data.N)
				return nil
			})
		}), w.topic, insertsRow)
		// With a stream's events next to each other, a consumer that kept no order would overlap them.
		messages := w.messages()
		slices.SortStableFunc(messages, func(a, b bus.Message) int { return cmp.Compare(a.Key, b.Key) })
		in.publish(messages)

		p.measure(t, in.service, func() int { return t.count(in.pool, "waybill.receipts") })
		t.expect("calls that began before their stream's last had ended", p.outOfOrder(), 0)
	}}
}

func riverCalling(w workload) *side {
	return &side{name: "River", settings: riverSettings(callsAtOnce) + "; " + w.String(), run: func(t *trial) {
		p, pool := newProvider(w), t.backlog(riverInsert, w)
		p.measure(t, riverWorking(pool, callsAtOnce, p.call), func() int { return t.count(pool, "river_job WHERE state = 'completed'") })
	}}
}

// provider is an outside service that notes the calls for a workload's events.
type provider struct {
	workload
	// finished is closed when the last call has ended.
	finished chan struct{}

	mu                        sync.Mutex
	ended                     map[int]bool
	repeated, beforeTheirTurn int
}

func newProvider(w workload) *provider {
	return &provider{workload: w, finished: make(chan struct{}), ended: map[int]bool{}}
}

func (p *provider) call(n int) {
	p.mu.Lock()
	if n >= p.streams && !p.ended[n-p.streams] {
		p.beforeTheirTurn++
	}
	p.mu.Unlock()

	time.Sleep(callTime)

	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ended[n] {
		p.repeated++
	} else if p.ended[n] = true; len(p.ended) == p.events {
		close(p.finished)
	}
}

func (p *provider) calls() (distinct, repeated int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.ended), p.repeated
}

func (p *provider) outOfOrder() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.beforeTheirTurn
}

// measure times a caller until its last call has ended, or for three times as long as that should take. Then it
// checks that the caller has recorded those calls.
func (p *provider) measure(t *trial, caller service, recorded func() int) {
	var made int
	t.measure(p.events, func() {
		t.background(caller)
		select {
		case <-p.finished:
		case <-t.ctx.Done():
		case <-time.After(3 * callTime * time.Duration(p.events) / callsAtOnce):
		}
		made, _ = p.calls()
	})
	t.units, t.late = max(1, made), p.events-made

	t.within(patience, func() bool { return recorded() >= made })
	t.expect("calls that were recorded", min(recorded(), made), made)
	_, repeated := p.calls()
	t.expect("repeated calls", repeated, 0)
}
