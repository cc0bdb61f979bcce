package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/Shopify/toxiproxy/v2"
	"github.com/Shopify/toxiproxy/v2/toxics"
	"github.com/cenkalti/backoff/v5"
	"github.com/rs/zerolog"

	"github.com/parcelflow/waybill/internal/integration/servers"
	"github.com/parcelflow/waybill/internal/retry"
)

// route is a toxiproxy proxy, with a toxic in each direction.
type route struct {
	addr              string
	requests, replies *weather

	mu    sync.Mutex
	proxy *toxiproxy.Proxy
}

// weather is a toxic that stays in place and is switched from outside. Adding and removing toxiproxy's own interrupts
// each link, which waits on a peer that may be frozen or dead.
type weather struct {
	delay atomic.Int64
	// Links that began in an earlier era pass nothing, and stay open.
	era  atomic.Int64
	trap atomic.Pointer[trap]
}

// trap cuts the first link that carries a certain chunk.
type trap struct {
	matches func([]byte) bool
	// delivers lets the chunk through before the cut.
	delivers bool
	sprung   chan struct{}
}

func init() { toxics.Register("weather", new(weather)) }

func (w *weather) Pipe(stub *toxics.ToxicStub) {
	defer func() {
		stub.Close()
		for range stub.Input { // drained, so that the link's reader can end
		}
	}()
	era := w.era.Load()
	for chunk := range stub.Input {
		if era != w.era.Load() {
			continue
		}
		time.Sleep(time.Until(chunk.Timestamp.Add(time.Duration(w.delay.Load()))))
		if t := w.trap.Load(); t != nil && t.matches(chunk.Data) && w.trap.CompareAndSwap(t, nil) {
			close(t.sprung)
			if t.delivers {
				stub.Output <- chunk
			}
			return
		}
		stub.Output <- chunk
	}
}

func freeAddr() (addr string, port uint16, err error) {
	port, err = servers.FreePort()
	return fmt.Sprintf("127.0.0.1:%d", port), port, err
}

func newRoute(upstream string) (*route, error) {
	addr, _, err := freeAddr()
	if err != nil {
		return nil, err
	}
	server := toxiproxy.NewServer(toxiproxy.NewMetricsContainer(nil), zerolog.Nop())
	r := &route{addr: addr, proxy: toxiproxy.NewProxy(server, addr, addr, upstream)}
	for direction, field := range map[string]**weather{"upstream": &r.requests, "downstream": &r.replies} {
		added, err := r.proxy.Toxics.AddToxicJson(strings.NewReader(`{"type": "weather", "stream": "` + direction + `"}`))
		if err != nil {
			return nil, err
		}
		*field = added.Toxic.(*weather)
	}
	return r, r.listen()
}

// listen tries more than once, since a child that is between fork and exec still holds a listener that was just closed.
func (r *route) listen() error {
	_, err := backoff.Retry(context.Background(), func() (struct{}, error) { return struct{}{}, r.proxy.Start() },
		backoff.WithBackOff(backoff.NewConstantBackOff(10*time.Millisecond)), backoff.WithMaxElapsedTime(10*time.Second))
	return err
}

// cut closes every connection, and refuses new ones for a while.
func (r *route) cut(ctx context.Context, d time.Duration) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.proxy.Stop()
	retry.Sleep(ctx, d)
	return r.listen()
}

func (r *route) redirect(upstream string) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.proxy.Stop()
	r.proxy.Upstream = upstream
	return r.listen()
}

func (r *route) slow(ctx context.Context, by, d time.Duration) {
	r.replies.delay.Store(int64(by))
	retry.Sleep(ctx, d)
	r.replies.delay.Store(0)
}

// silence makes the open connections carry nothing, for good. New ones work.
func (r *route) silence() {
	r.requests.era.Add(1)
	r.replies.era.Add(1)
}

// spring sets a trap, and returns errMissed if nothing walks into it soon.
func (w *weather) spring(ctx context.Context, matches func([]byte) bool, delivers bool) error {
	t := &trap{matches: matches, delivers: delivers, sprung: make(chan struct{})}
	w.trap.Store(t)
	defer w.trap.CompareAndSwap(t, nil)
	_, err := await(ctx, t.sprung)
	return err
}

// isCommitRequest is the query with which pgx commits a writer's transaction.
func isCommitRequest(chunk []byte) bool {
	return bytes.Contains(chunk, []byte("Q\x00\x00\x00\x0bcommit\x00"))
}

// isCommitReply is PostgreSQL's CommandComplete for a commit.
func isCommitReply(chunk []byte) bool {
	return bytes.Contains(chunk, []byte("C\x00\x00\x00\x0bCOMMIT\x00"))
}

// isProduceReply is Kafka's word that it stored records. After the size and the correlation ID come one topic, a count
// of partitions, and for each its index, an error code and three offsets or times. Other replies that start the same
// way have less for each partition.
func isProduceReply(chunk []byte) bool {
	const partitionSize = 4 + 2 + 3*8
	oneTopic := append([]byte{0, 0, 0, 1, 0, byte(len(topic))}, topic...)
	rest, found := bytes.CutPrefix(chunk[min(8, len(chunk)):], oneTopic)
	return found && len(rest) >= 4+partitionSize && len(rest) >= 4+partitionSize*int(binary.BigEndian.Uint32(rest)) &&
		binary.BigEndian.Uint16(rest[8:]) == 0
}
