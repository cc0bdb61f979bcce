package main

import (
	"fmt"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/envelope"
)

const consumerName = "fulfillment"

// consumer is one way to apply events once and in order.
type consumer struct {
	name, settings string
	// parked has a row for each event that was put aside.
	parked string
	open   func(t *trial, pool *pgxpool.Pool, topic string, h handler, from bus.Subscriber) service
}

func consumeCases(s sizing) []benchCase {
	w := orders(s.of(20_000, 8_000))
	against := func(variant string, ours consumer, w workload, h handler, target float64) match {
		return versus(variant, consuming(ours, w, h), consuming(handConsumer, w, h), target)
	}

	manyTenants := w
	manyTenants.tenants = 1_000
	handManyTenants := consuming(handConsumer, manyTenants, insertsRow)
	fewer := orders(s.of(12_000, 4_000))
	// A stream for each event, so that exactly those that fail are put aside.
	onePercent := failingOn("1% of the events fail", func(e delivery) bool { return scatter(e.Data.N, 100) == 0 })

	return []benchCase{
		{name: "consume", about: "apply a backlog from an in-memory broker", matches: []match{
			against("", waybillHandle, w, insertsRow, 4),
		}},
		{name: "consume-queued", about: "the same with HandleQueued", matches: []match{
			against("", waybillHandleQueued, w, insertsRow, 7),
		}},
		{name: "consume-tenants", about: "the same with 1,000 tenants", matches: []match{
			versus("default", consuming(waybillHandle, manyTenants, insertsRow), handManyTenants, 1.4),
			versus("MixTenants", consuming(waybillMixTenants, manyTenants, insertsRow), handManyTenants, 4),
		}},
		{name: "consume-contended", about: "handlers update shared rows", matches: []match{
			against("10 rows", waybillHandle, fewer, updatesOneOf(10), 1.2),
			against("1,000 rows", waybillHandle, fewer, updatesOneOf(1_000), 1.2),
		}},
		{name: "consume-failing", about: "1% of the events fail and are put aside", matches: []match{
			against("", waybillHandle, newOrders(w.events), onePercent, 2),
		}},
	}
}

// consuming times c as it takes w from a broker, until it has acknowledged all of it.
func consuming(c consumer, w workload, h handler) *side {
	return &side{name: c.name, settings: c.settings + "; " + h.about + "; " + w.String(), run: func(t *trial) {
		in := t.newIntake(c, w.topic, h)
		in.publish(w.messages())
		failing := 0
		for n := range w.events {
			if h.outcome(delivery{Data: order{N: n}}) != nil {
				failing++
			}
		}
		t.measure(w.events, in.start)
		in.verify(w.events-failing, failing)
	}}
}

// intake is a consumer with a database and an in-memory broker of its own.
type intake struct {
	t        *trial
	consumer consumer
	handler  handler
	topic    string
	pool     *pgxpool.Pool
	broker   *membus.Bus
	service  service
}

func (t *trial) newIntake(c consumer, topic string, h handler) intake {
	return t.intakeOn(t.database(), c, topic, h)
}

func (t *trial) intakeOn(pool *pgxpool.Pool, c consumer, topic string, h handler) intake {
	broker := membus.New()
	t.exec(pool, h.tables)
	return intake{t, c, h, topic, pool, broker, c.open(t, pool, topic, h, broker)}
}

func (in intake) publish(messages []bus.Message) {
	for _, result := range in.broker.Publish(in.t.ctx, messages) {
		check(result.Err)
	}
}

// start runs the consumer, and returns once it has caught up.
func (in intake) start() {
	in.t.background(in.service)
	in.catchUp()
}

func (in intake) catchUp() {
	in.t.until(func() bool { return in.broker.Lag(consumerName, in.topic) == 0 })
}

func (in intake) awaitEffects(events int) {
	in.t.until(func() bool { return in.handler.applied(in.t, in.pool) >= events })
}

func (in intake) verify(applied, parked int) {
	in.handler.verify(in.t, in.pool, applied)
	in.t.expect("events put aside", in.t.count(in.pool, in.consumer.parked), parked)
}

// messages returns the events of w as a relay would publish them.
func (w workload) messages() []bus.Message {
	messages := make([]bus.Message, w.events)
	now := time.Now().UTC().Truncate(time.Microsecond)
	for n := range messages {
		e := w.event(n)
		messages[n] = must(envelope.CloudEvents{}.Encode(must(definedOn(w.topic).Encode(delivery{Data: e.data, Header: envelope.Header{
			EventID: fmt.Sprintf("00000000-0000-7000-8000-%012x", n), // they ascend, as UUIDv7 do
			Source:  source, TenantID: e.Tenant, AggregateID: e.Aggregate, AggregateSequence: e.sequence,
			OccurredAt: now, AppendedAt: now,
		}}))))
	}
	return messages
}
