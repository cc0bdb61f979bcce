package schedule

import (
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"slices"
	"sort"
	"testing"
	"time"
)

const ms = time.Millisecond

var errFault = errors.New("injected fault")

// world is a scheduler among models of all that surrounds it, in simulated
// time. The models fail the test when an order breaks a promise.
type world struct {
	*testing.T
	s      *Scheduler
	random *rand.Rand
	// faultRate is the chance that one use of the database fails.
	faultRate float64
	// hadFaults excuses gaps, and leases that are left to expire.
	hadFaults bool

	now, wakeAt time.Time
	agenda      []appointment
	// orders counts the orders since countedAt, when something was last achieved.
	orders    int
	countedAt time.Time

	lines     []*line
	unapplied int
	// backlog and parked are the tables. The backlog is in the order of storing.
	backlog, parked []*message
	// jobs counts the running jobs of each lane, and mostJobs is the peak of any.
	jobs     map[int]int
	mostJobs int
	// stores counts the SetAside orders.
	stores int
}

type appointment struct {
	at time.Time
	do func()
}

// line is a stream, as the database and the runner see it.
type line struct {
	key      Key
	tenant   string
	messages []*message
	position int64
	leased   bool
	// Another replica has the stream until elsewhereUntil.
	elsewhereUntil time.Time
	// job has held events of the stream that it has yet to report.
	job  *Job
	held int
}

// handler is how a message's handler behaves.
type handler struct {
	takes    time.Duration
	failures int
	// call makes it an outside call, in lane 1.
	call bool
}

type message struct {
	handler
	line     *line
	sequence int64
	tries    int
	// Each time is zero until that has happened, or while it is not so.
	sentAt, startedAt, appliedAt, storedAt, dueAt time.Time
	isParked                                      bool
}

func (m *message) isApplied() bool  { return m.sequence <= m.line.position }
func (m *message) hasOutcome() bool { return m.isApplied() || m.isParked }
func (m *message) isStored() bool   { return !m.storedAt.IsZero() }

func (m *message) event() *Event {
	e := &Event{Stream: m.line.key, Tenant: m.line.tenant, Sequence: m.sequence, Bytes: 1000, Call: m.call, Payload: m}
	if m.call {
		e.Lane = 1
	}
	return e
}

func messageOf(e *Event) *message { return e.Payload.(*message) }

// defaults is what a consumer with a pool of 12 and one outside handler has.
func defaults() Config {
	return Config{
		Lanes:   []Lane{{Slots: 6, Spare: 1}, {Slots: 64}},
		JobSize: 64, JobTime: 50 * ms, MixTenants: true, BacklogRows: 500_000, BacklogBytes: 1 << 30,
	}
}

func newWorld(t *testing.T, config Config, seed uint64) *world {
	w := &world{T: t, s: New(config), random: rand.New(rand.NewPCG(seed, 0)), now: time.Unix(1e9, 0), jobs: map[int]int{}}
	w.tell(w.s.Start)
	return w
}

func (w *world) newLine(tenant string) *line {
	l := &line{tenant: tenant}
	binary.BigEndian.PutUint64(l.key[:], uint64(len(w.lines)))
	w.lines = append(w.lines, l)
	return l
}

func (w *world) lineOf(key Key) *line { return w.lines[binary.BigEndian.Uint64(key[:])] }

func (w *world) after(d time.Duration, do func()) {
	at := w.now.Add(d)
	i := sort.Search(len(w.agenda), func(i int) bool { return !w.agenda[i].at.After(at) })
	w.agenda = slices.Insert(w.agenda, i, appointment{at, do}) // the soonest is last
}

// runUntil lets time pass, and reports whether the condition came true within the limit.
func (w *world) runUntil(limit time.Duration, condition func() bool) bool {
	end := w.now.Add(limit)
	for !condition() {
		last := len(w.agenda) - 1
		if last < 0 || w.agenda[last].at.After(end) {
			w.now = end
			return false
		}
		next := w.agenda[last]
		w.agenda, w.now = w.agenda[:last], next.at
		next.do()
	}
	return true
}

