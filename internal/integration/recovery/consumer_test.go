package recovery_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/parcelflow/waybill/adapters/kafka"
	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/devserver/devkafka"
	"github.com/parcelflow/waybill/internal/integration/rig"
	"github.com/parcelflow/waybill/internal/integration/servers"
	"github.com/parcelflow/waybill/internal/kafkatest"
	"github.com/parcelflow/waybill/internal/pgtest"
)

func TestF50_RestoredConsumerShowsGapsUntilARepublish(t *testing.T) {
	t.Parallel()
	cluster, broker := servers.NewCluster(t, nil), membus.New()
	producer, old := rig.New(t, pgtest.Database(t)), rig.New(t, cluster.DSN())
	producer.RunRelay(broker)
	stop := old.RunConsumer(broker, inbox.Config{})
	producer.Append("a1", "b1")
	old.AwaitEffects("a1", "b1")
	restored := rig.Open(t, cluster.NewClone(t).DSN())
	producer.Append("a2", "b2", "c1")
	unsequenced := rig.Note("u", "")
	unsequenced.Unsequenced = true
	require.NoError(t, producer.Store(unsequenced))
	old.AwaitEffects(producer.Events()...)
	old.AwaitOutcomes(broker)
	stop()

	restored.RunConsumer(broker, inbox.Config{})
	producer.Append("a3")
	// Only a stream that goes on shows a gap. Reconciling finds the quiet ones, and nothing finds u.
	restored.AwaitLetters("a3 SEQUENCE_GAP")
	restored.AwaitEffects("a1", "b1")
	assert.Equal(t, map[string]int64{"a": 2, "b": 1, "c": 1}, reconcile(t, producer, restored))

	producer.Republish()
	restored.AwaitEffects("a1", "a2", "a3", "b1", "b2", "c1", "u")
	restored.AwaitLetters()
	assert.Empty(t, reconcile(t, producer, restored))
}

func TestF50_NewConsumerAfterTheBrokerDroppedTheStart(t *testing.T) {
	t.Parallel()
	cluster, err := devkafka.Start(devkafka.Config{Topics: []string{rig.Topic}, Partitions: 1})
	require.NoError(t, err)
	t.Cleanup(cluster.Close)
	broker := kafkatest.Connect(t, kafka.Config{Brokers: cluster.ListenAddrs()})
	producer, consumer := rig.New(t, pgtest.Database(t)), rig.New(t, pgtest.Database(t))
	producer.Append("a1", "b1", "c1")
	producer.Publish(broker)
	producer.Append("a2", "b2")
	producer.Publish(broker)
	expire := kmsg.DeleteRecordsRequest{Topics: []kmsg.DeleteRecordsRequestTopic{
		{Topic: rig.Topic, Partitions: []kmsg.DeleteRecordsRequestTopicPartition{{Offset: 3}}},
	}}
	_, err = expire.RequestWith(t.Context(), kafkatest.Peer(t, cluster.ListenAddrs()))
	require.NoError(t, err)

	consumer.RunConsumer(broker, inbox.Config{})
	consumer.AwaitLetters("a2 SEQUENCE_GAP", "b2 SEQUENCE_GAP")
	assert.Equal(t, map[string]int64{"a": 2, "b": 2, "c": 1}, reconcile(t, producer, consumer))

	consumer.Move("b", 1) // gives b1 up
	consumer.AwaitEffects("b2")
	producer.RunRelay(broker)
	producer.Republish()
	consumer.AwaitEffects("a1", "a2", "b2", "c1")
	consumer.AwaitLetters()
	assert.Empty(t, reconcile(t, producer, consumer))
}

func TestConsumerFailsOverToAStandbyThatLacksCommits(t *testing.T) {
	t.Parallel()
	producer, consumer, broker := rig.New(t, pgtest.Database(t)), newPair(t), membus.New()
	producer.RunRelay(broker)
	consumer.RunConsumer(broker, inbox.Config{})
	producer.Append("a1", "b1")
	consumer.AwaitEffects("a1", "b1")
	consumer.fallBehind()
	producer.Append("a2", "b2")
	consumer.AwaitEffects("a1", "a2", "b1", "b2")
	consumer.AwaitOutcomes(broker)

	consumer.failOver()
	producer.Append("a3")
	consumer.AwaitLetters("a3 SEQUENCE_GAP")
	assert.Equal(t, map[string]int64{"a": 2, "b": 1}, reconcile(t, producer, consumer.Service))
	producer.Republish()
	consumer.AwaitEffects("a1", "a2", "a3", "b1", "b2")
	consumer.AwaitLetters()
}
