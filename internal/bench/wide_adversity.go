package main

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/bus"
)

// adversityCases measures what goes on while something is stuck, or while nothing happens.
func adversityCases(s sizing) []benchCase {
	live := orders(s.of(20_000, 8_000))
	idleFor := time.Duration(s.of(10_000, 4_000)) * time.Millisecond
	queries := observed("queries/s")
	return []benchCase{
		{name: "old-snapshot", about: "one hot stream, while a snapshot keeps every old row version", rounds: 1, matches: []match{
			tenfold("commit to effect", perEvent, s.of(2_000, 600), underOldSnapshot),
		}},
		{name: "stuck-stream", about: "a consumer parks many events behind one that fails", rounds: 1, matches: []match{
			tenfold("parking", perEvent, s.of(10_000, 2_000), parkingBehindOne),
			tenfold("other streams", perEvent, s.of(10_000, 2_000), func(parked int) *side { return passingStuckStream(parked, live) }),
		}},
		{name: "missing-topic", about: "a relay parks many events for a topic that does not exist", rounds: 1, matches: []match{
			tenfold("parking", perEvent, s.of(10_000, 1_500), parkingForTopic),
			tenfold("other topics", perEvent, s.of(10_000, 1_500), func(parked int) *side { return passingMissingTopic(parked, live) }),
			tenfold("release", perEvent, s.of(10_000, 1_500), releasingTopic),
		}},
		{name: "idle", about: "what a relay and a consumer with nothing to do ask of the database", rounds: 1, matches: []match{
			{variant: "relay", metric: queries, limit: 10, target: 1, waybill: idling(idleFor, idleRelay)},
			{variant: "consumer", metric: queries, limit: 10, target: 1, waybill: idling(idleFor, idleConsumer)},
		}},
	}
}

func underOldSnapshot(events int) *side {
	w := orders(events).withStreams(1)
	return &side{settings: w.String(), run: func(t *trial) {
		f := t.startFlow(brokerless, w)
		for _, pool := range []*pgxpool.Pool{f.producing, f.consuming} {
			must(t.openTx(pool, pgx.RepeatableRead).Exec(t.ctx, "SELECT 1"))
		}
		f.measure(1)
	}}
}

// stuckStream returns a consumer that has yet to start on a stream whose first event fails.
func (t *trial) stuckStream(events int) intake {
	w := orders(events).withStreams(1)
	w.tenantPrefix = "stuck-"
	in := t.newIntake(waybillHandle, w.topic, failingOn("one stream is stuck", func(e delivery) bool { return e.TenantID == "stuck-0" }))
	in.publish(w.messages())
	return in
}

func parkingBehindOne(events int) *side {
	return &side{settings: fmt.Sprint(events, " events are parked"), run: func(t *trial) {
		in := t.stuckStream(events)
		t.measure(events, func() { in.run(0, events) })
		in.verify(0, events)
	}}
}

func passingStuckStream(parked int, live workload) *side {
	return &side{settings: fmt.Sprint(parked, " events are parked; ", live), run: func(t *trial) {
		in, messages := t.stuckStream(parked), live.messages()
		in.run(0, parked)
		t.measure(live.events, func() {
			in.publish(messages)
			in.await(live.events, parked)
		})
		in.verify(live.events, parked)
	}}
}

// topicGate is a broker on which one topic is missing until it is created. It sends the others to a second sink.
type topicGate struct {
	topic          string
	created        atomic.Bool
	missing, other *sink
}

var errNoTopic = errors.New("no such topic")

func (g *topicGate) Publish(_ context.Context, messages []bus.Message) []bus.Result {
	results, created := make([]bus.Result, len(messages)), g.created.Load()
	for i, m := range messages {
		switch {
		case m.Topic != g.topic:
			g.other.take(numberOf(m.Body))
		case created:
			g.missing.take(numberOf(m.Body))
		default:
			results[i].Err = errNoTopic
		}
	}
	return results
}

