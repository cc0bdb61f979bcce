package inbox

import (
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/retry"
)

// outages notices a handler whose dependency is down. Its events are then
// parked untried, but for a probe now and then, and its failures spend no
// attempts. Each tenant is judged on its own, so that one tenant's bad events
// never hold back another's.
type outages struct {
	threshold int
	logger    *slog.Logger
	// troubled lets healthy traffic skip the lock.
	troubled atomic.Bool

	mu sync.Mutex
	// streaks counts each handler's new events that failed in a row, over all tenants.
	streaks  map[*handler]int
	circuits map[circuitKey]*circuit
}

type circuitKey struct {
	handler *handler
	tenant  string
}

type circuit struct {
	streak int
	// outSince is zero until the streak counts as an outage.
	outSince, nextProbe time.Time
}

func circuitOf(d *delivery) circuitKey { return circuitKey{d.route.handler, d.event.TenantID} }

func (o *outages) failed(d *delivery) {
	// Retries do not count, or a few bad events would look like an outage for ever.
	isRetry := d.row != nil && (d.row.Attempts > 0 || d.row.Deferrals > 0 && d.row.Cause != deadletter.Outage)
	if class, _ := classOf(d.failure); o.threshold < 0 || isRetry || class != unknown && class != transient {
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	key := circuitOf(d)
	if o.circuits[key] == nil {
		o.circuits[key] = &circuit{}
	}
	c := o.circuits[key]
	c.streak++
	o.streaks[key.handler]++
	o.troubled.Store(true)
	if c.outSince.IsZero() && max(c.streak, o.streaks[key.handler]) >= o.threshold {
		c.outSince = time.Now()
		o.logger.Warn("nearly all events are failing: probing until one succeeds", "type", d.event.EventType, "tenant", key.tenant)
	}
}

func (o *outages) succeeded(d *delivery) {
	if !o.troubled.Load() {
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.circuits, circuitOf(d))
	delete(o.streaks, d.route.handler)
	o.troubled.Store(len(o.circuits) > 0)
}

// during calls fn if the event's handler and tenant are in an outage.
func (o *outages) during(d *delivery, fn func(c *circuit, age time.Duration)) {
	if !o.troubled.Load() {
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if c := o.circuits[circuitOf(d)]; c != nil && !c.outSince.IsZero() {
		fn(c, time.Since(c.outSince))
	}
}

// delay returns how long to park an event, or 0 if there is no outage.
func (o *outages) delay(d *delivery) (delay time.Duration) {
	o.during(d, func(_ *circuit, age time.Duration) {
		delay = retry.Delay(1, max(age/4, 200*time.Millisecond), 5*time.Minute)
	})
	return delay
}

// holdsBack reports whether the event must be parked untried. If it says no
// during an outage, the event is the probe.
func (o *outages) holdsBack(d *delivery) (held bool) {
	o.during(d, func(c *circuit, age time.Duration) {
		if held = !d.probes && time.Now().Before(c.nextProbe); !held {
			d.probes = true
			c.nextProbe = time.Now().Add(min(max(age/10, 100*time.Millisecond), 10*time.Second))
		}
	})
	return held
}
