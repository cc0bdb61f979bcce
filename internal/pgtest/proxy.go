package pgtest

import (
	"context"
	"net"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"
)

// Proxy is a loopback TCP proxy in front of the shared server, with faults that a test switches on.
//
//	proxy := pgtest.NewProxy(t)
//	pool := pgtest.Pool(t, proxy.Route)
type Proxy struct {
	listener         net.Listener
	network, address string
	running          sync.WaitGroup

	mu       sync.Mutex
	links    map[*link]struct{}
	refusing bool
	silence  chan struct{} // not nil while silent; closed to end the silence
	trap     *commitTrap
}

// NewProxy starts a proxy that stops when the test ends.
func NewProxy(t testing.TB) *Proxy {
	t.Helper()
	require.NoError(t, shared.start())
	target, err := pgconn.ParseConfig(DSN())
	require.NoError(t, err)
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)

	p := &Proxy{listener: listener, links: map[*link]struct{}{}}
	p.network, p.address = pgconn.NetworkAddress(target.Host, target.Port)
	p.running.Go(p.accept)
	// The test's context ends before any cleanup runs, so none of them has to sit out a fault.
	context.AfterFunc(t.Context(), p.Restore)
	t.Cleanup(func() {
		_ = listener.Close()
		p.Refuse()
		p.running.Wait()
	})
	return p
}

// Route sends a pool's connections through the proxy, without TLS. Pass it to [Pool] or [Connect].
func (p *Proxy) Route(config *pgxpool.Config) {
	config.ConnConfig.TLSConfig, config.ConnConfig.Fallbacks = nil, nil
	config.ConnConfig.DialFunc = func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", p.listener.Addr().String())
	}
}

// Cut closes every open connection. New ones are still accepted.
func (p *Proxy) Cut() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for l := range p.links {
		l.close()
	}
}

// Refuse is an outage: it closes every open connection, and every new one until [Proxy.Restore].
func (p *Proxy) Refuse() {
	p.mu.Lock()
	p.refusing = true
	p.mu.Unlock()
	p.Cut()
}

// Silence is a partition: connections, old and new, stay open, and nothing passes either way. [Proxy.Restore] delivers
// what was held back, as TCP would. Call [Proxy.Cut] first to lose it.
func (p *Proxy) Silence() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.silence == nil {
		p.silence = make(chan struct{})
	}
}

// Restore ends [Proxy.Refuse] and [Proxy.Silence].
func (p *Proxy) Restore() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.refusing = false
	if p.silence != nil {
		close(p.silence)
		p.silence = nil
	}
}

// DropNextCommitReply lets the next COMMIT statement succeed, and closes its connection before the client hears so.
// The returned channel is closed when that has happened.
func (p *Proxy) DropNextCommitReply() <-chan struct{} { return p.DropCommitReplyOf("") }

// DropCommitReplyOf does the same to the next transaction that commits after running a statement whose text contains
// fragment. The transaction may be implicit: a lone statement, or a batch.
func (p *Proxy) DropCommitReplyOf(fragment string) <-chan struct{} {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.trap = &commitTrap{fragment: fragment, sprung: make(chan struct{})}
	return p.trap.sprung
}

func (p *Proxy) accept() {
	for {
		client, err := p.listener.Accept()
		if err != nil {
			return
		}
		p.running.Go(func() { p.serve(client) })
	}
}

func (p *Proxy) serve(client net.Conn) {
	server, err := (&net.Dialer{Timeout: Patience}).DialContext(context.Background(), p.network, p.address)
	if err != nil {
		_ = client.Close()
		return
	}
	l := newLink(p, client, server)
	defer l.close()

	p.mu.Lock()
	refusing := p.refusing
	p.links[l] = struct{}{}
	p.mu.Unlock()
	if !refusing {
		l.run()
	}
	p.mu.Lock()
	delete(p.links, l)
	p.mu.Unlock()
}

// awaitSound returns when the proxy is not silent, or when closed is.
func (p *Proxy) awaitSound(closed <-chan struct{}) {
	p.mu.Lock()
	silence := p.silence
	p.mu.Unlock()
	if silence != nil {
		select {
		case <-silence:
		case <-closed:
		}
	}
}
