// Package schedule decides which of a consumer's events run next, which are set
// aside, and when a batch may be acknowledged.
//
// It is a state machine. Arrivals, reports and the time go in, and
// [Scheduler.Next] returns the orders that follow from them. It does no I/O,
// starts no goroutine and reads no clock. The caller serialises all calls.
package schedule

import (
	"slices"
	"time"
)

// patience is how long one piece of work may keep other work waiting.
const patience = 100 * time.Millisecond

// Config is fixed for the life of a scheduler.
type Config struct {
	// Lanes are the separate sets of slots. [Event.Lane] is an index into them.
	Lanes []Lane
	// A job has at most JobSize events, and about JobTime of work.
	JobSize int
	JobTime time.Duration
	// MixTenants lets one job have events of several tenants.
	MixTenants bool
	// BacklogRows and BacklogBytes limit what is set aside for each tenant.
	BacklogRows, BacklogBytes int64
}

// Orders is what the caller must do now. It answers each order when it is done.
type Orders struct {
	// Jobs are answered by [Scheduler.Report] for each event, and by [Scheduler.Release].
	Jobs []*Job
	// SetAside is answered by [Scheduler.Stored].
	SetAside *SetAside
	// Exchange is answered by [Scheduler.Exchanged].
	Exchange *Exchange
	// Ended are the batches that need nothing more.
	Ended []*Batch
	// WakeAt is when to call Next again if nothing happens first. It may be zero.
	WakeAt time.Time
}

// Scheduler holds the events that a consumer has in memory.
type Scheduler struct {
	config  Config
	lanes   []*lane
	streams map[Key]*stream
	tenants map[string]*tenant
	// sleeping has the streams that wait for their wakeAt.
	sleeping []*stream
	// batches have events with neither an outcome nor a stored copy.
	batches  []*Batch
	measured measurement

	// toStore waits for the next SetAside order. Only one is out at a time.
	toStore []*Event
	storing bool
	stored  storedWork

	// lastTenant sent the latest event. Until sharedUntil, the consumer counts
	// as having several tenants.
	lastTenant  string
	sharedUntil time.Time
	sweepAt     time.Time

	now    time.Time
	orders Orders
}

// New returns a scheduler with nothing to do.
func New(config Config) *Scheduler {
	s := &Scheduler{config: config, streams: map[Key]*stream{}, tenants: map[string]*tenant{}}
	s.stored.leased = map[Key]*stream{}
	for _, l := range config.Lanes {
		s.lanes = append(s.lanes, &lane{Lane: l})
	}
	return s
}

// Next returns the orders that follow from all input so far.
func (s *Scheduler) Next(now time.Time) Orders {
	s.now = now
	s.wakeStreams()
	for _, l := range s.lanes {
		s.startJobs(l)
	}
	for _, b := range s.batches {
		s.review(b)
	}
	s.orderSetAside()
	s.orderExchange()
	s.batches = slices.DeleteFunc(s.batches, func(b *Batch) bool {
		if b.open == 0 {
			s.stopMeasuring(b)
			b.Events = nil // a job that outlives the batch must not keep all of it in memory
			s.orders.Ended = append(s.orders.Ended, b)
		}
		return b.open == 0
	})
	s.forgetIdleTenants()

	orders := s.orders
	s.orders = Orders{}
	return orders
}

// reached reports whether a time has come. If not, it asks to be woken then.
func (s *Scheduler) reached(at time.Time) bool {
	if !at.After(s.now) {
		return true
	}
	if s.orders.WakeAt.IsZero() || at.Before(s.orders.WakeAt) {
		s.orders.WakeAt = at
	}
	return false
}
