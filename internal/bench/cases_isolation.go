package main

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/inbox"
)

const (
	// promptly is the longest that a bystander should wait.
	promptly = 300 * time.Millisecond
	// liveRate is how many events the bystanders send a second, and gentleRate is that beside an import.
	liveRate, gentleRate = 100, 50
)

// isolationCases measures how long other streams and tenants wait beside one that is in trouble.
func isolationCases(s sizing, routes []route) []benchCase {
	live := time.Duration(s.of(10_000, 2_000)) * time.Millisecond
	onEachRoute := func(variant string, m metric, limit float64, settings string, run func(*scene)) (matches []match) {
		for _, r := range routes {
			matches = append(matches, match{variant: r.label(variant), waybill: r.side(settings, run), metric: m, limit: limit, target: 1})
		}
		return matches
	}
	prompt := func(variant, settings string, run func(*scene)) []match {
		settings += fmt.Sprintf("; %d other events a second for %v", liveRate, live)
		return onEachRoute(variant, observed("ms"), milliseconds(promptly), settings, run)
	}
	one := func(name, about string, matches ...[]match) benchCase {
		c := benchCase{name: name, about: about, rounds: 1}
		for _, m := range matches {
			c.matches = append(c.matches, m...)
		}
		return c
	}
	imported := s.of(100_000, 2_000)

	return []benchCase{
		one("slow-stream", "99th percentile of the others' wait, beside one slow stream",
			prompt("4 s", "three events of a stream take 4 s each", besideSlowStream(live, takingFourSeconds)),
			prompt("locked", "a stream's handler waits for a locked row", besideSlowStream(live, blockedOnRow)),
			prompt("hanging", "a stream's handler does not return", besideSlowStream(live, hanging))),
		one("timing-out", "the same after the first timeout of a tenant whose calls always time out",
			prompt("new events", fmt.Sprintf("the tenant sends %d events every %v", clump, callTimeout), besideTimeouts(live, true)),
			prompt("only retries", fmt.Sprintf("the tenant has %d events that have failed", clump), besideTimeouts(live, false))),
		one("after-failures", "the wait of a tenant's healthy event, after 200 that always fail",
			onEachRoute("", observed("ms"), milliseconds(promptly), "200 events fail, each in a stream of its own", afterFailures)),
		one("half-failing", "how many of the others' events are applied, beside an import of which half fails",
			onEachRoute("", metric{unit: "events/s", of: func(s sample) float64 { return s.observed }}, gentleRate,
				fmt.Sprintf("%d events are imported; %d others a second for %v", imported, gentleRate, 2*live), besideFailingImport(2*live, imported))),
		one("kill", "how long a ledger takes to catch up, after its process was killed",
			onEachRoute("", observed("s"), 10, killSettings, afterKill(live))),
		one("burst", "the others' longest wait beside one tenant's burst, and the burst's speed", burstMatches(s.of(200_000, 6_000), routes)),
	}
}

func (r route) label(variant string) string {
	if variant == "" {
		return string(r)
	}
	return variant + ", " + string(r)
}

func (r route) side(settings string, run func(*scene)) *side {
	return &side{
		name: "Waybill", settings: fmt.Sprintf("defaults, a pool of %d, route %s; %s", smallPool, r, settings),
		run: func(t *trial) {
			s := t.newScene(r)
			run(s)
			s.verify()
		},
	}
}

// slowness prepares a way for a handler to be slow, which lasts until over ends.
type slowness func(over context.Context, s *scene) (stall func(context.Context, pgx.Tx) error)

func takingFourSeconds(over context.Context, _ *scene) func(context.Context, pgx.Tx) error {
	return func(ctx context.Context, _ pgx.Tx) error {
		select {
		case <-time.After(4 * time.Second):
		case <-over.Done():
		case <-ctx.Done():
		}
		return ctx.Err()
	}
}

func blockedOnRow(over context.Context, s *scene) func(context.Context, pgx.Tx) error {
	const update = "UPDATE account SET balance = balance + 1"
	s.t.exec(s.consuming, "CREATE TABLE account AS SELECT 0 AS balance")
	holder := must(s.consuming.Begin(s.t.ctx))
	context.AfterFunc(over, func() { _ = holder.Rollback(context.WithoutCancel(over)) }) // a failure ends it too
	must(holder.Exec(s.t.ctx, update))
	return func(ctx context.Context, tx pgx.Tx) error {
		_, err := tx.Exec(ctx, update)
		return err
	}
}

// hanging ignores even the end of its context.
func hanging(over context.Context, _ *scene) func(context.Context, pgx.Tx) error {
	return func(context.Context, pgx.Tx) error {
		<-over.Done()
		return nil
	}
}

func besideSlowStream(live time.Duration, slow slowness) func(*scene) {
	return func(s *scene) {
		t := s.t
		over, end := context.WithCancel(t.ctx)
		defer end()
		stall := slow(over, s)
		var stalls atomic.Int64
		s.startHandling(func(ctx context.Context, tx pgx.Tx, _ delivery) error {
			stalls.Add(1)
			return stall(ctx, tx)
		})
		w := s.trouble(orders(3).withStreams(1))
		w.tenantPrefix = s.bystanders().tenantPrefix // its tenant's other streams must not wait either

		t.observed = s.watch(liveRate, func() {
			t.fill(s.commit, w)
			t.sleep(live)
		}).wait(99)
		t.expect("slow streams", min(1, int(stalls.Load())), 1)

		end()
		t.within(patience, func() bool { return t.count(s.consuming, troubleEffects) >= w.events })
		t.late += w.events - t.count(s.consuming, troubleEffects)
	}
}

