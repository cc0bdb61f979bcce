package main

import (
	"context"
	"fmt"
	"os"
	"testing"
	"time"

	kafkago "github.com/segmentio/kafka-go"

	"github.com/parcelflow/waybill/adapters/kafka"
	"github.com/parcelflow/waybill/internal/integration/servers"
	"github.com/parcelflow/waybill/internal/integration/wiring"
)

// partitions lets Watermill, which takes one message at a time from each, keep as many workers busy as Waybill has.
const partitions = workers

var kafkaSettings = fmt.Sprintf("one Apache Kafka node, %d partitions", partitions)

func (t *trial) kafkaBrokers() []string {
	if t.lab.kafka == nil {
		t.lab.kafka = must(servers.StartKafka(t.ctx, servers.KafkaConfig{FullSpeed: true}))
		t.lab.closers = append(t.lab.closers, t.lab.kafka.Close)
		t.warmKafka()
	}
	return []string{t.lab.kafka.Addr()}
}

// warmKafka has Java compile the broker's path for writes. A cold one slows most the side that sends singly.
func (t *trial) warmKafka() {
	w := orders(1).withTopic("warm-up")
	t.createKafkaTopic(w.topic)
	publisher, messages := t.kafkaBus(), w.messages()
	for started := time.Now(); time.Since(started) < 4*time.Second; {
		check(publisher.Publish(t.ctx, messages)[0].Err)
	}
}

func (t *trial) createKafkaTopic(topic string) {
	if t.kafkaBrokers(); !t.lab.topics[topic] {
		check(t.lab.kafka.CreateTopic(t.ctx, topic, partitions, nil))
		t.until(func() bool { return attempt(func() { t.kafkaRecords(topic) }) == nil }) // leaders take a moment
		t.lab.topics[topic] = true
	}
}

func (t *trial) kafkaRecords(topic string) (total int) {
	for partition := range partitions {
		conn := must(kafkago.DialLeader(t.ctx, "tcp", t.lab.kafka.Addr(), topic, partition))
		defer conn.Close()
		total += int(must(conn.ReadLastOffset()))
	}
	return total
}

// expectKafkaToStore asks the broker itself, when the trial ends, whether a topic has grown by so many records.
func (t *trial) expectKafkaToStore(topic string, records int) {
	t.createKafkaTopic(topic)
	before := t.kafkaRecords(topic)
	t.cleanup(func() { t.expect("records in Kafka", t.kafkaRecords(topic)-before, records) })
}

func (t *trial) kafkaBus() *kafka.Bus {
	b := must(kafka.New(kafka.Config{Brokers: t.kafkaBrokers()}))
	t.cleanup(func() { check(b.Close()) })
	return b
}

// wired connects to a server, which it starts on first use, and creates a topic there.
func (t *trial) wired(name string, start func(testing.TB) string, connect func(testing.TB, string) wiring.Broker, topic string) wiring.Broker {
	if t.lab.brokers[name] == "" {
		t.lab.brokers[name] = start(asTest{ctx: t.ctx, cleanup: func(f func()) {
			t.lab.closers = append(t.lab.closers, func() error { return attempt(f) })
		}})
	}
	broker := connect(asTest{ctx: t.ctx, cleanup: t.cleanup}, t.lab.brokers[name])
	check(broker.CreateTopic(topic, []string{consumerName}))
	return broker
}

// asTest is as much of a test as the integration tests' helpers need.
type asTest struct {
	testing.TB
	ctx     context.Context
	cleanup func(func())
}

func (asTest) Helper()                           {}
func (asTest) Name() string                      { return "bench" }
func (asTest) Errorf(format string, args ...any) { check(fmt.Errorf(format, args...)) }
func (t asTest) Context() context.Context        { return t.ctx }
func (t asTest) Cleanup(f func())                { t.cleanup(f) }

func (t asTest) TempDir() string {
	dir := must(os.MkdirTemp("", "waybill-bench-"))
	t.cleanup(func() { check(os.RemoveAll(dir)) })
	return dir
}
