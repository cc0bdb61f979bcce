package main

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// relay is one way to move stored events to a broker.
type relay struct {
	name, settings string
	producer       producer
	open           func(*trial, *pgxpool.Pool, *sink) service
	// settled is a cheap query for whether the last event is recorded as published.
	settled string
	// stopToSettle spares the wait for a periodic record, by a shutdown that writes it.
	stopToSettle bool
}

func drainBacklog(s sizing) workload { return orders(s.of(200_000, 30_000)) }

func drainCases(s sizing) []benchCase {
	backlog, forKafka, live := drainBacklog(s), orders(s.of(20_000, 4_000)), orders(s.of(80_000, 25_000))
	ours := draining(waybillRelay, backlog)
	undisturbed := drainingBeside("Waybill without it", "no other transaction", live, nil)
	history := s.of(5_000_000, 200_000)

	return []benchCase{
		{name: "drain", about: "publish a backlog to a sink that drops it", matches: []match{
			versus("", ours, draining(watermillForwarder(forwarderBatch), backlog), 10),
			versus("", ours, draining(riverRelay(riverWorkers), backlog), 10),
			versus("", ours, draining(handRelay(handRelayBatch), backlog), 2),
		}},
		{name: "drain-kafka", about: "publish a backlog to Apache Kafka", matches: []match{
			versus("", draining(waybillToKafka(forKafka.topic), forKafka), draining(forwarderToKafka(forKafka.topic), forKafka), 5),
		}},
		{name: "drain-open-tx", about: "publish a backlog that grew while a transaction stayed open", matches: []match{
			versus("unrelated", drainingBeside("Waybill", "an open transaction has written an order", live, writeUnrelated), undisturbed, 0.9),
			versus("has appended", drainingBeside("Waybill", "an open transaction has appended", live, appendOne), undisturbed, 0.9),
		}},
		{name: "drain-history", about: "publish a backlog from a table that keeps many published events", matches: []match{
			versus(number(float64(history))+" rows", drainingAfter(history, live), drainingBeside("Waybill on an empty table", "no history", live, nil), 0.9),
		}},
	}
}

// peerTuningCases shows that the peers' settings are their best: no ratio should be far below 1.
func peerTuningCases(s sizing) []benchCase {
	c := benchCase{name: "peer-batches", about: "each peer's chosen batch size against others", rounds: 1}
	sweep := func(peer func(int) relay, chosen int, others ...int) {
		sized := func(size int) *side {
			run := draining(peer(size), drainBacklog(s))
			run.name = "batches of " + number(float64(size))
			return run
		}
		best := sized(chosen)
		for _, size := range others {
			c.matches = append(c.matches, versus(peer(size).name, best, sized(size), 0.9))
		}
	}
	sweep(watermillForwarder, forwarderBatch, forwarderBatch/4, forwarderBatch*4)
	sweep(riverRelay, riverWorkers, riverWorkers/4, min(riverWorkers*4, 10_000))
	sweep(handRelay, handRelayBatch, handRelayBatch/4, handRelayBatch*4)
	return []benchCase{c}
}

func draining(r relay, w workload) *side {
	return &side{name: r.name, settings: r.settings + "; " + w.String(), run: func(t *trial) {
		t.drain(r, t.backlog(r.producer, w), w)
	}}
}

// drain times r from its start until the last event of w has arrived, and r has recorded that.
func (t *trial) drain(r relay, pool *pgxpool.Pool, w workload) {
	to := newSink(w)
	run := r.open(t, pool, to)
	t.measure(w.events, func() { t.runUntilDrained(r, run, pool, to) })
	to.verify(t)
}

func (t *trial) runUntilDrained(r relay, run service, pool *pgxpool.Pool, to *sink) {
	stop := t.background(run)
	if t.await(to.full); r.stopToSettle {
		stop()
	}
	t.until(func() bool { return query[bool](t, pool, r.settled) })
}

// drainingBeside stores w after a transaction has begun, and drains it before that ends.
func drainingBeside(name, settings string, w workload, inOpenTx func(*trial, pgx.Tx)) *side {
	return &side{name: name, settings: settings + "; " + w.String(), run: func(t *trial) {
		pool := t.database()
		commit := waybillAppend.install(t, pool)
		if inOpenTx != nil {
			inOpenTx(t, t.openTx(pool, pgx.ReadCommitted))
		}
		t.fill(commit, w)
		t.drain(waybillRelay, pool, w)
	}}
}

// openTx begins a transaction that stays open until the trial ends.
func (t *trial) openTx(pool *pgxpool.Pool, level pgx.TxIsoLevel) pgx.Tx {
	tx := must(pool.BeginTx(t.ctx, pgx.TxOptions{IsoLevel: level}))
	t.cleanup(func() { check(tx.Rollback(context.WithoutCancel(t.ctx))) })
	return tx
}

func writeUnrelated(t *trial, tx pgx.Tx) { must(tx.Exec(t.ctx, insertOrder, -1, "tn-0", "unrelated")) }

func appendOne(t *trial, tx pgx.Tx) {
	must(newWriter().Append(t.ctx, tx, orders(1).withTopic("uncommitted").event(0).draft()))
}

// drainingAfter drains w from an outbox that has published so many events. The runs share it, as it is slow to copy.
func drainingAfter(history int, w workload) *side {
	return &side{name: "Waybill", settings: fmt.Sprintf("%d published events are kept; %s", history, w), run: func(t *trial) {
		pool := t.connect(t.fixture(fmt.Sprint("history of ", history), func(pool *pgxpool.Pool) {
			t.publishHistory(pool, orders(history).withTopic("history"))
		}))
		t.exec(pool, "TRUNCATE orders")
		fresh := w.withTopic(t.lab.newName())
		t.fill(waybillAppend.open(t, pool), fresh)
		t.drain(waybillRelay, pool, fresh)
		t.expect("events lost from the history", max(0, history+w.events-t.count(pool, eventsTable)), 0)
	}}
}

// publishHistory leaves an outbox that has published all of w.
func (t *trial) publishHistory(pool *pgxpool.Pool, w workload) {
	t.fill(waybillAppend.install(t, pool), w)
	to := newSink(w)
	t.runUntilDrained(waybillRelay, newRelay(pool, to), pool, to)
}

func waybillToKafka(topic string) relay {
	r := waybillRelay
	r.settings += "; " + kafkaSettings
	r.open = func(t *trial, pool *pgxpool.Pool, to *sink) service {
		t.expectKafkaToStore(topic, len(to.seen))
		return newRelay(pool, tee{t.kafkaBus(), to})
	}
	return r
}

func forwarderToKafka(topic string) relay {
	r := watermillForwarder(forwarderBatch)
	r.settings += "; " + saramaSettings + "; " + kafkaSettings
	r.open = func(t *trial, pool *pgxpool.Pool, to *sink) service {
		t.expectKafkaToStore(topic, len(to.seen))
		return newForwarder(pool, forwarderBatch, watermillTee{t.watermillKafkaPublisher(), to})
	}
	return r
}
