// Package wiring connects the adapters to real brokers with the settings that docs/brokers.md recommends.
//
//	broker := wiring.RabbitMQ(t, servers.RabbitMQ(t)) // or wiring.NATS(t, servers.NATS(t))
//	err := broker.CreateTopic("orders", []string{"fulfillment-v1"})
package wiring

import (
	"fmt"
	"net/url"
	"testing"

	"github.com/Shopify/toxiproxy/v2"
	"github.com/rs/zerolog"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/internal/integration/servers"
)

// MaxMessageBytes is the size limit of every broker here.
const MaxMessageBytes = 1 << 20

// Broker is an adapter that is closed when its test ends.
type Broker struct {
	Publisher  bus.Publisher
	Subscriber bus.Subscriber
	// CreateTopic must be told every group that will read the topic.
	CreateTopic func(topic string, groups []string) error
}

// Proxy returns a URL that reaches the same server through a loopback proxy, and a function that cuts the proxy.
func Proxy(t testing.TB, serverURL string) (proxyURL string, interrupt func() (resume func())) {
	t.Helper()
	u, err := url.Parse(serverURL)
	require.NoError(t, err)
	port, err := servers.FreePort()
	require.NoError(t, err)
	upstream := u.Host
	u.Host = fmt.Sprint("127.0.0.1:", port)

	proxy := toxiproxy.NewProxy(toxiproxy.NewServer(toxiproxy.NewMetricsContainer(nil), zerolog.Nop()), "broker", u.Host, upstream)
	require.NoError(t, proxy.Start())
	t.Cleanup(proxy.Stop)
	return u.String(), func() func() {
		proxy.Stop()
		return func() { require.NoError(t, proxy.Start()) }
	}
}

// WithWrongPassword returns a URL whose login the server refuses.
func WithWrongPassword(t testing.TB, serverURL string) string {
	t.Helper()
	u, err := url.Parse(serverURL)
	require.NoError(t, err)
	u.User = url.UserPassword(u.User.Username(), "wrong")
	return u.String()
}
