package notification

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
)

// FakeProvider is a [Provider] that only counts. No e-mail leaves the process.
type FakeProvider struct {
	mu   sync.Mutex
	sent map[string]string
	// hung has a channel for each tenant whose calls hang, which is closed when they may go on.
	hung    map[string]chan struct{}
	hanging atomic.Int64
}

// Send implements [Provider].
func (p *FakeProvider) Send(ctx context.Context, tenant, key, _, _ string) (string, error) {
	if err := p.waitWhileHung(ctx, tenant); err != nil {
		return "", err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.sent == nil {
		p.sent = map[string]string{}
	}
	if p.sent[key] == "" {
		p.sent[key] = fmt.Sprint("fake-mail-", len(p.sent)+1)
	}
	return p.sent[key], nil
}

// Sent returns how many e-mails a real provider would have sent.
func (p *FakeProvider) Sent() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.sent)
}

// Hang leaves a tenant's calls unanswered until answer is called.
func (p *FakeProvider) Hang(tenant string) (answer func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.hung == nil {
		p.hung = map[string]chan struct{}{}
	}
	answered := make(chan struct{})
	p.hung[tenant] = answered
	return sync.OnceFunc(func() { close(answered) })
}

// Hanging returns how many calls are waiting for an answer now.
func (p *FakeProvider) Hanging() int { return int(p.hanging.Load()) }

func (p *FakeProvider) waitWhileHung(ctx context.Context, tenant string) error {
	p.mu.Lock()
	answered := p.hung[tenant]
	p.mu.Unlock()
	if answered == nil {
		return nil
	}
	p.hanging.Add(1)
	defer p.hanging.Add(-1)
	select {
	case <-answered:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
