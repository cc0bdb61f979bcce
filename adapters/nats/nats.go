package nats

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const (
	// requestTimeout bounds every wait for the server's answer.
	requestTimeout = 5 * time.Second
	// minAckWait is three of the shortest pull that the client allows.
	minAckWait = 3 * time.Second
)

// Config tunes a [Bus].
type Config struct {
	// Options go to the NATS client: credentials, TLS, a connection name.
	// Connect refuses those that limit reconnecting or buffer in an outage.
	Options []nats.Option
	// AckWait is how long a crashed subscriber holds up its topics. It does not
	// limit how long a handler runs. At least 3 s; zero means 10 s.
	AckWait time.Duration
	// MaxBatch is the most messages in one call to a handler. A subscriber holds
	// two batches of each topic in memory, so lower it if messages are large.
	// Give a group's members the same. Zero means 1,024.
	MaxBatch int
	// Logger hears of failures that are being retried. Nil means [slog.Default].
	Logger *slog.Logger
}

// Bus is a connection to JetStream, as a [bus.Publisher] and a [bus.Subscriber].
type Bus struct {
	conn     *nats.Conn
	js       jetstream.JetStream
	ackWait  time.Duration
	maxBatch int
	log      *slog.Logger
	// vetted holds the topics whose streams are known to keep messages.
	vetted sync.Map
}

// Connect connects to a URL, or to several separated by commas. If no server
// answers, it succeeds and keeps trying, so a service can start in an outage.
func Connect(url string, config Config) (*Bus, error) {
	b := &Bus{
		ackWait: cmp.Or(config.AckWait, 10*time.Second), maxBatch: cmp.Or(config.MaxBatch, 1024),
		log: cmp.Or(config.Logger, slog.Default()),
	}
	if url == "" {
		return nil, errors.New("nats: Connect needs a server's URL")
	}
	if b.ackWait < minAckWait {
		return nil, fmt.Errorf("nats: Config.AckWait must be zero or at least %v", minAckWait)
	}
	if b.maxBatch < 0 {
		return nil, errors.New("nats: Config.MaxBatch must not be negative")
	}
	defaults := []nats.Option{
		nats.PingInterval(requestTimeout), // The client's own default takes minutes to notice a frozen server.
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) {
			b.log.Warn("NATS reported an error", "error", err)
		}),
		nats.RetryOnFailedConnect(true),
		nats.MaxReconnects(-1),
		nats.IgnoreAuthErrorAbort(),
		nats.ReconnectBufSize(-1),
	}
	var err error
	if b.conn, err = nats.Connect(url, slices.Concat(defaults, config.Options, []nats.Option{requireEndlessReconnects})...); err != nil {
		return nil, fmt.Errorf("nats: connect: %w", err)
	}
	if b.js, err = jetstream.New(b.conn, jetstream.WithDefaultTimeout(requestTimeout)); err != nil {
		b.conn.Close()
		return nil, fmt.Errorf("nats: connect: %w", err)
	}
	return b, nil
}

// requireEndlessReconnects refuses the options under which an outage would end
// the connection for good, or send a message after its failure was reported.
func requireEndlessReconnects(o *nats.Options) error {
	for option, given := range map[string]bool{
		"NoReconnect": !o.AllowReconnect, "MaxReconnects": o.MaxReconnect >= 0,
		"RetryOnFailedConnect(false)": !o.RetryOnFailedConnect, "ReconnectBufSize": o.ReconnectBufSize >= 0,
	} {
		if given {
			return fmt.Errorf("remove nats.%s from Config.Options: the adapter must reconnect without end, and buffer nothing meanwhile", option)
		}
	}
	return nil
}

// Close closes the connection. Call it after the relay and the consumers have
// stopped. The error is always nil.
func (b *Bus) Close() error {
	b.conn.Close()
	return nil
}

// disconnected says why there is no connection, or nil if there is one.
func (b *Bus) disconnected() error {
	switch {
	case b.conn.IsConnected():
		return nil
	case b.conn.IsClosed():
		return nats.ErrConnectionClosed
	default:
		return cmp.Or(b.conn.LastError(), nats.ErrDisconnected)
	}
}

var (
	errBadTopic = errors.New("a topic must be a subject with no spaces, wildcards or empty parts")
	errLossy    = errors.New("it can lose acknowledged messages")
)

// streamOf finds the stream that captures a topic, and refuses a lossy one.
func (b *Bus) streamOf(ctx context.Context, topic string) (jetstream.Stream, error) {
	if strings.ContainsAny(topic, " \t\r\n*>") || slices.Contains(strings.Split(topic, "."), "") {
		return nil, errBadTopic
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	name, err := b.js.StreamNameBySubject(ctx, topic)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil, fmt.Errorf("create a stream that captures the subject %q: %w", topic, err)
	} else if err != nil {
		return nil, err
	}
	stream, err := b.js.Stream(ctx, name)
	if err != nil {
		return nil, err
	}
	config := stream.CachedInfo().Config
	if config.Storage != jetstream.FileStorage || config.Retention != jetstream.LimitsPolicy ||
		config.PersistMode != jetstream.DefaultPersistMode || config.NoAck {
		return nil, fmt.Errorf("stream %s: %w: give it file storage, limits retention, the default persist mode and acknowledgements", name, errLossy)
	}
	return stream, nil
}
