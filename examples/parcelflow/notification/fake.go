package notification

import (
	"context"
	"fmt"
	"sync"
)

// FakeProvider is a [Provider] that only counts. No e-mail leaves the process.
type FakeProvider struct {
	mu   sync.Mutex
	sent map[string]string
}

// Send implements [Provider].
func (p *FakeProvider) Send(_ context.Context, key, _, _ string) (string, error) {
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
