package kafka

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strings"
	"time"

	"github.com/segmentio/kafka-go/compress"
	"github.com/segmentio/kafka-go/sasl"

	"github.com/parcelflow/waybill/bus"
)

// Config says how to reach a Kafka cluster, for publishing and subscribing
// alike. Only Brokers is required.
type Config struct {
	// Brokers are host:port addresses of some of the cluster's brokers. The
	// rest are discovered.
	Brokers []string
	// TLS encrypts every connection. Set its Certificates for mutual TLS.
	// Default: no encryption.
	TLS *tls.Config
	// SASL logs every connection in, with a mechanism from kafka-go's
	// sasl/plain or sasl/scram, say. Default: no login.
	SASL sasl.Mechanism
	// AllowCleartextLogin permits PLAIN and OAUTHBEARER, which send their secret
	// as it is, with no TLS. It is for a network that encrypts by other means.
	// Default: New refuses that.
	AllowCleartextLogin bool
	// Compression of published batches, such as compress.Zstd. It trades CPU
	// for network and disk. Subscribers read every codec. Default: none.
	Compression compress.Compression
	// ClientID names this client in the brokers' logs and quotas.
	// Default: "waybill".
	ClientID string
	// Timeout bounds each request, and so how long a hanging topic can hold up
	// a call to Publish. Default: 10 s.
	Timeout time.Duration
	// SessionTimeout is how long the partitions of a subscriber that died stay
	// unread, and how long a rebalance waits for a busy handler. Brokers accept
	// 6 s to 30 min unless set otherwise. Default: 15 s.
	SessionTimeout time.Duration
	// Logger hears of what Subscribe rides out: outages, missing topics and
	// expired offsets. It also hears when reading goes on. Default: [slog.Default].
	Logger *slog.Logger
}

// Bus publishes to and subscribes from one Kafka cluster. It is safe for
// concurrent use.
type Bus struct {
	config  Config
	pool    *pool
	cluster *cluster
	stalls  stalls
	// patience is zero unless Config.Timeout was given.
	patience time.Duration
}

var (
	_ bus.Publisher  = (*Bus)(nil)
	_ bus.Subscriber = (*Bus)(nil)
	_ bus.Patient    = (*Bus)(nil)
)

// New checks config and returns a Bus. It connects on first use, so a service
// can start while Kafka is down.
func New(config Config) (*Bus, error) {
	patience := config.Timeout * 4 / 3 // Publish keeps a quarter of its time back
	config = config.withDefaults()
	if err := config.validate(); err != nil {
		return nil, fmt.Errorf("kafka: %w", err)
	}
	pool := newPool(config)
	return &Bus{config: config, pool: pool, cluster: newCluster(pool, config.Brokers), patience: patience}, nil
}

// Patience implements [bus.Patient], so that a relay's default timeout does not
// cut [Config.Timeout] short.
func (b *Bus) Patience() time.Duration { return b.patience }

// Close releases the connections. Call it once Publish and Subscribe have
// returned. The error is always nil.
func (b *Bus) Close() error {
	b.pool.close()
	return nil
}

func (c Config) withDefaults() Config {
	brokers := make([]string, len(c.Brokers))
	for i, address := range c.Brokers {
		brokers[i] = strings.TrimSpace(address)
	}
	c.Brokers = brokers
	c.ClientID = cmp.Or(c.ClientID, "waybill")
	c.Timeout = cmp.Or(c.Timeout, 10*time.Second)
	c.SessionTimeout = cmp.Or(c.SessionTimeout, 15*time.Second)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	return c
}

func (c Config) validate() error {
	for _, address := range c.Brokers {
		if strings.Contains(address, ",") {
			return fmt.Errorf("Config.Brokers has %q: split the list at its commas", address)
		}
		if host, port, err := net.SplitHostPort(address); err != nil || host == "" || port == "" {
			return fmt.Errorf("Config.Brokers has %q: give each broker as host:port, with no scheme", address)
		}
	}
	switch {
	case len(c.Brokers) == 0:
		return errors.New("Config.Brokers is empty: give at least one host:port")
	case c.TLS == nil && !c.AllowCleartextLogin && c.SASL != nil && (c.SASL.Name() == "PLAIN" || c.SASL.Name() == "OAUTHBEARER"):
		return fmt.Errorf("Config.SASL is %s, which would send its secret unencrypted: set Config.TLS, or else AllowCleartextLogin", c.SASL.Name())
	case c.Compression != compress.None && c.Compression.Codec() == nil:
		return fmt.Errorf("Config.Compression is %d: use compress.None, Gzip, Snappy, Lz4 or Zstd", c.Compression)
	case c.Timeout < 0 || c.Timeout > time.Hour:
		return fmt.Errorf("Config.Timeout is %s: give at most an hour, or zero for the default", c.Timeout)
	case c.SessionTimeout < 2*heartbeatInterval || c.SessionTimeout > time.Hour:
		return fmt.Errorf("Config.SessionTimeout is %s: give a second to an hour, or zero for the default", c.SessionTimeout)
	}
	return nil
}
