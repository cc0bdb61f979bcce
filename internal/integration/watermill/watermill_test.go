// Package watermill_test runs the Watermill adapter on watermill-amqp, watermill-kafka and watermill-sql, each against
// its real server.
package watermill_test

import (
	"context"
	"log/slog"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/parcelflow/waybill/adapters/watermill"
	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/internal/integration/wiring"
	"github.com/parcelflow/waybill/internal/pgtest"
)

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	// Sarama's metrics library starts one ticker for the whole process.
	pgtest.Main(m, goleak.IgnoreAnyFunction("github.com/rcrowley/go-metrics.(*meterArbiter).tick"))
}

type opener = func(group string) (message.Subscriber, error)

func adaptPublisher(t *testing.T, publisher message.Publisher) bus.Publisher {
	t.Helper()
	t.Cleanup(func() { assert.NoError(t, publisher.Close()) })
	adapted, err := watermill.NewPublisher(publisher, watermill.PublisherConfig{MaxMessageBytes: wiring.MaxMessageBytes})
	require.NoError(t, err)
	return adapted
}

func adaptSubscriber(t *testing.T, open opener) bus.Subscriber {
	t.Helper()
	adapted, err := watermill.NewSubscriber(open, watermill.SubscriberConfig{})
	require.NoError(t, err)
	return adapted
}

func expectUnsafePublisher(t *testing.T, publisher message.Publisher, cures ...string) {
	t.Helper()
	defer publisher.Close()
	_, err := watermill.NewPublisher(publisher, watermill.PublisherConfig{})
	expectUnsafe(t, err, cures)
}

func expectUnsafeSubscriber(t *testing.T, open opener, cures ...string) {
	t.Helper()
	expectUnsafe(t, subscribeBriefly(t, adaptSubscriber(t, open)), cures)
}

// subscribeBriefly is for a subscription that must fail. The kit cannot try a subscriber's wrong login where the
// publisher's is refused as soon as it is made.
func subscribeBriefly(t *testing.T, subscriber bus.Subscriber) error {
	ctx, cancel := context.WithTimeout(t.Context(), pgtest.Patience)
	defer cancel()
	return subscriber.Subscribe(ctx, bus.Subscription{Group: "billing", Topics: []string{"orders"}}, nil)
}

func expectUnsafe(t *testing.T, err error, cures []string) {
	t.Helper()
	require.ErrorIs(t, err, watermill.ErrUnsafe)
	for _, cure := range cures {
		assert.ErrorContains(t, err, cure)
	}
}
