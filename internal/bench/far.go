package main

import (
	"context"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/bus"
)

// distance is what a far database adds to a round trip.
const distance = time.Millisecond

// far moves a consumer away from its database. The benchmark's own checks stay near.
func far(c consumer) consumer {
	open := c.open
	c.settings += fmt.Sprintf("; the database is %v away", distance)
	c.open = func(t *trial, near *pgxpool.Pool, topic string, h handler, from bus.Subscriber) service {
		config, total := near.Config(), new(delays)
		dial := config.ConnConfig.DialFunc
		config.ConnConfig.DialFunc = func(ctx context.Context, network, addr string) (net.Conn, error) {
			conn, err := dial(ctx, network, addr)
			if err != nil {
				return nil, err
			}
			return newFarConn(conn, total), nil
		}
		t.cleanup(func() { t.remark = fmt.Sprintf("a round trip took %v more, on average", total.mean()) })
		return open(t, t.warmPool(config), topic, h, from)
	}
	return c
}

// delays adds up how long writes were really held, since timers fire late.
type delays struct{ writes, nanoseconds atomic.Int64 }

func (d *delays) mean() time.Duration {
	return time.Duration(d.nanoseconds.Load() / max(1, d.writes.Load())).Round(10 * time.Microsecond)
}

// next is how long to hold a write, so that the mean comes to the distance.
func (d *delays) next() time.Duration {
	excess := time.Duration(d.nanoseconds.Load()) - time.Duration(d.writes.Load())*distance
	return min(distance, distance-excess/64)
}

// farConn holds each write back without blocking the writer, so that writes travel together as they do on a network.
// A proxy would do the same, and take processor time from both sides.
type farConn struct {
	net.Conn
	travelling chan packet
	closed     chan struct{}
	close      func()
}

type packet struct {
	data []byte
	sent time.Time
}

func newFarConn(conn net.Conn, total *delays) *farConn {
	c := &farConn{Conn: conn, travelling: make(chan packet, 256), closed: make(chan struct{})}
	c.close = sync.OnceFunc(func() { close(c.closed) })
	go c.carry(total)
	return c
}

func (c *farConn) carry(total *delays) {
	for {
		select {
		case <-c.closed:
			return
		case p := <-c.travelling:
			time.Sleep(time.Until(p.sent.Add(total.next())))
			total.writes.Add(1)
			total.nanoseconds.Add(int64(time.Since(p.sent)))
			if _, err := c.Conn.Write(p.data); err != nil {
				_ = c.Close() // the writer has gone on, and learns of it at its next read
			}
		}
	}
}

func (c *farConn) Write(data []byte) (int, error) {
	select {
	case <-c.closed:
		return 0, net.ErrClosed
	case c.travelling <- packet{slices.Clone(data), time.Now()}:
		return len(data), nil
	}
}

func (c *farConn) Close() error {
	c.close()
	return c.Conn.Close()
}
