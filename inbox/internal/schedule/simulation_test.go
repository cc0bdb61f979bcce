package schedule

import (
	"flag"
	"fmt"
	"slices"
	"strconv"
	"testing"
	"time"
)

var seeds = flag.Uint64("seeds", 200, "how many random worlds to simulate")

// One seed is run again by -run 'TestRandomWorlds.*/^17$'.
func TestRandomWorldsLoseNothingAndLeaveNothingBehind(t *testing.T) {
	for seed := range *seeds {
		t.Run(strconv.FormatUint(seed, 10), func(t *testing.T) {
			w := randomWorld(t, seed)
			w.run(busyTime + 5*time.Second)
			w.faultRate = 0
			w.finish()
			w.run(tenantMemory + 3*time.Minute)
			w.checkEmpty()
		})
	}
}

// busyTime is how long a random world sends and disturbs.
const busyTime = 10 * time.Second

func oneOf[T any](w *world, choices ...T) T { return choices[w.random.IntN(len(choices))] }

func randomWorld(t *testing.T, seed uint64) *world {
	config := defaults()
	config.Lanes = []Lane{{Slots: 1 + int(seed%7), Spare: int(seed % 2)}, {Slots: 1 + int(seed%11)}}
	config.JobSize, config.MixTenants = []int{1, 8, 64}[seed%3], seed%5 != 0
	if seed%13 < 3 {
		config.BacklogRows = 5
	}
	w := newWorld(t, config, seed)
	w.faultRate = oneOf(w, 0, 0.01, 0.1)

	for range oneOf(w, 1, 3) {
		p := w.newPartition(oneOf(w, 1, 20, 500))
		p.patient = w.random.IntN(5) == 0
		var lines []*line
		for range oneOf(w, 1, 5, 40) {
			lines = append(lines, w.newLine(oneOf(w, "a", "a", "b", "c")))
		}
		for range 10 {
			w.after(w.upTo(busyTime), func() {
				for range oneOf(w, 1, 5, 50) {
					p.send(oneOf(w, lines...), w.randomHandler())
				}
			})
		}
		w.sometimes(p.withdraw, func() {})
	}
	w.sometimes(func() { w.tell(w.s.Stop) }, func() { w.tell(w.s.Start) })
	w.sometimes(func() { w.tell(func() { w.s.SetPaused(true) }) }, func() { w.tell(func() { w.s.SetPaused(false) }) })
	w.sometimes(func() { oneOf(w, w.lines...).elsewhereUntil = w.now.Add(w.upTo(3 * time.Second)) }, func() {})
	return w
}

func (w *world) randomHandler() handler {
	h := handler{takes: w.upTo(oneOf(w, ms, ms, 10*ms, 100*ms)), call: w.random.IntN(4) == 0}
	if w.random.IntN(50) == 0 {
		h.takes = oneOf(w, 300*ms, 4*time.Second, 30*time.Second)
	}
	if w.random.IntN(20) == 0 {
		h.failures = oneOf(w, 1, 3)
	}
	return h
}

// sometimes begins a disturbance a few times or never, and ends each.
func (w *world) sometimes(begin, end func()) {
	for range oneOf(w, 0, 0, 2, 10) {
		w.after(w.upTo(busyTime), func() {
			begin()
			w.after(w.upTo(oneOf(w, 5*ms, 2*time.Second)), end)
		})
	}
}

// checkEmpty is for a world that has been quiet for long.
func (w *world) checkEmpty() {
	s := w.s
	left := map[string]int{
		"backlog rows": len(w.backlog), "batches": len(s.batches), "streams": len(s.streams), "tenants": len(s.tenants),
		"sleepers": len(s.sleeping), "events to store": len(s.toStore), "loaded events": s.stored.events,
		"loaded bytes": s.stored.queuedBytes, "leases": len(s.stored.leased), "refills": len(s.stored.toRefill),
		"tenants to load": len(s.stored.tenants),
	}
	for i, l := range s.lanes {
		left[fmt.Sprint("ready in lane ", i)] = l.ready + l.fresh.Len() + l.retries.Len()
		left[fmt.Sprint("running in lane ", i)], left[fmt.Sprint("troubled in lane ", i)] = l.running, l.troubled
		left[fmt.Sprint("slow in lane ", i)] = l.slow
	}
	for what, count := range left {
		if count != 0 {
			w.Errorf("%s: %d left", what, count)
		}
	}
	if w.tell(s.Stop); !w.runUntil(time.Second, s.Stopped) {
		w.Error("the scheduler does not stop")
	}
	if !w.hadFaults && slices.ContainsFunc(w.lines, func(l *line) bool { return l.leased }) {
		w.Error("a lease was never given up")
	}
}
