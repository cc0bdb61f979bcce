package main

import (
	"fmt"
	"sync/atomic"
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
	distant := orders(s.of(8_000, 2_000))
	failing := func(percent int) match {
		h := failingOn(fmt.Sprintf("%d%% of the events fail", percent), func(e delivery) bool { return scatter(e.Data.N, 100) < percent })
		// A stream for each event, so that exactly those that fail are put aside.
		return against(fmt.Sprint(percent, "%"), waybillHandle, newOrders(w.events), h, 1.3)
	}

	return []benchCase{
		{name: "consume", about: "apply a backlog from an in-memory broker", matches: []match{
			against("", waybillHandle, w, insertsRow, 1.6),
		}},
		{name: "consume-far", about: "the same with the database 1 ms away", matches: []match{
			versus("", consuming(far(waybillHandle), distant, insertsRow), consuming(far(handConsumer), distant, insertsRow), 2.5),
		}},
		{name: "consume-queued", about: "apply a backlog with HandleQueued", matches: []match{
			against("", waybillHandleQueued, w, insertsRow, 2.2),
		}},
		{name: "consume-tenants", about: "apply a backlog of 1,000 tenants", matches: []match{
			versus("default", consuming(waybillHandle, manyTenants, insertsRow), handManyTenants, 1.3),
			versus("MixTenants", consuming(waybillMixTenants, manyTenants, insertsRow), handManyTenants, 4),
		}},
		{name: "consume-contended", about: "handlers update shared rows", matches: []match{
			against("10 rows", waybillHandle, fewer, updatesOneOf(10), 1.3),
			against("1,000 rows", waybillHandle, fewer, updatesOneOf(1_000), 1.3),
		}},
		{name: "consume-failing", about: "some events fail and are put aside", matches: []match{failing(1), failing(10)}},
		{name: "consume-shared", about: "apply a backlog in shared transactions", matches: []match{
			against("", waybillShared, w, insertsRow, 4),
		}},
		{name: "consume-shared-queued", about: "the same with HandleQueued", matches: []match{
			against("", waybillSharedQueued, w, insertsRow, 7),
		}},
	}
}

// consuming times c as it takes w from a broker, until each event has its effect or is put aside.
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
		t.measure(w.events, func() { in.run(w.events-failing, failing) })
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
	// runs counts the calls of the handler.
	runs *atomic.Int64
}

func (t *trial) newIntake(c consumer, topic string, h handler) intake {
	return t.intakeOn(t.database(), c, topic, h)
}

func (t *trial) intakeOn(pool *pgxpool.Pool, c consumer, topic string, h handler) intake {
	broker, runs, args := membus.New(), new(atomic.Int64), h.args
	h.args = func(e delivery) []any {
		runs.Add(1)
		return args(e)
	}
	t.exec(pool, h.tables)
	return intake{t, c, h, topic, pool, broker, c.open(t, pool, topic, h, broker), runs}
}

func (in intake) publish(messages []bus.Message) {
	for _, result := range in.broker.Publish(in.t.ctx, messages) {
		check(result.Err)
	}
}

func (in intake) start() { in.t.background(in.service) }

// await returns once so many events have taken effect, and so many are put aside. An acknowledgement shows neither,
// since a consumer may store an event to run it later. The database is asked only near the end, to spare it the load.
func (in intake) await(applied, parked int) {
	in.t.until(func() bool {
		return int(in.runs.Load()) >= applied &&
			in.handler.applied(in.t, in.pool) >= applied && in.t.count(in.pool, in.consumer.parked) >= parked
	})
}

// run starts the consumer and awaits its work.
func (in intake) run(applied, parked int) {
	in.start()
	in.await(applied, parked)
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
		messages[n] = must(envelope.CloudEvents{}.Encode(must(definedOn(w.topic).Encode(delivery{
			Data:    e.data,
			EventID: fmt.Sprintf("00000000-0000-7000-8000-%012x", n), // they ascend, as UUIDv7 do
			Source:  source, TenantID: e.Tenant, AggregateID: e.Aggregate, AggregateSequence: e.sequence,
			OccurredAt: now, AppendedAt: now,
		}))))
	}
	return messages
}
