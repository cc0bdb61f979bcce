package main

func appendCases(s sizing) []benchCase {
	single, many := newOrders(s.of(8_000, 2_500)), newOrders(s.of(50_000, 15_000))
	one := func(p producer) *side { return appending(p, single, 1) }
	hundred := func(p producer) *side { return appending(p, many, 100) }
	onPgx, onSQL, queued, bulk := one(waybillAppend), one(waybillAppendSQL), one(waybillQueue), hundred(waybillAppend)
	rounds := 5 // these ratios lie close to their targets
	if s.quick {
		rounds = 3
	}
	return []benchCase{
		{name: "append", about: "8 writers each commit an order and its event", rounds: rounds, matches: []match{
			versus("pgx", onPgx, one(watermillPublisher), 0.9),
			versus("pgx", onPgx, one(riverInsert), 1.4),
			versus("database/sql", onSQL, one(watermillPublisherSQL), 0.9),
			versus("database/sql", onSQL, one(riverInsertSQL), 1.4),
		}},
		{name: "queue", about: "the same, with Waybill on a pgx.Batch", rounds: rounds, matches: []match{
			versus("", queued, one(watermillPublisher), 1.4),
			versus("", queued, one(riverInsert), 2),
			versus("", queued, one(orderAlone), 0.95),
		}},
		{name: "append-many", about: "8 writers each commit an order and 100 events of 100 streams", rounds: rounds, matches: []match{
			versus("", bulk, hundred(watermillPublisher), 1),
			versus("", bulk, hundred(riverInsert), 2),
		}},
	}
}

// newOrders starts a stream with every event, which is the most work for Waybill and no more for the peers.
func newOrders(events int) workload { return orders(events).withStreams(events) }

// appending times p as it commits w, perTx events to a transaction. The first tenth warms the connections.
func appending(p producer, w workload, perTx int) *side {
	return &side{name: p.name, settings: p.settings + "; " + w.String(), run: func(t *trial) {
		pool := t.database()
		commit := p.install(t, pool)
		warm := w.events / 10 / perTx * perTx
		t.write(commit, w, 0, warm, perTx)
		t.measure(w.events-warm, func() { t.write(commit, w, warm, w.events, perTx) })
		t.expect("stored events", t.count(pool, p.table), w.events)
		t.expect("stored orders", t.count(pool, "orders"), (w.events+perTx-1)/perTx)
	}}
}
