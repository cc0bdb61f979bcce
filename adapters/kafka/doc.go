// Package kafka connects Waybill to Apache Kafka, through segmentio/kafka-go.
//
// One [Bus] is both the relay's publisher and the consumer's subscriber:
//
//	broker, err := kafka.New(kafka.Config{Brokers: []string{"kafka-1:9092", "kafka-2:9092"}})
//	defer broker.Close()
//
//	relay, err := outbox.NewRelay(pool, broker, outbox.RelayConfig{})
//	err = consumer.Run(ctx, broker)
//
// [New] does not connect, so a service starts while Kafka is down.
//
// # Topics
//
// Create them yourself; a missing topic is waited for. A message is accepted
// once all in-sync replicas have it, which may be a single one unless the topic
// says otherwise. For production, give it a replication factor of 3 and
// min.insync.replicas=2, and keep its records for longer than a consumer can
// be away.
//
// A key goes to the partition that the Java client picks for it. Partitions
// can be added while everything runs: publishers notice within 5 s, and
// subscribers within 1 s. Keys then move, so a stream's new messages can pass
// its old ones, and the inbox holds them until the gap closes.
//
// Compacted topics can be read, and a tombstone arrives with a nil Body. But
// compaction keeps only the newest event of each aggregate, so a consumer that
// needs every event in order should have cleanup.policy=delete.
//
// # TLS and login
//
// [Config.TLS] and [Config.SASL] apply to every connection:
//
//	login, err := scram.Mechanism(scram.SHA512, "order-service", password)
//	broker, err := kafka.New(kafka.Config{
//		Brokers: []string{"kafka-1:9093"},
//		TLS:     &tls.Config{RootCAs: roots}, // add Certificates for mutual TLS
//		SASL:    login,                       // or plain.Mechanism{Username: ..., Password: ...}
//	})
//
// The mechanisms are in github.com/segmentio/kafka-go/sasl. A publisher needs
// the Write permission on its topics. A subscriber needs Read on its topics and
// on its group.
//
// # Publishing
//
// Key, headers and body become the record's, unchanged. Message.ID is not sent,
// as Kafka has no use for it. The broker message ID is topic/partition/offset,
// such as "orders/3/1041". Nothing waits for a batch to fill. Topics and brokers
// are written concurrently, and each partition one batch after another.
//
// A request that got no answer may have been stored, so a retry can store a
// second copy. First copies stay in order, and the inbox drops the others.
//
// What a failure gives:
//
//   - No broker answers, or the login or a certificate is refused:
//     [bus.ErrBrokerDown].
//   - The message is too large for its topic, is refused as invalid, or its topic's
//     name is illegal: [bus.ErrRejected], and [bus.ErrNotAttempted] for the later
//     messages of its key. The rest of the batch passes.
//   - The topic is missing or forbidden, has too few replicas, or hangs: an error
//     that names it and means "try later". Other topics pass.
//   - A leader moves: the call follows it for about 2 s, and then says "try later".
//
// A topic that hangs at a broker holds up one call for [Config.Timeout]. For
// three times as long after that, calls that also carry other messages fail its
// share at once. Calls that carry nothing else still try it, and a success ends
// the pause.
//
// # Subscribing
//
// The subscription's Group is a Kafka consumer group. A new group starts at the
// oldest record. Do not share a group with another client library.
//
// The handler gets one batch at a time, with whatever has arrived from all the
// member's partitions. Meanwhile the next batch is fetched, until 2 MiB are
// waiting; each broker's last reply comes on top. Offsets of handled messages
// are committed every 100 ms, before a rebalance and on shutdown. After a
// handler's error, its messages come again with a growing pause. A rebalance
// waits [Config.SessionTimeout] for the batch in hand, and then gives its
// partitions to another member, which gets that batch again.
//
// Only committed records are delivered. Those of aborted transactions never
// are, and an open transaction holds up its partition until it ends.
//
// Subscribe rides out outages, leader changes and missing topics, and reports
// them to [Config.Logger]. It returns an error when its login, a certificate or
// a permission is refused three times in a row. If the group's offset has
// expired, it logs an error and goes on from the oldest record, and the inbox
// shows what was missed as sequence gaps. A batch that it cannot read (corrupt,
// over 64 MiB, or in the format of before Kafka 0.11) is logged and never skipped.
package kafka
