package pgtest

import (
	"bufio"
	"encoding/binary"
	"io"
	"net"
	"strings"
	"sync"
)

// commitTrap waits for one commit, to lose its reply.
type commitTrap struct {
	fragment string // empty for any COMMIT statement
	sprung   chan struct{}
}

// link is one proxied connection. It follows PostgreSQL's wire protocol far enough to see which statements run, and
// when their transaction commits.
type link struct {
	proxy          *Proxy
	client, server net.Conn
	closed         chan struct{}
	close          func()

	statements map[string]string // the text of prepared statements, by name
	matched    *commitTrap       // the trap whose fragment the open transaction has run; guarded by proxy.mu
}

func newLink(proxy *Proxy, client, server net.Conn) *link {
	l := &link{proxy: proxy, client: client, server: server, closed: make(chan struct{}), statements: map[string]string{}}
	l.close = sync.OnceFunc(func() {
		_, _ = client.Close(), server.Close()
		close(l.closed)
	})
	return l
}

func (l *link) run() {
	var directions sync.WaitGroup
	directions.Go(func() { l.forward(l.client, l.server, 0, l.passRequest) }) // the first request has no type byte
	directions.Go(func() { l.forward(l.server, l.client, 1, l.passReply) })
	directions.Wait()
}

// forward copies messages until either side closes or pass says no.
func (l *link) forward(from, to net.Conn, typeSize int, pass func(kind byte, body []byte) bool) {
	defer l.close()
	defer l.proxy.awaitSound(l.closed) // in silence, the other side does not learn of a close either
	in, out := bufio.NewReader(from), bufio.NewWriter(to)
	for ; ; typeSize = 1 {
		headerSize := typeSize + 4
		header, err := in.Peek(headerSize)
		if err != nil {
			return
		}
		message := make([]byte, typeSize+int(binary.BigEndian.Uint32(header[typeSize:])))
		if _, err := io.ReadFull(in, message); err != nil {
			return
		}
		l.proxy.awaitSound(l.closed)
		if !pass(message[0], message[headerSize:]) {
			return
		}
		if _, err := out.Write(message); err != nil {
			return
		}
		if in.Buffered() == 0 && out.Flush() != nil {
			return
		}
	}
}

func (l *link) passRequest(kind byte, body []byte) bool {
	first, rest, _ := strings.Cut(string(body), "\x00")
	second, _, _ := strings.Cut(rest, "\x00")
	switch kind {
	case 'P': // Parse: name, text
		l.statements[first] = second
	case 'B': // Bind: portal, name
		l.ran(l.statements[second])
	case 'Q': // Query: text
		l.ran(first)
	}
	return true
}

func (l *link) ran(sql string) {
	l.proxy.mu.Lock()
	defer l.proxy.mu.Unlock()
	if trap := l.proxy.trap; trap != nil && trap.fragment != "" && strings.Contains(sql, trap.fragment) {
		l.matched = trap
	}
}

func (l *link) passReply(kind byte, body []byte) bool {
	l.proxy.mu.Lock()
	defer l.proxy.mu.Unlock()
	trap := l.proxy.trap
	if trap == nil {
		return true
	}
	var (
		commit   = kind == 'C' && string(body) == "COMMIT\x00"
		rollback = kind == 'C' && string(body) == "ROLLBACK\x00" || kind == 'E'
		idle     = kind == 'Z' && string(body) == "I"
	)
	if rollback {
		l.matched = nil
	}
	if commit && trap.fragment == "" || (commit || idle) && l.matched == trap {
		l.proxy.trap = nil
		close(trap.sprung)
		return false
	}
	return true
}
