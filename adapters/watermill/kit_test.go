package watermill_test

import (
	"context"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/parcelflow/waybill/adapters/watermill"
	"github.com/parcelflow/waybill/bus/bustest"
)

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	goleak.VerifyTestMain(m)
}

var errUnreachable = &net.OpError{Op: "dial", Err: syscall.ECONNREFUSED}

// server gives a GoChannel the two things that it lacks and the kit needs:
// groups that outlive their members, and outages.
type server struct {
	*gochannel.GoChannel
	down   atomic.Bool
	mu     sync.Mutex
	queues map[[2]string]<-chan *message.Message
}

func (s *server) Publish(topic string, messages ...*message.Message) error {
	if s.down.Load() {
		return errUnreachable
	}
	return s.GoChannel.Publish(topic, messages...)
}

func (s *server) join(group string) (message.Subscriber, error) {
	if s.down.Load() {
		return nil, errUnreachable
	}
	return member{s, group}, nil
}

// member reads from the one GoChannel subscription that its group shares.
type member struct {
	server *server
	group  string
}

func (m member) Close() error { return nil }

func (m member) Subscribe(ctx context.Context, topic string) (_ <-chan *message.Message, err error) {
	m.server.mu.Lock()
	defer m.server.mu.Unlock()
	name := [2]string{m.group, topic}
	if m.server.queues[name] == nil {
		m.server.queues[name], err = m.server.Subscribe(context.WithoutCancel(ctx), topic)
	}
	return m.server.queues[name], err
}

func TestKitOnGoChannel(t *testing.T) {
	t.Parallel()
	const limit = 1 << 16
	bustest.Run(t, func(t *testing.T) bustest.Broker {
		s := &server{
			GoChannel: gochannel.NewGoChannel(gochannel.Config{Persistent: true}, nil),
			queues:    map[[2]string]<-chan *message.Message{},
		}
		t.Cleanup(func() { assert.NoError(t, s.Close()) })
		publisher, err := watermill.NewPublisher(s, watermill.PublisherConfig{MaxMessageBytes: limit})
		require.NoError(t, err)
		subscriber, err := watermill.NewSubscriber(s.join, watermill.SubscriberConfig{})
		require.NoError(t, err)
		return bustest.Broker{
			Publisher:  publisher,
			Subscriber: subscriber,
			Interrupt: func() func() {
				s.down.Store(true)
				return func() { s.down.Store(false) }
			},
			MaxMessageBytes: limit,
			Unordered:       true,
			NoLogin:         true,
		}
	})
}
