package decide

import (
	"cmp"
	"maps"
	"sync"
	"time"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/inbox/internal/work"
)

// longestOutage is how long attempts are spared. Events that always fail must
// become dead letters even if no good one ever comes to show that they are at fault.
const longestOutage = 24 * time.Hour

// loadTime allows for a row's ParkedAt, which is late by as long as loading it took.
const loadTime = 5 * time.Second

// Outages notices a handler whose dependency is down, for one tenant or for
// all. It is safe for concurrent use.
type Outages struct {
	// Threshold is how many failures in a row make an outage. Below 1, none do.
	Threshold int

	mu       sync.Mutex
	handlers map[*work.Handler]*handlerHealth
}

type handlerHealth struct {
	// all counts failures since the handler last succeeded for any tenant, and counted how many of those each tenant had.
	all     streak
	counted map[string]int
	tenants map[string]*streak
	sweptAt time.Time
}

type streak struct {
	failures int
	// since is set once the streak is an outage.
	since time.Time
	// succeededAt is when the streak before it ended, and seenAt when the handler last ran.
	succeededAt, seenAt time.Time
}

// add reports whether these failures begin an outage.
func (s *streak) add(failures, threshold int, now time.Time) bool {
	if s.failures += failures; s.failures < threshold || !s.since.IsZero() {
		return false
	}
	s.since = now
	return true
}

// of returns the state of the event's handler, and that for its tenant.
func (o *Outages) of(e *work.Event, now time.Time) (*handlerHealth, *streak) {
	if o.handlers == nil {
		o.handlers = map[*work.Handler]*handlerHealth{}
	}
	h := o.handlers[e.Route.Handler]
	if h == nil {
		h = &handlerHealth{tenants: map[string]*streak{}, counted: map[string]int{}}
		o.handlers[e.Route.Handler] = h
	}
	if now.Sub(h.sweptAt) > time.Hour {
		h.sweptAt = now
		maps.DeleteFunc(h.tenants, func(_ string, s *streak) bool { return now.Sub(s.seenAt) > 2*longestOutage })
	}
	own := h.tenants[e.TenantID]
	if own == nil {
		own = &streak{}
		h.tenants[e.TenantID] = own
	}
	own.seenAt = now
	return h, own
}

// Failed notes the event's failed run, and reports whether an outage begins with it.
func (o *Outages) Failed(e *work.Event, now time.Time) (begins bool) {
	class, asked := work.ClassOf(e.Failure())
	if o.Threshold < 1 || asked != 0 || class != work.Unknown && class != work.Transient {
		return false
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	h, own := o.of(e, now)
	// Retries do not count, or a few bad events would look like an outage for ever.
	// But one that was parked in an outage brings it to a replica that has seen no success since.
	if row := e.Row; row != nil && row.Attempts+row.Deferrals > 0 {
		return row.Cause == deadletter.Outage && own.succeededAt.Before(row.ParkedAt.Add(-loadTime)) && own.add(o.Threshold, o.Threshold, now)
	}
	begins = own.add(1, o.Threshold, now)
	// One tenant alone cannot make an outage of the whole handler.
	if h.counted[e.TenantID] < o.Threshold/2 {
		h.counted[e.TenantID]++
		begins = h.all.add(1, o.Threshold, now) || begins
	}
	return begins
}

// Succeeded ends the outage of the event's tenant, and that of its whole handler.
func (o *Outages) Succeeded(e *work.Event, now time.Time) {
	o.mu.Lock()
	defer o.mu.Unlock()
	h, own := o.of(e, now)
	h.all, *own = streak{}, streak{succeededAt: now, seenAt: now}
	clear(h.counted)
}

// age returns how long the event's handler has been out for its tenant, if it is.
func (o *Outages) age(e *work.Event, now time.Time) (time.Duration, bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	h, own := o.of(e, now)
	since := cmp.Or(own.since, h.all.since)
	return now.Sub(since), !since.IsZero()
}
