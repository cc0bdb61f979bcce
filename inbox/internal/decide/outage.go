package decide

import (
	"sync"
	"time"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/inbox/internal/work"
)

// longestOutage is how long attempts are spared. Events that always fail must
// become dead letters even if no good one ever comes to show that they are at fault.
const longestOutage = 24 * time.Hour

// Outages notices a handler whose dependency is down, for one tenant or for
// all. It is safe for concurrent use.
type Outages struct {
	// Threshold is how many failures in a row make an outage. Below 1, none do.
	Threshold int

	mu       sync.Mutex
	handlers map[*work.Handler]*handlerHealth
}

type handlerHealth struct {
	// all counts failures since the handler last succeeded for any tenant.
	all     streak
	tenants map[string]*streak
	// counted is how many of those each tenant had.
	counted map[string]int
	// succeeded is set once the handler has worked in this process.
	succeeded bool
}

type streak struct {
	failures int
	// since is set once the streak is an outage.
	since time.Time
}

// add reports whether this failure begins an outage.
func (s *streak) add(threshold int, now time.Time) bool {
	if s.failures++; s.failures != threshold {
		return false
	}
	s.since = now
	return true
}

func (o *Outages) of(h *work.Handler) *handlerHealth {
	if o.handlers[h] == nil {
		if o.handlers == nil {
			o.handlers = map[*work.Handler]*handlerHealth{}
		}
		o.handlers[h] = &handlerHealth{tenants: map[string]*streak{}, counted: map[string]int{}}
	}
	return o.handlers[h]
}

// Failed notes the event's failed run, and reports whether an outage begins with it.
func (o *Outages) Failed(e *work.Event, now time.Time) (begins bool) {
	class, asked := work.ClassOf(e.Failure())
	if o.Threshold < 1 || asked != 0 || class != work.Unknown && class != work.Transient {
		return false
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	h := o.of(e.Route.Handler)
	// Retries do not count, or a few bad events would look like an outage for
	// ever. Those of an outage do after a restart, which must not end it.
	isRetry := e.Row != nil && e.Row.Attempts+e.Row.Deferrals > 0
	if isRetry && (h.succeeded || e.Row.Cause != deadletter.Outage) {
		return false
	}
	if h.tenants[e.TenantID] == nil {
		h.tenants[e.TenantID] = &streak{}
	}
	begins = h.tenants[e.TenantID].add(o.Threshold, now)
	// One tenant alone cannot make an outage of the whole handler.
	if h.counted[e.TenantID] < o.Threshold/2 {
		h.counted[e.TenantID]++
		begins = h.all.add(o.Threshold, now) || begins
	}
	return begins
}

// Succeeded ends the outage of the event's tenant, and that of its whole handler.
func (o *Outages) Succeeded(e *work.Event) {
	o.mu.Lock()
	defer o.mu.Unlock()
	h := o.of(e.Route.Handler)
	h.all, h.succeeded = streak{}, true
	delete(h.tenants, e.TenantID)
	clear(h.counted)
}

// age returns how long the event's handler has been out for its tenant, if it is.
func (o *Outages) age(e *work.Event, now time.Time) (time.Duration, bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	h := o.of(e.Route.Handler)
	since := h.all.since
	if own := h.tenants[e.TenantID]; own != nil && !own.since.IsZero() {
		since = own.since
	}
	return now.Sub(since), !since.IsZero()
}
