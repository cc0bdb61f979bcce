package kafka_test

import (
	"context"
	"net"
	"net/netip"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"go.uber.org/goleak"

	"github.com/parcelflow/waybill/adapters/kafka"
	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/internal/devserver/devkafka"
	"github.com/parcelflow/waybill/internal/kafkatest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// server is an in-process cluster behind a network that a test can break.
type server struct {
	*kfake.Cluster
	t testing.TB

	mu      sync.Mutex
	conns   map[net.Conn]bool
	refuses bool
	thawed  chan struct{} // nil unless frozen
}

// newServer starts a cluster with the topic "orders".
func newServer(t testing.TB, partitions int32, options ...kfake.Opt) *server {
	t.Helper()
	s := &server{t: t, conns: map[net.Conn]bool{}}
	var err error
	s.Cluster, err = devkafka.Start(devkafka.Config{Topics: []string{"orders"}, Partitions: partitions},
		append(options, kfake.ListenFn(func(network, address string) (net.Listener, error) {
			l, err := net.Listen(network, address)
			return listener{l, s}, err
		}))...)
	require.NoError(t, err)
	t.Cleanup(func() {
		s.restore()
		s.Close()
	})
	return s
}

func (s *server) connect(config kafka.Config) *kafka.Bus {
	config.Brokers = s.ListenAddrs()
	return kafkatest.Connect(s.t, config)
}

// cut closes every connection, and with refuse also new ones until restore.
func (s *server) cut(refuse bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.refuses = refuse
	for c := range s.conns {
		_ = c.Close()
	}
	clear(s.conns)
}

// freeze holds back all requests until restore.
func (s *server) freeze() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.thawed = make(chan struct{})
}

func (s *server) restore() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.thawed != nil {
		close(s.thawed)
	}
	s.thawed, s.refuses = nil, false
}

type listener struct {
	net.Listener
	server *server
}

func (l listener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	l.server.mu.Lock()
	defer l.server.mu.Unlock()
	l.server.conns[c] = true
	if l.server.refuses {
		_ = c.Close()
	}
	return freezable{c, l.server}, nil
}

type freezable struct {
	net.Conn
	server *server
}

func (c freezable) Read(b []byte) (int, error) {
	n, err := c.Conn.Read(b)
	c.server.mu.Lock()
	thawed := c.server.thawed
	c.server.mu.Unlock()
	if thawed != nil {
		<-thawed
	}
	return n, err
}

// stored reads a whole topic with another client library.
func (s *server) stored(topic string) []bus.Message {
	s.t.Helper()
	var count int64
	for _, p := range s.PartitionInfos(topic) {
		count += p.HighWatermark
	}
	ctx, cancel := context.WithTimeout(s.t.Context(), kafkatest.Patience)
	defer cancel()
	peer := kafkatest.Peer(s.t, s.ListenAddrs(), kgo.ConsumeTopics(topic))
	var messages []bus.Message
	for int64(len(messages)) < count {
		fetches := peer.PollFetches(ctx)
		require.NoError(s.t, fetches.Err())
		for r := range fetches.RecordsAll() {
			m := bus.Message{Topic: r.Topic, Key: string(r.Key), Body: r.Value}
			for _, h := range r.Headers {
				if m.Headers == nil {
					m.Headers = map[string]string{}
				}
				m.Headers[h.Key] = string(h.Value)
			}
			messages = append(messages, m)
		}
	}
	return messages
}

// committed returns the group's offset on a partition, or zero.
func (s *server) committed(group, topic string, partition int32) int64 {
	if info := s.GroupInfo(group); info != nil {
		return info.Commits[topic][partition].Offset
	}
	return 0
}

func (s *server) awaitNoLag(group, topic string) {
	s.t.Helper()
	kafkatest.Eventually(s.t, func() bool {
		for _, p := range s.PartitionInfos(topic) {
			if s.committed(group, topic, p.Partition) != p.HighWatermark {
				return false
			}
		}
		return true
	}, "the group has no lag")
}

var (
	onProduce = []kmsg.Key{kmsg.Produce}
	onFetch   = []kmsg.Key{kmsg.Fetch}
)

// requireTryLater requires failures that blame neither message nor cluster.
func requireTryLater(t *testing.T, results []bus.Result, text string) {
	t.Helper()
	require.NotEmpty(t, results)
	for _, result := range results {
		require.ErrorContains(t, result.Err, text)
		require.NotErrorIs(t, result.Err, bus.ErrRejected)
		require.NotErrorIs(t, result.Err, bus.ErrBrokerDown)
	}
}

func requireAll(t *testing.T, results []bus.Result, want error) {
	t.Helper()
	require.NotEmpty(t, results)
	for _, result := range results {
		require.ErrorIs(t, result.Err, want)
	}
}

// advertise makes the cluster say that "orders" has one partition, led at address.
func (s *server) advertise(address string) {
	leader := netip.MustParseAddrPort(address)
	s.ControlKey(int16(kmsg.Metadata), func(r kmsg.Request) (kmsg.Response, error, bool) {
		s.KeepControl()
		response := r.ResponseKind().(*kmsg.MetadataResponse)
		response.Brokers = []kmsg.MetadataResponseBroker{{Host: leader.Addr().String(), Port: int32(leader.Port())}}
		response.Topics = []kmsg.MetadataResponseTopic{{Topic: new("orders"), Partitions: make([]kmsg.MetadataResponseTopicPartition, 1)}}
		return response, nil, true
	})
}