// missingTopic returns an outbox with events for a missing topic. Calling park runs a relay until all are parked.
func (t *trial) missingTopic(events int, other workload) (pool *pgxpool.Pool, gate *topicGate, park func()) {
	w := orders(events).withTopic("missing")
	pool, gate = t.backlog(waybillAppend, w), &topicGate{topic: w.topic, missing: newSink(w), other: newSink(other)}
	return pool, gate, func() {
		t.background(newRelay(pool, gate))
		t.until(func() bool { return t.count(pool, openParked) >= events })
	}
}

func parkingForTopic(events int) *side {
	return &side{settings: orders(events).String(), run: func(t *trial) {
		pool, _, park := t.missingTopic(events, workload{})
		t.measure(events, park)
		t.expect("parked events", t.count(pool, openParked), events)
	}}
}

func passingMissingTopic(parked int, live workload) *side {
	return &side{settings: fmt.Sprint(parked, " events are parked; ", live), run: func(t *trial) {
		pool, gate, park := t.missingTopic(parked, live)
		park()
		t.exec(pool, "TRUNCATE orders")
		t.measure(live.events, func() {
			t.fill(waybillAppend.open(t, pool), live)
			t.await(gate.other.full)
		})
		gate.other.verify(t)
		t.expect("parked events", t.count(pool, openParked), parked)
	}}
}

func releasingTopic(events int) *side {
	return &side{settings: orders(events).String() + "; timed from the first that gets through", run: func(t *trial) {
		pool, gate, park := t.missingTopic(events, workload{})
		park()
		t.measure(events, func() {
			gate.created.Store(true)
			t.until(func() bool { return gate.missing.distinct.Load() > 0 })
			t.restartClock() // the wait for a retry is a setting, not a cost
			t.await(gate.missing.full)
		})
		t.until(func() bool { return t.count(pool, openParked) == 0 })
		gate.missing.verify(t)
	}}
}

// statementCounter counts what a pool sends, BEGIN and COMMIT and each statement of a batch included.
type statementCounter struct{ atomic.Int64 }

func (c *statementCounter) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	c.Add(1)
	return ctx
}

func (c *statementCounter) TraceBatchStart(ctx context.Context, _ *pgx.Conn, data pgx.TraceBatchStartData) context.Context {
	c.Add(int64(data.Batch.Len()))
	return ctx
}

func (*statementCounter) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData)     {}
func (*statementCounter) TraceBatchQuery(context.Context, *pgx.Conn, pgx.TraceBatchQueryData) {}
func (*statementCounter) TraceBatchEnd(context.Context, *pgx.Conn, pgx.TraceBatchEndData)     {}

// idling counts a service's statements after it has settled. Then wake proves that it was ready for work.
func idling(d time.Duration, start func(*trial, *pgxpool.Pool) (wake func())) *side {
	return &side{name: "Waybill", settings: fmt.Sprintf("defaults; %v after %v to settle", d, d/2), run: func(t *trial) {
		config, statements := t.database().Config(), new(statementCounter)
		config.ConnConfig.Tracer = statements
		wake := start(t, t.pool(config))
		t.sleep(d / 2)
		t.measure(1, func() {
			statements.Store(0)
			t.sleep(d)
			t.observed = float64(max(1, statements.Load())) / d.Seconds()
		})
		wake()
	}}
}

func idleRelay(t *trial, pool *pgxpool.Pool) (wake func()) {
	w := orders(1)
	commit, to := waybillAppend.install(t, pool), newSink(w)
	t.background(newRelay(pool, to))
	return func() {
		t.fill(commit, w)
		t.await(to.full)
		to.verify(t)
	}
}

func idleConsumer(t *trial, pool *pgxpool.Pool) (wake func()) {
	w := orders(1)
	in := t.intakeOn(pool, waybillHandle, w.topic, insertsRow)
	in.start()
	return func() {
		in.publish(w.messages())
		in.await(1, 0)
		in.verify(1, 0)
	}
}
