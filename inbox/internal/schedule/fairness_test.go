package schedule

import (
	"math"
	"slices"
	"testing"
	"time"
)

const (
	second = time.Second
	always = math.MaxInt
)

var quick = handler{takes: ms}

// sendMany deals events out over new streams.
func (p *partition) sendMany(tenant string, events, streams int, h handler) (sent []*message) {
	first := len(p.lines)
	for range streams {
		p.newLine(tenant)
	}
	for i := range events {
		sent = append(sent, p.send(p.lines[first+i%streams], h))
	}
	return sent
}

// trickle sends 50 events a second for a while, and returns the longest that one waited to start.
func (p *partition) trickle(tenant string, h handler, d time.Duration) time.Duration {
	p.Helper()
	var sent []*message
	for range d / (20 * ms) {
		sent = append(sent, p.send(p.newLine(tenant), h))
		p.run(20 * ms)
	}
	return p.longestWait(sent)
}

func (w *world) longestWait(sent []*message) (longest time.Duration) {
	w.Helper()
	for _, m := range sent {
		if !w.runUntil(time.Hour, func() bool { return m.tries > 0 }) {
			w.Fatal("an event never started")
		}
		longest = max(longest, m.startedAt.Sub(m.sentAt))
	}
	return longest
}

func (w *world) wantUnder(what string, got, limit time.Duration) {
	w.Helper()
	if w.Logf("%s: %v", what, got); got >= limit {
		w.Errorf("want under %v", limit)
	}
}

func onDefaults(t *testing.T) *partition { return newWorld(t, defaults(), 1).newPartition(500) }

func forBothKinds(t *testing.T, test func(p *partition, call bool)) {
	t.Run("transactions", func(t *testing.T) { test(onDefaults(t), false) })
	t.Run("calls", func(t *testing.T) { test(onDefaults(t), true) })
}

func TestASlowStreamKeepsNoOtherWaiting(t *testing.T) {
	for _, takes := range []time.Duration{4 * second, time.Hour} {
		for _, other := range []string{"slow", "other"} {
			forBothKinds(t, func(p *partition, call bool) {
				slow := p.newLine("slow")
				for i := range 20 {
					p.after(time.Duration(i)*second/2, func() { p.send(slow, handler{takes: takes, call: call}) })
				}
				p.wantUnder("wait", p.trickle(other, handler{takes: ms, call: call}, 10*second), 300*ms)
			})
		}
	}
}

func TestATenantThatAlwaysTimesOutKeepsNoOtherWaiting(t *testing.T) {
	for name, newEvents := range map[string]int{"with new events": 5000, "with only retries": 100} {
		t.Run(name, func(t *testing.T) {
			forBothKinds(t, func(p *partition, call bool) {
				p.sendMany("down", newEvents, newEvents, handler{takes: 5 * second, failures: always, call: call})
				p.run(5*second + patience) // its first timeout
				p.wantUnder("wait", p.trickle("other", handler{takes: ms, call: call}, 2*time.Minute), 300*ms)
			})
		})
	}
}

func TestSeveralTenantsThatTimeOutKeepNoOtherWaiting(t *testing.T) {
	forBothKinds(t, func(p *partition, call bool) {
		for _, tenant := range []string{"a", "b", "c"} {
			p.sendMany(tenant, 1000, 1000, handler{takes: 5 * second, failures: always, call: call})
		}
		p.run(11 * second)
		p.wantUnder("wait", p.trickle("other", handler{takes: ms, call: call}, 30*second), 300*ms)
	})
}

func TestAHealthyEventFollowsItsTenantsFailuresAtOnce(t *testing.T) {
	forBothKinds(t, func(p *partition, call bool) {
		p.sendMany("a", 200, 200, handler{takes: ms, failures: always, call: call})
		p.wantUnder("wait", p.trickle("a", handler{takes: ms, call: call}, 10*second), 100*ms)
	})
}

func TestRetriesThatHangLeaveSlotsToTheirTenantsNewEvents(t *testing.T) {
	p := onDefaults(t)
	failing := p.sendMany("a", 100, 100, handler{takes: ms, failures: always})
	p.run(500 * ms)
	for _, m := range failing {
		m.takes = time.Minute
	}
	p.wantUnder("wait", p.trickle("a", quick, 10*second), 300*ms)
}

func TestOthersKeepUpBesideAFloodOfRetries(t *testing.T) {
	p := onDefaults(t)
	for range 3000 {
		p.send(p.newLine("a"), quick)
		p.send(p.newLine("a"), handler{takes: ms, failures: always})
	}
	p.run(3 * second)
	p.wantUnder("wait of another tenant", p.trickle("b", quick, 5*second), 300*ms)
	p.wantUnder("wait of the same tenant", p.trickle("a", quick, 5*second), 300*ms)
}

func TestABurstIsSetAsideSoThatOthersAreReached(t *testing.T) {
	const events, takes = 20_000, 5 * ms
	alone := events * takes / 6
	for _, shape := range []struct{ streams, batchSize int }{{20, 500}, {1000, 100}, {1000, 4000}, {events, 500}} {
		p := newWorld(t, defaults(), 1).newPartition(shape.batchSize)
		start := p.now
		p.sendMany("burst", events, shape.streams, handler{takes: takes})
		p.wantUnder("wait", p.trickle("other", quick, 5*second), alone/10+paceWindow) // noticing takes as long for a larger one
		p.finish()
		p.wantUnder("the burst's time", p.now.Sub(start), alone*12/10)
	}
}

