package kafka

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"regexp"
	"slices"
	"strconv"
	"sync"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol/metadata"
)

const (
	// layoutTTL is how long a publisher may overlook added partitions.
	layoutTTL = 5 * time.Second
	// hedgeDelay is how long one silent broker can hold up a lookup.
	hedgeDelay = 250 * time.Millisecond
)

// partition names one partition of a topic.
type partition struct {
	topic string
	index int32
}

func (p partition) String() string { return p.topic + "/" + strconv.Itoa(int(p.index)) }

// layout says where topics live. It is never changed once built.
type layout map[string]topicLayout

type topicLayout struct {
	leaders []string // an address for each partition, empty while it has no leader
	err     error    // why there are no partitions
	seen    time.Time
}

func (l layout) leader(p partition) string {
	if leaders := l[p.topic].leaders; int(p.index) < len(leaders) {
		return leaders[p.index]
	}
	return ""
}

// cluster finds brokers and partition leaders.
type cluster struct {
	pool      *pool
	bootstrap []string

	mu         sync.Mutex
	responsive string   // the broker that answered last
	advertised []string // the brokers that the cluster named last
	topics     layout
}

func newCluster(pool *pool, bootstrap []string) *cluster {
	return &cluster{pool: pool, bootstrap: bootstrap, responsive: bootstrap[0], topics: layout{}}
}

// cached is lookup without the round trip, if all topics were seen lately.
func (c *cluster) cached(ctx context.Context, topics []string) (layout, error) {
	found := make(layout, len(topics))
	c.mu.Lock()
	for _, topic := range topics {
		if known := c.topics[topic]; time.Since(known.seen) < layoutTTL {
			found[topic] = known
		}
	}
	c.mu.Unlock()
	if len(found) == len(topics) {
		return found, nil
	}
	return c.lookup(ctx, topics)
}

// lookup asks the cluster about topics, and never creates one. An error means
// that no broker answered.
func (c *cluster) lookup(ctx context.Context, topics []string) (layout, error) {
	response, err := c.askAny(ctx, c.addresses(), topics)
	if err != nil {
		return nil, err
	}
	brokers := make(map[int32]string, len(response.Brokers))
	for _, broker := range response.Brokers {
		brokers[broker.NodeID] = hostPort(broker.Host, broker.Port)
	}
	found := make(layout, len(topics))
	for _, topic := range topics {
		found[topic] = topicLayout{err: topicError(topic, kafkago.UnknownTopicOrPartition)}
	}
	for _, topic := range response.Topics {
		if len(topic.Partitions) == 0 {
			found[topic.Name] = topicLayout{err: topicError(topic.Name, kafkago.Error(topic.ErrorCode))}
			continue
		}
		leaders := make([]string, len(topic.Partitions))
		for _, p := range topic.Partitions {
			if p.PartitionIndex >= 0 && int(p.PartitionIndex) < len(leaders) {
				leaders[p.PartitionIndex] = brokers[p.LeaderID]
			}
		}
		found[topic.Name] = topicLayout{leaders: leaders, seen: time.Now()}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.advertised = slices.Collect(maps.Values(brokers))
	maps.Copy(c.topics, found)
	maps.DeleteFunc(c.topics, func(_ string, t topicLayout) bool { return time.Since(t.seen) >= layoutTTL })
	return found, nil
}

// ping returns nil if a broker answers at the address that it advertises,
// which is where messages go.
func (c *cluster) ping(ctx context.Context) error {
	none := []string{} // nil would ask for every topic
	if _, err := c.lookup(ctx, none); err != nil {
		return err
	}
	c.mu.Lock()
	advertised := c.advertised
	c.mu.Unlock()
	_, err := c.askAny(ctx, advertised, none)
	return err
}

// addresses lists every known broker, the likeliest to answer first.
func (c *cluster) addresses() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	addresses := []string{c.responsive}
	for _, address := range slices.Concat(c.advertised, c.bootstrap) {
		if !slices.Contains(addresses, address) {
			addresses = append(addresses, address)
		}
	}
	return addresses
}

// askAny returns the first answer. It turns to the next broker as soon as one
// fails or is slow.
func (c *cluster) askAny(ctx context.Context, addresses, topics []string) (*metadata.Response, error) {
	type answer struct {
		address  string
		response *metadata.Response
		err      error
	}
	var asking sync.WaitGroup
	defer asking.Wait()
	ctx, cancel := context.WithTimeout(ctx, c.pool.config.Timeout)
	defer cancel()

	answers := make(chan answer, len(addresses))
	var failures []error
	for asked := 0; len(failures) < len(addresses); {
		var slow <-chan time.Time
		if asked < len(addresses) {
			a := answer{address: addresses[asked]}
			asking.Go(func() {
				a.response, a.err = c.ask(ctx, a.address, topics)
				answers <- a
			})
			asked++
			slow = time.After(hedgeDelay)
		}
		select {
		case <-slow:
		case a := <-answers:
			if a.err != nil {
				failures = append(failures, a.err)
				continue
			}
			c.mu.Lock()
			c.responsive = a.address
			c.mu.Unlock()
			return a.response, nil
		}
	}
	return nil, errors.Join(failures...)
}

func (c *cluster) ask(ctx context.Context, address string, topics []string) (response *metadata.Response, err error) {
	err = c.pool.use(ctx, address, func(c *conn) error {
		return roundTrip(c, &metadata.Request{TopicNames: topics}, &response)
	})
	if err == nil && len(response.Brokers) == 0 {
		err = fmt.Errorf("broker %s is starting or stopping: %w", address, kafkago.BrokerNotAvailable)
	}
	return response, err
}

func hostPort(host string, port int32) string { return net.JoinHostPort(host, strconv.Itoa(int(port))) }

var legalTopic = regexp.MustCompile(`^[a-zA-Z0-9._-]{1,249}$`)

func checkTopic(topic string) error {
	if !legalTopic.MatchString(topic) || topic == "." || topic == ".." {
		return fmt.Errorf("%.260q is no Kafka topic name: use 1 to 249 ASCII letters, digits, dots, dashes and underscores", topic)
	}
	return nil
}

func topicError(topic string, code kafkago.Error) error {
	if code == kafkago.UnknownTopicOrPartition || code == 0 {
		return missingTopicError(topic)
	}
	return fmt.Errorf("topic %q: %w", topic, code)
}
