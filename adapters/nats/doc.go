// Package nats connects Waybill to NATS JetStream, server 2.11 or newer.
//
//	broker, err := nats.Connect("nats://nats.internal:4222", nats.Config{})
//	defer broker.Close()
//
// The [Bus] goes to a relay as its publisher, and to a consumer's Run.
//
// # Streams
//
// A topic is a subject. Create a stream that captures it, with file storage
// and the limits retention policy, which are JetStream's defaults:
//
//	nats stream add ORDERS --subjects orders --replicas 3 --defaults
//
// Until then the topic's events wait and other topics flow. The same holds for
// a stream that would acknowledge a message and not keep it: one in memory, or
// with interest retention. The server flushes to disk only every two minutes,
// so run three replicas or set sync_interval to always.
//
// # Publishing
//
// [bus.Message.ID] is the deduplication ID, so a retry within the stream's
// duplicate window is stored once. IDs must differ across all of a stream's
// subjects. Different keys are published concurrently, and one key's messages
// one after another. A broker message ID is stream and sequence: "ORDERS/42".
//
// The key travels in the header Waybill-Key. A header that NATS would alter or
// act on, such as one with a line break, travels URL-encoded inside
// Waybill-Escaped. All others are sent as they are.
//
// # Subscribing
//
// The adapter keeps one durable consumer per group and topic. JetStream has no
// partitions, so one member of the group reads a topic, in order and in
// batches, and the others stand by. One of them takes over at once when that
// member stops, and after [Config.AckWait] when it crashes. It then handles
// nothing until the messages left unacknowledged have come back.
//
// The member that reads holds up to twice [Config.MaxBatch] messages of each
// topic in memory, whatever their size. By default that is 1 GB when a backlog
// has events of 500 kB.
//
// # Permissions
//
// Besides its topics and its inbox, a publisher needs $JS.API.STREAM.NAMES and
// $JS.API.STREAM.INFO.<stream>. A subscriber also needs $JS.API.CONSUMER.> and
// $JS.ACK.>.
package nats
