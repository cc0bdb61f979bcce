package kafka

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol"
)

const maxIdlePerBroker = 16

// pool holds logged-in connections, each used for one request at a time.
//
// It stands in for kafka-go's Transport, which routes by a cache that a leader
// error does not refresh, answers metadata requests while the cluster is down,
// and leaves a cancelled request running.
type pool struct {
	config Config

	mu   sync.Mutex
	idle map[string][]*conn // by address; nil once closed
}

type conn struct {
	*protocol.Conn
	clientID     string
	fetchVersion int16
}

func newPool(config Config) *pool {
	return &pool{config: config, idle: map[string][]*conn{}}
}

// use runs exchange on a connection to address, for at most Config.Timeout.
// The exchange may run twice.
func (p *pool) use(ctx context.Context, address string, exchange func(*conn) error) error {
	ctx, cancel := context.WithTimeout(ctx, p.config.Timeout)
	defer cancel()
	for ctx.Err() == nil {
		c := p.take(address)
		reused := c != nil
		var err error
		if !reused {
			c, err = p.connect(ctx, address)
		}
		if err == nil {
			err = interruptibly(ctx, c, func() error { return exchange(c) })
		}
		switch {
		case err == nil:
			p.put(address, c)
			return nil
		case reused && ctx.Err() == nil:
			// Brokers close connections that idle or whose login has expired.
			p.drop(address)
		case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
			return fmt.Errorf("broker %s hung up (if it is running, check Config.TLS and Config.SASL): %w", address, err)
		default:
			return fmt.Errorf("broker %s: %w", address, err)
		}
	}
	return fmt.Errorf("broker %s: %w", address, ctx.Err())
}

// interruptibly runs exchange, and closes socket if it fails or ctx ends first.
func interruptibly(ctx context.Context, socket io.Closer, exchange func() error) error {
	stop := context.AfterFunc(ctx, func() { _ = socket.Close() })
	err := exchange()
	if !stop() {
		return ctx.Err()
	}
	if err != nil {
		_ = socket.Close()
	}
	return err
}

// roundTrip sends request and stores the answer in response.
func roundTrip[R protocol.Message](c *conn, request protocol.Message, response *R) error {
	answer, err := c.RoundTrip(request)
	*response, _ = answer.(R)
	return err
}

func (p *pool) dial(ctx context.Context, address string) (net.Conn, error) {
	if p.config.TLS != nil {
		return (&tls.Dialer{Config: p.config.TLS}).DialContext(ctx, "tcp", address)
	}
	return new(net.Dialer).DialContext(ctx, "tcp", address)
}

// dialer logs in on the sockets that open returns.
func (p *pool) dialer(open func(ctx context.Context, address string) (net.Conn, error)) *kafkago.Dialer {
	return &kafkago.Dialer{
		ClientID:      p.config.ClientID,
		SASLMechanism: p.config.SASL,
		Timeout:       p.config.Timeout,
		DialFunc: func(ctx context.Context, _, address string) (net.Conn, error) {
			return open(ctx, address)
		},
	}
}

func (p *pool) connect(ctx context.Context, address string) (*conn, error) {
	socket, err := p.dial(ctx, address)
	if err != nil {
		return nil, err
	}
	var offered []kafkago.ApiVersion
	err = interruptibly(ctx, socket, func() error {
		dialer := p.dialer(func(context.Context, string) (net.Conn, error) { return socket, nil })
		login, err := dialer.DialContext(ctx, "tcp", address)
		if err == nil {
			offered, err = login.ApiVersions()
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	versions := make(map[protocol.ApiKey]int16, len(offered))
	for _, api := range offered {
		key := protocol.ApiKey(api.ApiKey)
		versions[key] = key.SelectVersion(api.MinVersion, api.MaxVersion)
	}
	c := &conn{protocol.NewConn(socket, p.config.ClientID), p.config.ClientID, versions[protocol.Fetch]}
	c.SetVersions(versions)
	return c, nil
}

func (p *pool) take(address string) *conn {
	p.mu.Lock()
	defer p.mu.Unlock()
	idle := p.idle[address]
	if len(idle) == 0 {
		return nil
	}
	p.idle[address] = idle[:len(idle)-1]
	return idle[len(idle)-1]
}

func (p *pool) put(address string, c *conn) {
	p.mu.Lock()
	keep := p.idle != nil && len(p.idle[address]) < maxIdlePerBroker
	if keep {
		p.idle[address] = append(p.idle[address], c)
	}
	p.mu.Unlock()
	if !keep {
		_ = c.Close()
	}
}

func (p *pool) drop(address string) {
	for c := p.take(address); c != nil; c = p.take(address) {
		_ = c.Close()
	}
}

func (p *pool) close() {
	p.mu.Lock()
	idle := p.idle
	p.idle = nil
	p.mu.Unlock()
	for _, conns := range idle {
		for _, c := range conns {
			_ = c.Close()
		}
	}
}
