// Package outbox stores events in the transaction that makes a business
// change, and publishes them once it has committed.
//
//	err = outbox.Migrate(ctx, pool, outbox.DefaultSchema)
//	writer, err := outbox.NewWriter(outbox.WriterConfig{Source: "order-service"})
//	stored, err := writer.Append(ctx, tx, OrderAccepted.New(key, data))
//
//	relay, err := outbox.NewRelay(pool, publisher, outbox.RelayConfig{})
//	err = relay.Run(ctx) // in every replica
//
// # What is guaranteed
//
// An event exists if and only if its transaction commits. It is published at
// least once, and the first copies of a stream's events reach the broker in
// sequence order. A crash can repeat a publish, which package inbox absorbs.
// A slow or abandoned transaction delays no other stream. Across a failover,
// only synchronous replication keeps a published event from being lost at its
// source: the relay then publishes nothing that the standby lacks.
//
// # Appending
//
// [Writer.Append] takes a pgx transaction, [Writer.AppendSQL] one of
// database/sql, and [Writer.Queue] a batch, which saves round trips. Each sends
// one statement for any number of events.
//
// An append locks its streams until the transaction ends, so append late. An
// [envelope.Draft] can name its event ID, to make a retry safe
// ([ErrDuplicateEvent]), or its sequence, for optimistic concurrency
// ([SequenceError]), or go without a sequence and a lock.
//
// # When publishing fails
//
// The publisher's error decides what happens:
//
//   - [bus.ErrBrokerDown]: the relay backs off, and the events stay pending.
//   - [bus.ErrRejected]: the event becomes a dead letter, until an operator
//     replays, repairs or waives it through a [deadletter.Registry].
//   - Any other: the event is retried with backoff, for as long as it takes.
//
// In the last two cases the later events of its stream wait behind it, and all
// other streams go on.
//
// # Operating
//
// [Admin] shows the backlog and each event's evidence, republishes, and prunes.
// [Observe] exports the backlog as gauges. [Relay.Ready] and [Relay.Healthy]
// are for probes. A relay also records the counters waybill.outbox.published,
// .publish.failures, .quarantined, .interruptions and .pruned, and the
// histograms .publish.lag and .publish.duration.
//
// The active relay deletes events a [RelayConfig.ReplayWindow] after it
// published them, and first hands them to [RelayConfig.Archive] if there is
// one. Where change data capture reads the table and no relay runs, schedule
// [Admin.Prune] with [PruneRequest.ByAgeAlone].
//
// "waybill migrate --grants" prints the few rights that a role needs at run
// time. [WriteMigrations] exports the schema for other tools.
// Nothing keeps session state, so PgBouncer in transaction mode works.
//
// # Testing
//
// Package [github.com/parcelflow/waybill/waybilltest] asserts on what your code
// appended, and carries it to consumers with no broker. [Relay.Drain] publishes
// what is there and returns, so a test with package membus needs no goroutine
// and no sleep.
package outbox
