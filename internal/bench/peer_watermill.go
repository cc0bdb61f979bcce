package main

import (
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"strconv"
	"time"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill"
	wmkafka "github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	wmsql "github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/components/forwarder"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/envelope"
)

const (
	// forwarderBatch is the fastest that the case peer-batches found.
	forwarderBatch = 100_000
	forwarderPoll  = 10 * time.Millisecond
	forwarderTopic = "outbox"

	watermillTable  = "watermill_" + forwarderTopic
	watermillSchema = "DefaultPostgreSQLSchema with BYTEA payloads"
	saramaSettings  = "Sarama with acks from all replicas and keyed partitions"
)

func watermillAdapter(batch int) wmsql.DefaultPostgreSQLSchema {
	return wmsql.DefaultPostgreSQLSchema{SubscribeBatchSize: batch, GeneratePayloadType: func(string) string { return "BYTEA" }}
}

var (
	watermillPublisher    = watermillOnPgx("", false)
	watermillEnveloping   = watermillOnPgx(", in the forwarder's envelope", true)
	watermillPublisherSQL = producer{
		name: "Watermill", settings: watermillSchema + ", on a *sql.Tx", table: watermillTable, migrate: migrateWatermill,
		open: func(t *trial, pool *pgxpool.Pool) commitFunc {
			return inSQLTx(t.sqlDB(pool), func(_ context.Context, tx *sql.Tx, events []event) error {
				return watermillPublish(wmsql.TxFromStdSQL(tx), events, false)
			})
		},
	}
)

func watermillOnPgx(note string, enveloped bool) producer {
	return producer{
		name: "Watermill", settings: watermillSchema + ", on a pgx.Tx" + note, table: watermillTable, migrate: migrateWatermill,
		open: func(_ *trial, pool *pgxpool.Pool) commitFunc {
			return inPgxTx(pool, func(_ context.Context, tx pgx.Tx, events []event) error {
				return watermillPublish(wmsql.TxFromPgx(tx), events, enveloped)
			})
		},
	}
}

func migrateWatermill(t *trial, pool *pgxpool.Pool) {
	check(watermillSubscriber(pool, 0).SubscribeInitialize(forwarderTopic))
}

// watermillPublish makes a publisher for the transaction, as Watermill's guide to the outbox does.
func watermillPublish(tx wmsql.Tx, events []event, enveloped bool) error {
	publisher, err := wmsql.NewPublisher(tx, wmsql.PublisherConfig{SchemaAdapter: watermillAdapter(0)}, nil)
	if err != nil {
		return err
	}
	messages := convert(events, func(e event) *message.Message {
		m := message.NewMessage(watermill.NewUUID(), e.json())
		m.Metadata = e.metadata()
		if enveloped { // the forwarder adds nothing, and every relay hands over the same attributes
			m.Metadata["specversion"], m.Metadata["appended"] = "1.0", m.Metadata["time"]
		}
		return m
	})
	if enveloped {
		return forwarder.NewPublisher(publisher, forwarder.PublisherConfig{ForwarderTopic: forwarderTopic}).Publish(events[0].topic, messages...)
	}
	return publisher.Publish(forwarderTopic, messages...)
}

func (e event) json() []byte {
	encoded, _ := json.Marshal(e.data) // a number and a string cannot fail
	return encoded
}

func watermillSubscriber(pool *pgxpool.Pool, batch int) *wmsql.Subscriber {
	return must(wmsql.NewSubscriber(wmsql.BeginnerFromPgx(pool), wmsql.SubscriberConfig{
		SchemaAdapter:  watermillAdapter(batch),
		OffsetsAdapter: wmsql.DefaultPostgreSQLOffsetsAdapter{},
		PollInterval:   forwarderPoll,
		AckDeadline:    new(time.Duration), // saves a timer for each message
	}, nil))
}

func newForwarder(pool *pgxpool.Pool, batch int, to message.Publisher) service {
	config := forwarder.Config{ForwarderTopic: forwarderTopic}
	return must(forwarder.NewForwarder(watermillSubscriber(pool, batch), to, watermill.NopLogger{}, config)).Run
}

func watermillForwarder(batch int) relay {
	return relay{
		name:     "Watermill's forwarder",
		settings: fmt.Sprintf("%s, batches of %d, polling every %v, no ack deadline", watermillSchema, batch, forwarderPoll),
		producer: watermillEnveloping,
		open: func(_ *trial, pool *pgxpool.Pool, to *sink) service {
			return newForwarder(pool, batch, watermillTee{accepted: to})
		},
		settled: `SELECT (transaction_id, "offset") = (SELECT last_processed_transaction_id, offset_acked FROM watermill_offsets_` +
			forwarderTopic + `) FROM ` + watermillTable + ` ORDER BY transaction_id DESC, "offset" DESC LIMIT 1`,
	}
}

// watermillTee passes messages to a publisher, if it has one, and then to a sink.
type watermillTee struct {
	next     message.Publisher
	accepted *sink
}

func (p watermillTee) Publish(topic string, messages ...*message.Message) error {
	if p.next != nil {
		if err := p.next.Publish(topic, messages...); err != nil {
			return err
		}
	}
	for _, m := range messages {
		p.accepted.take(numberOf(m.Payload))
	}
	return nil
}

func (watermillTee) Close() error { return nil }

var watermillMarshaler = wmkafka.NewWithPartitioningMarshaler(func(_ string, m *message.Message) (string, error) {
	return m.Metadata["tenant"] + "/" + m.Metadata["aggregate"], nil
})

func (t *trial) watermillKafkaPublisher() message.Publisher {
	config := wmkafka.DefaultSaramaSyncPublisherConfig()
	config.Version = sarama.V3_6_0_0
	config.Producer.RequiredAcks = sarama.WaitForAll
	publisher := must(wmkafka.NewPublisher(wmkafka.PublisherConfig{
		Brokers: t.kafkaBrokers(), Marshaler: watermillMarshaler, OverwriteSaramaConfig: config,
	}, nil))
	t.cleanup(func() { check(publisher.Close()) })
	return publisher
}

// watermillRouter feeds a Kafka topic to the hand-written inbox, one message at a time from each partition.
func (t *trial) watermillRouter(topic string, inbox handInbox) service {
	config := wmkafka.DefaultSaramaSubscriberConfig()
	config.Version = sarama.V3_6_0_0
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	subscriber := must(wmkafka.NewSubscriber(wmkafka.SubscriberConfig{
		Brokers: t.kafkaBrokers(), Unmarshaler: watermillMarshaler, OverwriteSaramaConfig: config, ConsumerGroup: topic,
	}, nil))
	router := must(message.NewRouter(message.RouterConfig{}, nil))
	router.AddConsumerHandler(consumerName, topic, subscriber, func(m *message.Message) error {
		sequence, err := strconv.ParseInt(m.Metadata["sequence"], 10, 64)
		if err != nil {
			return err
		}
		return inbox.receive(m.Context(), envelope.Event{
			Data: m.Payload, EventID: m.UUID, TenantID: m.Metadata["tenant"], AggregateID: m.Metadata["aggregate"], AggregateSequence: sequence,
		})
	})
	return router.Run
}
