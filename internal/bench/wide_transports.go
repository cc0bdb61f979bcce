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
	}
}

var brokerless = pipeline{
	settings: "the relay delivers straight to the consumer", producer: waybillAppend,
	open: func(t *trial, producing, consuming *pgxpool.Pool, topic string) []service {
		c := t.newConsumer(consuming, inbox.Config{})
		handleOnTx(c, topic, insertsRow)
		direct := inbox.NewDirect(c)
		return []service{func(ctx context.Context) error { return c.Run(ctx, direct) }, newRelay(producing, direct)}
	},
}
