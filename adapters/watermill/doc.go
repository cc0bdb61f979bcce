// Package watermill connects Waybill to any Watermill Pub/Sub, and to a
// Watermill router.
//
//	publisher, err := watermill.NewPublisher(amqpPublisher, watermill.PublisherConfig{QueuesAreBound: true})
//
//	subscriber, err := watermill.NewSubscriber(func(group string) (message.Subscriber, error) {
//		return amqp.NewSubscriber(configFor(group), logger)
//	}, watermill.SubscriberConfig{})
//
// The first goes to a relay, and the second to a consumer's Run.
//
// # In a router
//
// A service that already runs a router adds its consumer with [Handler]:
//
//	router.AddConsumerHandler("billing", "orders", subscriber, watermill.Handler(consumer.Deliver))
//
// # Settings that lose messages
//
// Several Pub/Subs report success by default for a message that they may drop.
// The adapter refuses these with [ErrUnsafe], and names the cure:
//
//   - GoChannel: without Persistent.
//   - watermill-kafka: acks from fewer than all replicas; a new group that
//     starts at the newest offset.
//   - watermill-amqp: no confirms; transactions; transient messages, exchanges
//     or queues; no requeue; the default marshaler on a quorum queue;
//     [PublisherConfig.QueuesAreBound] left unset; a channel pool, which a
//     lost connection can empty for good.
//
// It cannot see through a decorator, or into a Pub/Sub that is not listed.
//
// # Order and speed
//
// Different keys are published concurrently, and one key's messages one after
// another. The key travels in the metadata: give [PartitionKey] to a Pub/Sub
// that partitions. A batch holds what the Pub/Sub hands over before its first
// acknowledgement, which is one message per partition on Kafka and one message
// on RabbitMQ and SQL. Where the Pub/Sub reorders, the inbox restores order.
//
// # Failures
//
// Watermill's errors have no classes. A network error, a refused login, and a
// publisher that says it is not connected count as [bus.ErrBrokerDown]. Only
// [PublisherConfig.MaxMessageBytes], and headers that do not fit in one of
// RabbitMQ's frames, give [bus.ErrRejected]. Anything else is tried later. To
// classify more, decorate the Watermill publisher and wrap those two errors.
package watermill
