package main

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/bus"
)

// pipeline is a whole way from one service's commit to another's effect.
type pipeline struct {
	name, settings string
	producer       producer
	// open returns what runs between the producer's database and the consumer's.
	open func(t *trial, producing, consuming *pgxpool.Pool, topic string) []service
}

func pipelineCases(s sizing) []benchCase {
	const perSecond = 500
	sustained, paced := orders(s.of(10_000, 2_500)), newOrders(s.of(6*perSecond, 2*perSecond))
	return []benchCase{
		{name: "end-to-end", about: "8 writers commit as fast as they can, until the last effect has committed", matches: []match{
			versus("", flowing(waybillOverKafka, sustained), flowing(watermillOverKafka, sustained), 2),
		}},
		{name: "latency", about: fmt.Sprintf("99th percentile from commit to effect, at %d events a second", perSecond), matches: []match{{
			waybill: delaying(waybillOverKafka, paced, perSecond), peer: delaying(watermillOverKafka, paced, perSecond),
			target: 2, metric: observed("ms"),
		}}},
	}
}

func waybillOver(broker string, connect func(t *trial, topic string) (bus.Publisher, bus.Subscriber)) pipeline {
	return pipeline{name: "Waybill", settings: "Append, relay and Handle with defaults; " + broker, producer: waybillAppend,
		open: func(t *trial, producing, consuming *pgxpool.Pool, topic string) []service {
			publisher, subscriber := connect(t, topic)
			return []service{newRelay(producing, publisher), waybillHandle.open(t, consuming, topic, insertsRow, subscriber)}
		},
	}
}

var waybillOverKafka = waybillOver(kafkaSettings, func(t *trial, topic string) (bus.Publisher, bus.Subscriber) {
	t.createKafkaTopic(topic)
	return t.kafkaBus(), t.kafkaBus()
})

var watermillOverKafka = pipeline{
	name:     "Watermill",
	settings: "forwarder (" + watermillForwarder(forwarderBatch).settings + "), router and the hand-written inbox; " + saramaSettings + "; " + kafkaSettings,
	producer: watermillEnveloping,
	open: func(t *trial, producing, consuming *pgxpool.Pool, topic string) []service {
		t.createKafkaTopic(topic)
		return []service{
			newForwarder(producing, forwarderBatch, t.watermillKafkaPublisher()),
			t.watermillRouter(topic, newHandInbox(t, consuming, insertsRow)),
		}
	},
}

// flow is a running pipeline.
type flow struct {
	t *trial
	workload
	producing, consuming *pgxpool.Pool
	commit               commitFunc
	// warm is how many events have gone through already, so that groups are joined and statements prepared.
	warm int
}

func (t *trial) startFlow(p pipeline, w workload) flow {
	f := flow{t: t, workload: w.withTopic(t.lab.newName()), producing: t.database(), consuming: t.database(), warm: w.events / 10}
	f.commit = p.producer.install(t, f.producing)
	t.exec(f.consuming, insertsRow.tables)
	for _, run := range p.open(t, f.producing, f.consuming, f.topic) {
		t.background(run)
	}
	f.send(0, f.warm, 1)
	return f
}

// send commits the events from first up to end, and waits for their effects.
func (f flow) send(first, end, perTx int) {
	f.t.write(f.commit, f.workload, first, end, perTx)
	f.t.until(func() bool { return insertsRow.applied(f.t, f.consuming) >= end })
}

func (f flow) measure(perTx int) {
	f.t.measure(f.events-f.warm, func() { f.send(f.warm, f.events, perTx) })
	insertsRow.verify(f.t, f.consuming, f.events)
}

func flowing(p pipeline, w workload) *side {
	return &side{name: p.name, settings: p.settings + "; " + w.String(), run: func(t *trial) { t.startFlow(p, w).measure(1) }}
}

// delaying observes the time between the commits of an order and of its effect, as their one server recorded them.
func delaying(p pipeline, w workload, perSecond int) *side {
	return &side{name: p.name, settings: p.settings + "; " + w.String(), run: func(t *trial) {
		f := t.startFlow(p, w)
		interval, commit := time.Second/time.Duration(perSecond), f.commit
		f.commit = func(ctx context.Context, events []event) error {
			time.Sleep(time.Until(t.started.Add(time.Duration(events[0].data.N-f.warm) * interval)))
			return commit(ctx, events)
		}
		f.measure(1)

		const commitTimes = "SELECT array_agg(pg_xact_commit_timestamp(xmin) ORDER BY n) FROM %s WHERE n >= $1"
		t.observed = query[float64](t, t.lab.admin, `
			SELECT percentile_disc(0.99) WITHIN GROUP (ORDER BY extract(epoch FROM applied - ordered)::float8 * 1000)
			FROM unnest($1::timestamptz[], $2::timestamptz[]) AS times (ordered, applied)`,
			query[[]time.Time](t, f.producing, fmt.Sprintf(commitTimes, "orders"), f.warm),
			query[[]time.Time](t, f.consuming, fmt.Sprintf(commitTimes, "effects"), f.warm))
	}}
}