const (
	// callTimeout is the caller's own, as an HTTP client has one.
	callTimeout = 3 * time.Second
	// clump is more events than a consumer makes calls at once. They come together, so that no slot frees early.
	clump = 100
)

func besideTimeouts(live time.Duration, keepsSending bool) func(*scene) {
	return func(s *scene) {
		t := s.t
		over, end := context.WithCancel(t.ctx)
		defer end()
		var timedOut eventSet
		s.start(func(c *inbox.Consumer) {
			inbox.HandleExternal(c, definedOn(s.topic), func(ctx context.Context, _ string, e delivery) error {
				if !isTrouble(e) {
					_, err := s.consuming.Exec(ctx, insertsRow.statement, insertsRow.args(e)...)
					return err
				}
				select {
				case <-time.After(callTimeout):
					timedOut.add(e)
				case <-over.Done():
				case <-ctx.Done():
				}
				return context.DeadlineExceeded
			})
		})

		w := s.trouble(newOrders(clump))
		if keepsSending {
			s.send(w.withStreams(firstOfTrouble), clump, callTimeout)
			t.within(patience, func() bool { return timedOut.size() > 0 })
		} else {
			t.fill(s.commit, w)
			t.within(callTimeout+patience, func() bool { return timedOut.size() == w.events })
			t.late = w.events - timedOut.size()
		}
		t.expect("tenants whose calls timed out", min(1, timedOut.size()), 1)
		t.observed = s.watch(liveRate, func() { t.sleep(live) }).wait(99)
	}
}

func afterFailures(s *scene) {
	t, w := s.t, s.trouble(newOrders(200))
	var tried eventSet
	s.startHandling(func(_ context.Context, _ pgx.Tx, e delivery) error {
		tried.add(e)
		return errOnPurpose
	})
	t.fill(s.commit, w)
	failed := func() int { return t.count(s.consuming, openParked) }
	t.within(patience, func() bool { return tried.size() == w.events && failed() >= w.events })

	healthy := w
	healthy.first = 0
	var only journeys
	t.measure(1, func() {
		check(s.commit(t.ctx, []event{healthy.event(0)}))
		only = s.follow(1)
	})
	t.observed = only.wait(100)
	t.expect("effects of events that failed", t.count(s.consuming, troubleEffects), 0)
	t.expect("failed events that were kept", min(failed(), w.events), w.events)
}

// besideFailingImport counts an event as kept up with if it is applied within a second of the last one's commit.
func besideFailingImport(live time.Duration, events int) func(*scene) {
	return func(s *scene) {
		t := s.t
		var failures atomic.Int64
		s.startHandling(func(_ context.Context, _ pgx.Tx, e delivery) error {
			if e.Data.N%2 == 0 {
				return nil
			}
			failures.Add(1)
			return errOnPurpose
		})
		all := s.watch(gentleRate, func() {
			t.fill(s.commit, s.trouble(newOrders(events)))
			t.sleep(live - time.Since(t.started))
		})
		deadline := all[len(all)-1].start.Add(time.Second)
		t.observed = gentleRate * float64(len(all.where(func(j journey) bool { return j.end.Before(deadline) }))) / float64(len(all))
		t.remark += fmt.Sprintf("; the import had %d effects and %d failures by then", t.count(s.consuming, troubleEffects), failures.Load())
		t.expect("imports that had a failure", min(1, int(failures.Load())), 1)
		t.expect("effects of events that failed", t.count(s.consuming, troubleEffects+" AND n % 2 = 1"), 0)
	}
}

const burstHandlerTime = 5 * time.Millisecond

// burstMatches runs the burst alone only once, on the in-memory broker. No route is quicker, so that favours none.
func burstMatches(events int, routes []route) (matches []match) {
	least := time.Duration(events) * burstHandlerTime / (smallPool / 2)
	settings := fmt.Sprintf("one tenant sends %d events to a handler of %v", events, burstHandlerTime)
	alone := inMemory.side(settings, bursting(events, least, false))
	alone.name = "the burst alone"
	for _, r := range routes {
		beside := r.side(fmt.Sprintf("%s; %d other events a second", settings, gentleRate), bursting(events, least, true))
		matches = append(matches,
			match{variant: r.label("others' wait"), waybill: beside, metric: observed("ms"), limit: milliseconds(least / 10), target: 1},
			versus(r.label("its speed"), beside, alone, 0.834)) // at most 1.2 times as long
	}
	return matches
}

// bursting times a burst from its first append to its last effect. Its handlers alone take the least time.
func bursting(events int, least time.Duration, withBystanders bool) func(*scene) {
	return func(s *scene) {
		t := s.t
		var handled eventSet
		s.startHandling(func(_ context.Context, _ pgx.Tx, e delivery) error {
			time.Sleep(burstHandlerTime)
			handled.add(e)
			return nil
		})
		var applied int
		burst := func() {
			t.fill(s.commit, s.trouble(orders(events)))
			t.within(2*least+patience, func() bool { return handled.size() == events && t.count(s.consuming, troubleEffects) >= events })
			applied = t.count(s.consuming, troubleEffects)
		}
		if withBystanders {
			t.observed = s.watch(gentleRate, burst).wait(100)
		} else {
			t.measure(events, burst)
		}
		t.units = max(1, applied)
		t.late += events - applied
	}
}

// eventSet notes which events a handler has seen, however often.
type eventSet struct {
	seen     sync.Map
	distinct atomic.Int64
}

func (s *eventSet) add(e delivery) {
	if _, known := s.seen.LoadOrStore(e.Data.N, true); !known {
		s.distinct.Add(1)
	}
}

func (s *eventSet) size() int { return int(s.distinct.Load()) }