func TestABurstOfQuickerEventsIsSetAsideOnlyIfThereAreOtherTenants(t *testing.T) {
	for _, hasOthers := range []bool{false, true} {
		p := onDefaults(t)
		if hasOthers {
			p.trickle("other", quick, second)
		}
		p.sendMany("burst", 20_000, 1000, handler{takes: ms})
		if p.finish(); p.stores > 0 != hasOthers {
			t.Errorf("with other tenants: %v; orders to set aside: %d", hasOthers, p.stores)
		}
	}
}

func TestAfterABurstSteadyTrafficIsNotSetAside(t *testing.T) {
	p := onDefaults(t)
	p.sendMany("a", 3000, 3000, handler{takes: 5 * ms})
	p.trickle("a", handler{takes: 20 * ms}, 10*second)
	before := p.stores
	if p.trickle("a", handler{takes: 20 * ms}, second); before == 0 || p.stores > before {
		t.Errorf("%d orders to set aside during the burst, and %d long after it", before, p.stores-before)
	}
}

func TestAPlainBacklogStaysWithTheBroker(t *testing.T) {
	p := onDefaults(t)
	p.sendMany("a", 20_000, 1000, handler{takes: ms / 2})
	if p.finish(); p.stores > 0 {
		t.Errorf("%d orders to set aside", p.stores)
	}
}

func TestPastATenantsLimitTheRestStaysWithTheBroker(t *testing.T) {
	rows, bytes := defaults(), defaults()
	rows.BacklogRows, bytes.BacklogBytes = 100, 100*1000
	for _, config := range []Config{rows, bytes} {
		p := newWorld(t, config, 1).newPartition(50)
		p.sendMany("a", 1000, 3, handler{takes: 200 * ms})
		most := 0
		p.runUntil(time.Hour, func() bool { most = max(most, len(p.backlog)); return p.unapplied == 0 })
		if most != 100 || p.unapplied > 0 {
			t.Errorf("the backlog reached %d rows, want 100, and %d events were not applied", most, p.unapplied)
		}
	}
}

func TestASingleHealthyTenantUsesEverySlot(t *testing.T) {
	p := onDefaults(t)
	p.sendMany("a", 6400, 6400, handler{takes: 150 * ms, call: true})
	p.wantUnder("time", p.finish(), 6400/64*150*ms*11/10)
	if p.mostJobs != 64 {
		t.Errorf("%d calls ran at once, want 64", p.mostJobs)
	}
}

func TestASingleTenantsSlowFailureLeavesItEverySlot(t *testing.T) {
	p := onDefaults(t)
	p.sendMany("a", 1, 1, handler{takes: 50 * ms, failures: 1})
	p.run(200 * ms)
	p.sendMany("a", 6, 6, handler{takes: 30 * second})
	if p.run(500 * ms); p.mostJobs != 6 {
		t.Errorf("%d handlers ran at once, want 6", p.mostJobs)
	}
	p.wantUnder("a newcomer's wait", p.trickle("b", quick, second), 300*ms)
}

func TestASlowTenantLeavesSlotsOnceThereAreOthers(t *testing.T) {
	forBothKinds(t, func(p *partition, call bool) {
		p.trickle("other", handler{takes: ms, call: call}, second)
		p.sendMany("slow", 400, 400, handler{takes: time.Minute, call: call})
		p.wantUnder("wait", p.trickle("other", handler{takes: ms, call: call}, 5*second), 300*ms)
	})
}

func TestTenantsTakeTurns(t *testing.T) {
	p := onDefaults(t)
	p.sendMany("large", 5000, 5000, handler{takes: 20 * ms})
	p.run(2 * second)
	// With half of the slots, these take two seconds.
	p.wantUnder("wait", p.longestWait(p.sendMany("small", 300, 300, handler{takes: 20 * ms})), 3*second)
}

func TestNewEventsGoBeforeRetriesAndNeitherStarves(t *testing.T) {
	p := onDefaults(t)
	failing := p.sendMany("a", 1000, 1000, handler{takes: 20 * ms, failures: always})
	p.longestWait(failing)
	tries := func() (sum int) {
		for _, m := range failing {
			sum += m.tries
		}
		return sum
	}
	fresh := p.sendMany("a", 5000, 5000, handler{takes: 20 * ms})
	before := tries()
	p.run(10 * second)
	retried, applied := tries()-before, len(slices.DeleteFunc(fresh, func(m *message) bool { return !m.isApplied() }))
	if retried < applied/20 || retried > applied/2 {
		t.Errorf("%d retries ran beside %d new events", retried, applied)
	}
}

func TestARestartTakesUpTheBacklogAtFullSpeed(t *testing.T) {
	p := onDefaults(t)
	p.sendMany("a", 6000, 600, handler{takes: 10 * ms})
	p.runUntil(time.Minute, func() bool { return len(p.unacked) == 0 })
	// All but the database is lost.
	p.agenda, p.wakeAt, p.jobs, p.s = nil, time.Time{}, map[int]int{}, New(defaults())
	for _, l := range p.lines {
		l.held = 0
	}
	ideal := time.Duration(p.unapplied) * 10 * ms / 6
	p.tell(p.s.Start)
	p.wantUnder("time", p.finish(), ideal*12/10)
}

func TestATenantsLimitHoldsWhileItHasRetries(t *testing.T) {
	config := defaults()
	config.BacklogRows = 100
	p := newWorld(t, config, 1).newPartition(500)
	p.sendMany("a", 500, 500, handler{takes: 50 * ms, failures: always})
	p.sendMany("a", 5000, 5000, handler{takes: 50 * ms})
	for range 200 {
		if p.run(patience); len(p.backlog) > 200 {
			t.Fatalf("%d rows are set aside", len(p.backlog))
		}
	}
}
