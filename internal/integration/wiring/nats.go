package wiring

import (
	"strings"
	"testing"

	natsgo "github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/adapters/nats"
	"github.com/parcelflow/waybill/internal/pgtest"
)

// NATS connects to JetStream. Each topic gets a stream of its own.
func NATS(t testing.TB, url string) Broker {
	t.Helper()
	broker, err := nats.Connect(url, nats.Config{})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, broker.Close()) })
	return Broker{Publisher: broker, Subscriber: broker, CreateTopic: func(topic string, _ []string) error {
		_, err := JetStream(t, url).CreateOrUpdateStream(t.Context(), jetstream.StreamConfig{
			Name:     strings.ReplaceAll(topic, ".", "_"),
			Subjects: []string{topic},
		})
		return err
	}}
}

// JetStream returns a plain client, for work behind the adapter's back.
func JetStream(t testing.TB, url string) jetstream.JetStream {
	t.Helper()
	conn, err := natsgo.Connect(url)
	require.NoError(t, err)
	t.Cleanup(conn.Close)
	js, err := jetstream.New(conn, jetstream.WithDefaultTimeout(pgtest.Patience))
	require.NoError(t, err)
	return js
}
