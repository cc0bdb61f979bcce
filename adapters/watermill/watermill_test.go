package watermill_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/adapters/watermill"
	"github.com/parcelflow/waybill/bus"
)

type publisherFunc func(topic string, msg *message.Message) error

func (f publisherFunc) Close() error { return nil }
func (f publisherFunc) Publish(topic string, messages ...*message.Message) error {
	return f(topic, messages[0])
}

type subscriberFunc func() <-chan *message.Message

func (f subscriberFunc) Close() error { return nil }
func (f subscriberFunc) Subscribe(context.Context, string) (<-chan *message.Message, error) {
	return f(), nil
}

func newPublisher(t *testing.T, publish publisherFunc) *watermill.Publisher {
	t.Helper()
	publisher, err := watermill.NewPublisher(publish, watermill.PublisherConfig{Concurrency: 4})
	require.NoError(t, err)
	return publisher
}

func subscribe(ctx context.Context, t *testing.T, to message.Subscriber, openErr error, handle func(context.Context, []bus.Message) error) error {
	t.Helper()
	subscriber, err := watermill.NewSubscriber(func(string) (message.Subscriber, error) { return to, openErr }, watermill.SubscriberConfig{})
	require.NoError(t, err)
	return subscriber.Subscribe(ctx, bus.Subscription{Group: "billing", Topics: []string{"orders"}}, handle)
}

func TestF35_F44_AHungTopicHoldsUpNoOtherAndPilesUpNoCalls(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		var hung atomic.Int32
		publisher := newPublisher(t, func(topic string, _ *message.Message) error {
			if topic == "hung" {
				hung.Add(1)
				<-t.Context().Done()
			}
			return nil
		})
		var messages []bus.Message
		for i := range 10 {
			messages = append(messages, bus.Message{Topic: "hung", Key: strconv.Itoa(i)})
		}
		messages = append(messages, bus.Message{Topic: "orders"})

		for range 20 {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			results := publisher.Publish(ctx, messages)
			cancel()
			require.NoError(t, results[10].Err)
			for _, result := range results[:10] {
				require.ErrorIs(t, result.Err, context.DeadlineExceeded)
				require.NotErrorIs(t, result.Err, bus.ErrBrokerDown)
			}
		}
		assert.EqualValues(t, 4, hung.Load())
	})
}

func TestOnlyAnOutageOrARefusedLoginIsBrokerDown(t *testing.T) {
	t.Parallel()
	for cause, down := range map[error]bool{
		errUnreachable:                 true,
		bus.ErrBrokerDown:              true,
		&pgconn.PgError{Code: "57P01"}: true,
		&pgconn.PgError{Code: "28P01"}: true,
		&pgconn.PgError{Code: "42P01"}: false,
		errors.New("no such topic"):    false,
	} {
		publisher := newPublisher(t, func(string, *message.Message) error { return errors.Join(fmt.Errorf("publish: %w", cause)) })
		err := publisher.Publish(t.Context(), []bus.Message{{Topic: "orders"}})[0].Err
		require.ErrorIs(t, err, cause)
		require.NotErrorIs(t, err, bus.ErrRejected)
		assert.Equal(t, down, errors.Is(err, bus.ErrBrokerDown), cause)
	}
}

func TestUUIDIsTheSameOnARetryAndFitsItsColumn(t *testing.T) {
	t.Parallel()
	long := strings.Repeat("x", 100)
	results := newPublisher(t, func(string, *message.Message) error { return nil }).
		Publish(t.Context(), []bus.Message{{ID: "short"}, {ID: long}, {ID: long}, {ID: long + "y"}})
	assert.Equal(t, "short", results[0].BrokerMessageID)
	assert.Len(t, results[1].BrokerMessageID, 36)
	assert.Equal(t, results[1], results[2])
	assert.NotEqual(t, results[1], results[3])
}

func TestTheKeysHeaderIsReserved(t *testing.T) {
	t.Parallel()
	results := newPublisher(t, nil).Publish(t.Context(), []bus.Message{{Headers: map[string]string{"waybill_key": "mine"}}})
	assert.ErrorIs(t, results[0].Err, bus.ErrRejected)
}

func TestWrongWiringFailsAtOnce(t *testing.T) {
	t.Parallel()
	lossy := gochannel.NewGoChannel(gochannel.Config{}, nil)
	require.ErrorIs(t, subscribe(t.Context(), t, lossy, nil, nil), watermill.ErrUnsafe)
	require.NoError(t, lossy.Publish("orders"), "a shared Pub/Sub must stay open")
	require.ErrorContains(t, subscribe(t.Context(), t, nil, errors.New("missing brokers"), nil), "missing brokers")

	_, err := watermill.NewPublisher(nil, watermill.PublisherConfig{})
	require.Error(t, err)
	_, err = watermill.NewPublisher(publisherFunc(nil), watermill.PublisherConfig{Concurrency: -1})
	require.ErrorContains(t, err, "Concurrency")
	_, err = watermill.NewSubscriber(nil, watermill.SubscriberConfig{})
	require.Error(t, err)
}

func TestWhatIsReadyIsOneBatchAndAnEndedSubscriptionIsReopened(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		ctx, stop := context.WithTimeout(t.Context(), time.Minute)
		defer stop()
		threeThenEnd := subscriberFunc(func() <-chan *message.Message {
			messages := make(chan *message.Message, 4)
			defer close(messages)
			for _, id := range []string{"1", "2", "3", ""} { // The blank one is no message.
				messages <- message.NewMessage(id, nil)
			}
			return messages
		})
		var sizes []int
		require.NoError(t, subscribe(ctx, t, threeThenEnd, nil, func(_ context.Context, batch []bus.Message) error {
			if sizes = append(sizes, len(batch)); len(sizes) == 2 {
				stop()
			}
			return nil
		}))
		assert.Equal(t, []int{3, 3}, sizes)
	})
}

func TestHandlerRetriesUntilDeliveredOrStopped(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		databaseBack := time.Now().Add(time.Hour)
		handler := watermill.Handler(func(context.Context, []bus.Message) error {
			if time.Now().Before(databaseBack) {
				return errUnreachable
			}
			return nil
		})
		ctx, stop := context.WithTimeout(t.Context(), time.Minute)
		defer stop()
		require.Error(t, handler(message.NewMessageWithContext(ctx, "1", nil)))
		require.NoError(t, handler(message.NewMessageWithContext(t.Context(), "1", nil)))
		assert.False(t, time.Now().Before(databaseBack))
	})
}

func TestARefusedUUIDHeaderNamesTheCodecsSetting(t *testing.T) {
	t.Parallel()
	publisher := newPublisher(t, func(string, *message.Message) error { return errors.New("refused") })
	results := publisher.Publish(t.Context(), []bus.Message{
		{Topic: "orders", Key: "a", Headers: map[string]string{"_watermill_message_uuid": "evt-1"}},
		{Topic: "payments", Key: "b"},
	})
	require.ErrorContains(t, results[0].Err, "set ThroughAdapter")
	assert.EqualError(t, results[1].Err, `watermill: publish to "payments": refused`)
}
