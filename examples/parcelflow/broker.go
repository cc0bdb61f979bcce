package main

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"

	kafkago "github.com/segmentio/kafka-go"

	"github.com/parcelflow/waybill/adapters/kafka"
	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/examples/parcelflow/app"
	"github.com/parcelflow/waybill/examples/parcelflow/events"
	"github.com/parcelflow/waybill/internal/devserver/devkafka"
)

func (s *stage) createTopics(ctx context.Context) error {
	addrs, origin := strings.Fields(strings.ReplaceAll(s.kafka, ",", " ")), "your own Kafka at "+s.kafka
	if s.kafka == "" {
		cluster, err := devkafka.Start(devkafka.Config{})
		if err != nil {
			return err
		}
		s.onClose(func(context.Context) error { cluster.Close(); return nil })
		addrs, origin = cluster.ListenAddrs(), "kfake, in this process: it speaks Kafka's protocol, and is not Apache Kafka"
	}
	broker, err := kafka.New(kafka.Config{Brokers: addrs})
	if err != nil {
		return err
	}
	s.onClose(func(context.Context) error { return broker.Close() })
	s.broker = &demoBroker{kafka: broker, prefix: s.prefix}

	transport := &kafkago.Transport{}
	s.onClose(func(context.Context) error { transport.CloseIdleConnections(); return nil })
	admin := &kafkago.Client{Addr: kafkago.TCP(addrs...), Transport: transport, Timeout: s.patience}
	// CreateTopics would say only that no broker is available.
	if _, err := admin.Metadata(ctx, &kafkago.MetadataRequest{}); err != nil {
		return fmt.Errorf("no broker answers at %s: %w", strings.Join(addrs, ", "), err)
	}
	for topic, groups := range app.Topics() {
		topic = s.prefix + topic
		created, err := admin.CreateTopics(context.WithoutCancel(ctx), &kafkago.CreateTopicsRequest{
			Topics: []kafkago.TopicConfig{{Topic: topic, NumPartitions: 4, ReplicationFactor: -1}},
		})
		if err != nil {
			return err
		}
		if err := created.Errors[topic]; err != nil {
			return err
		}
		s.onClose(func(ctx context.Context) error {
			for _, group := range groups {
				// A group may never have formed. If it did, it expires once its topic has gone.
				_, _ = admin.DeleteGroups(ctx, &kafkago.DeleteGroupsRequest{GroupIDs: []string{s.prefix + group}})
			}
			deleted, err := admin.DeleteTopics(ctx, &kafkago.DeleteTopicsRequest{Topics: []string{topic}})
			if err != nil {
				return err
			}
			return deleted.Errors[topic]
		})
	}
	s.field("Broker", "%s", origin)
	return nil
}

// demoBroker gives a run its own topics and groups, and loses or mislabels orders when told to.
// A service would use kafka.Bus as it is.
type demoBroker struct {
	kafka  *kafka.Bus
	prefix string

	losing, mislabelling atomic.Bool
}

func (b *demoBroker) Publish(ctx context.Context, messages []bus.Message) []bus.Result {
	if b.losing.Load() && messages[0].Topic == events.Orders {
		return make([]bus.Result, len(messages))
	}
	own := retopic(messages, func(topic string) string { return b.prefix + topic })
	if b.mislabelling.Load() && messages[0].Topic == events.Orders {
		for i := range own {
			own[i].Headers = maps.Clone(own[i].Headers)
			own[i].Headers["ce_eventversion"] = "2"
		}
	}
	return b.kafka.Publish(ctx, own)
}

func (b *demoBroker) Subscribe(ctx context.Context, sub bus.Subscription, handle func(context.Context, []bus.Message) error) error {
	own := bus.Subscription{Group: b.prefix + sub.Group}
	for _, topic := range sub.Topics {
		own.Topics = append(own.Topics, b.prefix+topic)
	}
	return b.kafka.Subscribe(ctx, own, func(ctx context.Context, messages []bus.Message) error {
		return handle(ctx, retopic(messages, func(topic string) string { return strings.TrimPrefix(topic, b.prefix) }))
	})
}

func retopic(messages []bus.Message, rename func(string) string) []bus.Message {
	messages = slices.Clone(messages)
	for i := range messages {
		messages[i].Topic = rename(messages[i].Topic)
	}
	return messages
}
