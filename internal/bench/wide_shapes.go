package main

import (
	"fmt"
	"slices"
)

var perEvent = costPer("event")

// shapeCases varies the input: how large events are, how they fall into streams, and how they arrive.
func shapeCases(s sizing) []benchCase {
	payloads := benchCase{name: "payloads", about: "as many events, with ten times the bytes in each", rounds: 1}
	for _, step := range []struct{ bytes, events int }{{50, s.of(20_000, 5_000)}, {900, s.of(10_000, 2_000)}, {90_000, s.of(200, 50)}} {
		sized := func(bytes int) workload {
			w := orders(step.events)
			w.payload = bytes
			return w
		}
		for _, m := range everyStage(step.bytes, 1, sized) {
			// The job is the bytes, so the cost for each event may rise tenfold.
			for s, bytes := range map[*side]int{m.peer: step.bytes, m.waybill: 10 * step.bytes} {
				run := s.run
				s.name = number(float64(bytes)) + " bytes"
				s.run = func(t *trial) { run(t); t.observed = t.elapsed.Seconds() * 1e9 / float64(t.units*bytes) }
			}
			m.variant, m.metric = fmt.Sprintf("%s, from %s", m.variant, m.peer.name), observed("µs/kB")
			payloads.matches = append(payloads.matches, m)
		}
	}

	oneStream := func(events int) workload { return orders(events).withStreams(1) }
	return []benchCase{
		payloads,
		{name: "hot-stream", about: "all events are in one stream", rounds: 1, matches: everyStage(s.of(2_000, 800), 1, oneStream)},
		{name: "many-streams", about: "each event starts a stream", rounds: 1, matches: everyStage(s.of(100_000, 8_000), 100, newOrders)},
		{name: "duplicates", about: "every event has been applied before", rounds: 1, matches: []match{
			tenfold("", perEvent, s.of(20_000, 6_000), func(events int) *side { return redelivering(orders(events)) }),
		}},
		// Both sizes are several of the broker's batches, since the consumer sorts within one.
		{name: "reversed", about: "events arrive last first, and wait until their gaps close", rounds: 1, matches: []match{
			tenfold("short streams", perEvent, s.of(16_000, 500), func(events int) *side { return reversing(orders(events)) }),
			tenfold("one stream", perEvent, s.of(12_000, 300), func(events int) *side { return reversing(oneStream(events)) }),
		}},
		{name: "sql-handlers", about: "handlers get a *sql.Tx", rounds: 1, matches: []match{
			tenfold("", perEvent, s.of(10_000, 4_000), func(events int) *side { return consuming(waybillHandleSQL, orders(events), insertsRow) }),
		}},
	}
}

// everyStage grows the workload that shape makes, for each of writer, relay and consumer.
func everyStage(size, perTx int, shape func(size int) workload) []match {
	return []match{
		tenfold("append", perEvent, size, func(size int) *side { return appending(waybillAppend, shape(size), perTx) }),
		tenfold("drain", perEvent, size, func(size int) *side { return draining(waybillRelay, shape(size)) }),
		tenfold("consume", perEvent, size, func(size int) *side { return consuming(waybillHandle, shape(size), insertsRow) }),
	}
}

func redelivering(w workload) *side {
	return &side{settings: w.String(), run: func(t *trial) {
		in, messages := t.newIntake(waybillHandle, w.topic, insertsRow), w.messages()
		in.publish(messages)
		in.run(w.events, 0)
		t.measure(w.events, func() {
			in.publish(messages)
			t.until(func() bool { return in.broker.Lag(consumerName, in.topic) == 0 }) // a repeat has no effect to wait for
		})
		in.verify(w.events, 0)
	}}
}

func reversing(w workload) *side {
	return &side{settings: w.String(), run: func(t *trial) {
		in, messages := t.newIntake(waybillHandle, w.topic, insertsRow), w.messages()
		slices.Reverse(messages)
		in.publish(messages)
		t.measure(w.events, func() { in.run(w.events, 0) })
		in.verify(w.events, 0)
	}}
}
