package main

import (
	"context"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/integration/servers"
	"github.com/parcelflow/waybill/internal/integration/wiring"
)

// transportCases sends events from commit to effect over each adapter. They are appended 100 to a transaction, so
// that the transport is what limits them.
func transportCases(s sizing) []benchCase {
	over := func(name string, p pipeline, events int) benchCase {
		return benchCase{name: name, about: "commit to effect: " + p.settings, rounds: 1, matches: []match{
			tenfold("", perEvent, events, func(events int) *side {
				w := orders(events)
				return &side{settings: w.String(), run: func(t *trial) { t.startFlow(p, w).measure(100) }}
			}),
		}}
	}
	backlog := orders(s.of(20_000, 6_000))
	return []benchCase{
		over("adapter-membus", waybillOver("in memory", func(*trial, string) (bus.Publisher, bus.Subscriber) {
			b := membus.New()
			return b, b
		}), s.of(8_000, 3_000)),
		over("adapter-kafka", waybillOverKafka, s.of(8_000, 2_000)),
		over("adapter-nats", waybillOver("one NATS server in this process", func(t *trial, topic string) (bus.Publisher, bus.Subscriber) {
			b := t.wired("nats", servers.NATS, wiring.NATS, topic)
			return b.Publisher, b.Subscriber
		}), s.of(3_000, 1_000)),
		over("adapter-rabbitmq", waybillOver("Watermill's adapter on a RabbitMQ quorum queue", func(t *trial, topic string) (bus.Publisher, bus.Subscriber) {
			b := t.wired("rabbitmq", servers.RabbitMQ, wiring.RabbitMQ, topic)
			return b.Publisher, b.Subscriber
		}), s.of(500, 150)),
		over("brokerless", brokerless, s.of(8_000, 3_000)),
		{name: "brokerless-replicas", about: "three replicas apply a backlog with no broker, against one", matches: []match{
			versus("", replicating("3 replicas", 3, backlog), replicating("1 replica", 1, backlog), 0.9),
		}},
	}
}

// replicating times some replicas, each with a relay, a consumer and a pool of its own, as they apply w with no broker.
func replicating(name string, replicas int, w workload) *side {
	return &side{name: name, settings: brokerless.settings + "; " + w.String(), run: func(t *trial) {
		pool := t.backlog(waybillAppend, w)
		t.exec(pool, insertsRow.tables)
		var services []service
		for range replicas {
			own := t.connect(pool.Config().ConnConfig.Database)
			services = append(services, brokerless.open(t, own, own, w.topic)...)
		}
		t.measure(w.events, func() {
			for _, run := range services {
				t.background(run)
			}
			t.until(func() bool { return insertsRow.applied(t, pool) >= w.events })
		})
		insertsRow.verify(t, pool, w.events)
	}}
}

var brokerless = pipeline{
	settings: "the consumer reads the outbox itself", producer: waybillAppend,
	open: func(t *trial, producing, consuming *pgxpool.Pool, topic string) []service {
		c := t.newConsumer(consuming, inbox.Config{})
		handleOnTx(c, topic, insertsRow)
		direct := inbox.NewDirect(c)
		return []service{func(ctx context.Context) error { return c.Run(ctx, direct) }, newRelay(producing, direct)}
	},
}
