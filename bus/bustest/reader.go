package bustest

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/parcelflow/waybill/bus"
)

// journal records the messages that handlers accepted.
type journal struct {
	mu     sync.Mutex
	copies map[string]int
	firsts []bus.Message
}

func newJournal() *journal { return &journal{copies: map[string]int{}} }

func (j *journal) handle(_ context.Context, batch []bus.Message) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, m := range batch {
		if j.copies[label(m)]++; j.copies[label(m)] == 1 {
			j.firsts = append(j.firsts, m)
		}
	}
	return nil
}

// count says how many of the messages were handled at least so many times.
func (j *journal) count(messages []bus.Message, times int) (n int) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, m := range messages {
		if j.copies[label(m)] >= times {
			n++
		}
	}
	return n
}

func (j *journal) firstCopies() []bus.Message {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.firsts)
}

// reader is a running call to Subscribe.
type reader struct {
	ctx    context.Context
	cancel context.CancelFunc
	done   chan struct{}
	err    error
}

func (r *reader) returned() bool {
	select {
	case <-r.done:
		return true
	default:
		return false
	}
}

func (tr *trial) subscribe(sub bus.Subscription, handle func(context.Context, []bus.Message) error) *reader {
	ctx, cancel := context.WithCancel(tr.t.Context())
	r := &reader{ctx: ctx, cancel: cancel, done: make(chan struct{})}
	tr.readers = append(tr.readers, r)
	go func() {
		defer close(r.done)
		r.err = tr.Subscriber.Subscribe(ctx, sub, handle)
	}()
	return r
}

// record subscribes with a handler that accepts everything.
func (tr *trial) record(sub bus.Subscription) *journal {
	j := newJournal()
	tr.subscribe(sub, j.handle)
	return j
}

func (tr *trial) stop(r *reader) {
	tr.t.Helper()
	tr.readers = slices.DeleteFunc(tr.readers, func(other *reader) bool { return other == r })
	r.cancel()
	select {
	case <-r.done:
	case <-time.After(patience):
		tr.failf("Subscribe did not return after its context ended")
	}
	if r.err != nil && !tr.t.Failed() {
		tr.failf("Subscribe returned %v, want nil", r.err)
	}
}

func (tr *trial) stopReaders() {
	for _, r := range tr.readers {
		r.cancel()
	}
	for len(tr.readers) > 0 {
		tr.stop(tr.readers[0])
	}
}

func (tr *trial) expectRunning() {
	tr.t.Helper()
	for _, r := range tr.readers {
		if r.returned() && r.ctx.Err() == nil {
			tr.failf("Subscribe returned before its context ended, with error: %v", r.err)
		}
	}
}

// await waits for a handler to signal its first call.
func (tr *trial) await(called context.Context) {
	tr.t.Helper()
	tr.eventually(func() error {
		tr.expectRunning()
		if called.Err() == nil {
			return errNeverCalled
		}
		return nil
	})
}

// expect waits until the journal has every message, each key's in the given
// order unless the broker keeps none.
func (tr *trial) expect(j *journal, want []bus.Message) {
	tr.t.Helper()
	tr.eventually(func() error {
		tr.expectRunning()
		if n := j.count(want, 1); n < len(want) {
			return fmt.Errorf("%d of %d accepted messages were never handled", len(want)-n, len(want))
		}
		return nil
	})

	arrived := map[string]int{}
	firsts := j.firstCopies()
	for i, m := range firsts {
		arrived[label(m)] = i
	}
	previous := map[stream]string{}
	for _, m := range want {
		if got := firsts[arrived[label(m)]]; streamOf(got) != streamOf(m) {
			tr.failf("%s arrived with topic and key %q, want %q", label(m), streamOf(got), streamOf(m))
		}
		if before, ok := previous[streamOf(m)]; ok && !tr.Unordered && arrived[label(m)] < arrived[before] {
			tr.failf("out of order: %s was handled before %s, and both have key %q", label(m), before, m.Key)
		}
		previous[streamOf(m)] = label(m)
	}
}
