// Package parcelflow_test runs ParcelFlow on real brokers.
package parcelflow_test

import (
	"context"
	"fmt"
	"net/http/httptest"
	"os/exec"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/examples/parcelflow/app"
	"github.com/parcelflow/waybill/examples/parcelflow/notification"
	"github.com/parcelflow/waybill/examples/parcelflow/order"
	"github.com/parcelflow/waybill/internal/integration/servers"
	"github.com/parcelflow/waybill/internal/integration/wiring"
	"github.com/parcelflow/waybill/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func TestDemoRunsTwiceOnOneApacheKafka(t *testing.T) {
	t.Parallel()
	broker := servers.NewKafka(t, servers.KafkaConfig{})
	for range 2 {
		output, err := exec.CommandContext(t.Context(), "go", "run", "-C", "../../..", "./examples/parcelflow",
			"-kafka", broker.Addr(), "-postgres", pgtest.DSN()).CombinedOutput()
		require.NoError(t, err, "%s", output)
		assert.Contains(t, string(output), "your own Kafka at "+broker.Addr())
	}
}

func TestOnRabbitMQ(t *testing.T) {
	t.Parallel()
	ship(t, wiring.RabbitMQ(t, servers.RabbitMQ(t)))
}

func TestOnNATS(t *testing.T) {
	t.Parallel()
	ship(t, wiring.NATS(t, servers.NATS(t)))
}

// ship places orders for two tenants and cancels every third.
func ship(t *testing.T, broker wiring.Broker) {
	t.Helper()
	for topic, groups := range app.Topics() {
		require.NoError(t, broker.CreateTopic(topic, groups))
	}
	database := func() *pgxpool.Pool { return pgtest.Connect(t, pgtest.Database(t)) }
	var provider notification.FakeProvider
	services, err := app.Open(t.Context(), app.Databases{Order: database(), Fulfillment: database(), Notification: database()}, &provider)
	require.NoError(t, err)
	pgtest.Go(t, func(ctx context.Context) error { return services.Run(ctx, broker.Publisher, broker.Subscriber) })
	server := httptest.NewServer(services.Order.Handler(app.FakeLogin))
	defer server.Close()

	wanted := map[order.Order]app.Progress{}
	for i := range 12 {
		client := app.Client{URL: server.URL, User: []string{"alice", "bob"}[i%2]}
		placed, err := client.Place(t.Context(), fmt.Sprint(i), order.Request{SKU: "teapot", Quantity: 1, Country: "NL", Email: "a@example.com"})
		require.NoError(t, err)
		want := app.Fulfilled
		if i%3 == 0 {
			_, err = client.Cancel(t.Context(), placed.ID)
			require.NoError(t, err)
			want.Order, want.Job = order.Cancelled, "cancelled"
		}
		wanted[placed] = want
	}
	for placed, want := range wanted {
		pgtest.Eventually(t, func() bool {
			got, err := services.Progress(t.Context(), placed.Tenant, placed.ID)
			require.NoError(t, err)
			return got == want
		}, "%s should be %v", placed.ID, want)
	}
	assert.Equal(t, len(wanted), provider.Sent())
}