func (w *world) run(d time.Duration) { w.runUntil(d, func() bool { return false }) }

// finish runs until every message is applied, and returns how long that took.
func (w *world) finish() time.Duration {
	w.Helper()
	start := w.now
	if !w.runUntil(time.Hour, func() bool { return w.unapplied == 0 }) {
		w.Fatalf("%d events are stuck: %d in the backlog, %d parked", w.unapplied, len(w.backlog), len(w.parked))
	}
	return w.now.Sub(start)
}

func (w *world) fails() bool {
	fails := w.random.Float64() < w.faultRate
	w.hadFaults = w.hadFaults || fails
	return fails
}

func (w *world) upTo(d time.Duration) time.Duration { return time.Duration(w.random.Int64N(int64(d))) }

// tell does what the engine does with any news.
func (w *world) tell(news func()) {
	news()
	orders := w.s.Next(w.now)
	for _, job := range orders.Jobs {
		w.startJob(job)
	}
	if orders.SetAside != nil {
		w.setAside(orders.SetAside)
	}
	if orders.Exchange != nil {
		w.exchange(orders.Exchange)
	}
	for _, b := range orders.Ended {
		w.after(0, b.Payload.(*delivery).ended)
	}
	if at := orders.WakeAt; !at.IsZero() && (!w.wakeAt.After(w.now) || at.Before(w.wakeAt)) {
		w.wakeAt = at
		w.after(at.Sub(w.now), func() {
			if w.wakeAt.Equal(at) {
				w.wakeAt = time.Time{}
				w.countOrder()
				w.tell(func() {})
			}
		})
	}
}

func (w *world) countOrder() {
	if w.now.Sub(w.countedAt) > time.Second {
		w.achieved()
	}
	if w.orders++; w.orders > 300 {
		w.Fatalf("a busy loop: %d orders in %v achieved nothing", w.orders, w.now.Sub(w.countedAt))
	}
}

func (w *world) achieved() { w.orders, w.countedAt = 0, w.now }

// partition is a broker that delivers one batch at a time, and again if that fails.
type partition struct {
	*world
	batchSize int
	// patient delivers as Apply does.
	patient  bool
	unacked  []*message
	delivery *delivery
}

type delivery struct {
	batch     *Batch
	withdrawn bool
	ended     func()
}

func (w *world) newPartition(batchSize int) *partition {
	return &partition{world: w, batchSize: batchSize}
}

func (p *partition) send(l *line, h handler) *message {
	m := &message{handler: h, line: l, sequence: int64(len(l.messages) + 1), sentAt: p.now}
	l.messages, p.unacked = append(l.messages, m), append(p.unacked, m)
	if p.unapplied++; len(p.unacked) == 1 {
		p.after(ms, p.deliver)
	}
	return m
}

func (p *partition) deliver() {
	messages := p.unacked[:min(len(p.unacked), p.batchSize)]
	b := &Batch{Impatient: !p.patient}
	for _, m := range messages {
		b.Events = append(b.Events, m.event())
	}
	p.delivery = &delivery{batch: b, ended: func() {
		p.delivery = nil
		if b.Err == nil && slices.ContainsFunc(messages, func(m *message) bool { return !m.hasOutcome() && !m.isStored() }) {
			p.Fatal("a batch was acknowledged with an event that is neither done nor stored")
		}
		if b.open != 0 || slices.Max(b.queued) != 0 {
			p.Fatalf("a batch ended with %d events open and %d queued", b.open, b.queued)
		}
		if b.Err != nil || p.fails() { // or the acknowledgement is lost
			p.after(100*ms, p.deliver)
		} else if p.unacked = p.unacked[len(messages):]; len(p.unacked) > 0 {
			p.after(ms, p.deliver)
		}
	}}
	b.Payload = p.delivery
	p.achieved()
	p.tell(func() { p.s.Arrive(p.now, b) })
}

func (p *partition) withdraw() {
	if d := p.delivery; d != nil {
		d.withdrawn = true
		p.tell(func() { p.s.Withdraw(d.batch, errFault) })
	}
}
