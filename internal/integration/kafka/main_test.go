// Package kafka_test runs the Kafka adapter against one Apache Kafka broker.
// Tests that stop the broker are not parallel, so they run before the others.
package kafka_test

import (
	"context"
	"crypto/rand"
	"log"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/parcelflow/waybill/adapters/kafka"
	"github.com/parcelflow/waybill/internal/integration/servers"
	"github.com/parcelflow/waybill/internal/kafkatest"
)

var broker *servers.Kafka

func TestMain(m *testing.M) {
	var err error
	if broker, err = servers.StartKafka(context.Background(), servers.KafkaConfig{Secure: true}); err != nil {
		log.Fatal(err)
	}
	code := m.Run()
	if err := broker.Close(); err != nil {
		log.Fatal(err)
	}
	if err := goleak.Find(); code == 0 && err != nil {
		log.Fatal(err)
	}
	os.Exit(code)
}

func connect(t *testing.T) *kafka.Bus {
	return kafkatest.Connect(t, kafka.Config{Brokers: []string{broker.Addr()}})
}

// newTopic returns the name of a new topic, which also serves as a new group.
func newTopic(t *testing.T, partitions int, settings map[string]string) string {
	t.Helper()
	topic := rand.Text()
	require.NoError(t, broker.CreateTopic(t.Context(), topic, partitions, settings))
	return topic
}
