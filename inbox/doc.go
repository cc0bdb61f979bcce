// Package inbox applies each event once, in its stream's order, in the
// transaction that records that it did.
//
//	err = inbox.Migrate(ctx, pool, inbox.DefaultSchema)
//	consumer, err := inbox.NewConsumer(pool, inbox.Config{Name: "fulfillment-v1"})
//	inbox.Handle(consumer, OrderAccepted, func(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[OrderAcceptedV1]) error {
//		_, err := tx.Exec(ctx, `INSERT INTO jobs (order_id) VALUES ($1)`, e.AggregateID)
//		return err
//	})
//	err = consumer.Run(ctx, subscriber) // in every replica
//
// # What is guaranteed
//
// A handler's writes, the event's receipt and its stream's position commit
// together. So a repeat is a duplicate, and an event that comes early waits for
// its turn. One that cannot be applied is parked in the same database, and
// holds up only its own stream.
//
// A message is acknowledged only once its outcome has committed, or it is stored
// in the consumer's backlog. That is where a slow stream's events and a
// tenant's burst go, so that they keep no others waiting.
//
// [Config.Name] is the consumer's identity. Under a new name it has no
// receipts, and applies again all that the broker still has.
//
// # Handlers
//
// [Handle] gives a handler a pgx transaction, [HandleSQL] one of database/sql,
// and [HandleQueued] a batch, which is the fastest. Each event has its own
// transaction, unless [Config.MaxBatch] says otherwise. A handler may run more
// than once, though it commits once. So a call to the outside belongs in
// [HandleExternal], which gives an idempotency key and no transaction.
//
// [Upcast] lets one version's handler take another, and [Ignore] names the
// types to drop. Any other event is quarantined until a replica that knows it
// is deployed.
//
// # When a handler fails
//
// Its writes are rolled back, and its error decides what happens:
//
//   - Any error, a panic or a timeout: the event is retried by [Config.Retry],
//     and then becomes a dead letter. [RetryAfter] chooses the wait.
//   - [Transient], a deadlock or a database outage: it is retried for as long as
//     it takes.
//   - [Permanent]: it becomes a dead letter at once.
//   - [Reject]: the refusal is recorded, and the stream goes on.
//
// In all but the last case the later events of its stream wait behind it. An
// operator replays, repairs or waives a dead letter through a
// [deadletter.Registry].
//
// # Without a broker
//
// With [NewDirect], consumers read an outbox themselves.
// [Consumer.Apply] takes messages from anywhere, such as a webhook, and returns
// an [Outcome] for each.
//
// # Operating
//
// [Admin] shows consumers, backlogs, receipts and positions, pauses a consumer
// or a tenant, and moves a position. [Observe] exports their state as gauges.
// [Consumer.Ready] and [Consumer.Healthy] are for probes. A consumer also
// records the counter waybill.inbox.events and the histogram waybill.inbox.lag.
//
// [Consumer.Run] prunes by [Config.Retention]. [Migrations] exports the schema
// for other tools. Nothing keeps session state, so PgBouncer in transaction
// mode works.
//
// # Testing
//
// [Consumer.Apply] and [Consumer.Drain] do their work and return, so a test
// needs no goroutine and no sleep. Package waybilltest builds on them.
package inbox
