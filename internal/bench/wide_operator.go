package main

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/deadletter/console"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/outbox"
)

var (
	operator    = deadletter.Decision{Actor: "bench", Reason: "to measure it"}
	allowingAll = deadletter.Config{Authorizer: func(context.Context, string, deadletter.Action, string) bool { return true }}
)

// reads is how often a quick call is repeated to time it.
const reads = 20

// operatorCases grows what an operator's commands work on.
func operatorCases(s sizing) []benchCase {
	events, letters := s.of(20_000, 6_000), s.of(5_000, 600)
	counted := min(s.of(4_000, 1_000), 4_000) // past 50,000, a status estimates
	one := func(name, about string, matches ...match) benchCase {
		return benchCase{name: name, about: about, rounds: 1, matches: matches}
	}
	return []benchCase{
		one("replay", "replay all dead letters, until they are applied", tenfold("", costPer("letter"), letters, replaying)),
		one("retention", "prune published events", tenfold("", perEvent, events, pruning)),
		one("erasure", "erase a tenant, which has a tenth of the rows",
			tenfold("events", perEvent, events, erasingEvents), tenfold("letters", costPer("letter"), letters, erasingLetters)),
		one("status", "count an outbox's backlog, and a consumer's dead letters",
			tenfold("outbox", perEvent, counted, askingStatus), tenfold("letters", costPer("letter"), counted, summarizingLetters)),
		one("reconcile", "compare each stream's count with the consumer's position", tenfold("", costPer("stream"), s.of(10_000, 3_000), reconciling)),
		one("console", "serve pages from a table of dead letters",
			tenfold("overview", costPer("letter"), letters, func(letters int) *side { return browsing("/", letters, letters) }),
			tenfold("first page", costPer("request"), letters, func(letters int) *side { return browsing("/letters", letters, 1) })),
	}
}

// quarantine returns a running consumer that has made a dead letter of each event of w, and fails until it is mended.
func (t *trial) quarantine(w workload) (in intake, mend func()) {
	var mended atomic.Bool
	h := failingOn("fails for good", func(delivery) bool { return !mended.Load() })
	h.failure = inbox.Permanent(h.failure)
	in = t.newIntake(waybillHandle, w.topic, h)
	in.publish(w.messages())
	in.run(0, w.events)
	return in, func() { mended.Store(true) }
}

func replaying(letters int) *side {
	w := newOrders(letters)
	return &side{settings: w.String(), run: func(t *trial) {
		in, mend := t.quarantine(w)
		in.verify(0, letters)
		mend()
		registry := must(deadletter.NewRegistry(in.pool, allowingAll))
		t.measure(letters, func() {
			must(registry.ReplayAll(t.ctx, operator, deadletter.Filter{}, deadletter.BulkOptions{}))
			in.await(letters, 0)
		})
		in.verify(letters, 0)
	}}
}

func pruning(events int) *side {
	w := orders(events)
	return &side{settings: w.String(), run: func(t *trial) {
		pool := t.database()
		t.publishHistory(pool, w)
		admin := must(outbox.NewAdmin(pool, allowingAll))
		t.measure(events, func() { must(admin.Prune(t.ctx, operator, outbox.PruneRequest{OlderThan: time.Microsecond})) })
		t.expect("events left", t.count(pool, eventsTable), 0)
	}}
}

func erasingEvents(events int) *side {
	w := orders(events)
	return &side{settings: w.String(), run: func(t *trial) {
		t.erase(t.backlog(waybillAppend, w), w, eventsTable+" WHERE length(data) > 0")
	}}
}

func erasingLetters(letters int) *side {
	w := newOrders(letters)
	return &side{settings: w.String(), run: func(t *trial) {
		in, _ := t.quarantine(w)
		t.erase(in.pool, w, "waybill.parked WHERE body IS NOT NULL")
	}}
}

// erase times the erasure of the first tenant of w. The rows that hold a payload are withData.
func (t *trial) erase(pool *pgxpool.Pool, w workload, withData string) {
	tenant := w.event(0).Tenant
	registry, theirs := must(deadletter.NewRegistry(pool, allowingAll)), withData+" AND tenant_id = '"+tenant+"'"
	rows := t.count(pool, theirs)
	t.measure(rows, func() { must(registry.Erase(t.ctx, operator, deadletter.Erasure{Tenant: tenant, DropUnapplied: true})) })
	t.expect("the tenant's payloads", t.count(pool, theirs), 0)
	t.expect("other tenants' payloads", t.count(pool, withData), w.events-rows)
}

func askingStatus(backlog int) *side {
	w := orders(backlog)
	return &side{settings: w.String(), run: func(t *trial) {
		admin := must(outbox.NewAdmin(t.backlog(waybillAppend, w), allowingAll))
		var status outbox.Status
		t.measure(reads*backlog, func() {
			for range reads {
				status = must(admin.Status(t.ctx, operator.Actor, deadletter.AllTenants))
			}
		})
		t.expect("backlog", int(status.Backlog), backlog)
	}}
}

func reconciling(streams int) *side {
	w := newOrders(streams)
	return &side{settings: w.String(), run: func(t *trial) {
		f := t.startFlow(brokerless, w)
		f.send(f.warm, streams, 100)
		producer, consumer := must(outbox.NewAdmin(f.producing, allowingAll)), must(inbox.NewAdmin(f.consuming, allowingAll))
		var level int
		t.measure(streams, func() { level = levelStreams(t, producer, consumer) })
		t.expect("streams that are level", level, streams)
	}}
}

// levelStreams counts the streams whose every event is applied. It holds one page of them at a time.
func levelStreams(t *trial, producer *outbox.Admin, consumer *inbox.Admin) (level int) {
	produced := map[envelope.Stream]int64{}
	compare := func() {
		for _, p := range must(consumer.Positions(t.ctx, operator.Actor, consumerName, slices.Collect(maps.Keys(produced))...)) {
			if p.LastSequence == produced[p.Stream] {
				level++
			}
		}
		clear(produced)
	}
	for count, err := range producer.Streams(t.ctx, operator.Actor, deadletter.AllTenants) {
		check(err)
		if produced[count.Stream] = count.LastSequence; len(produced) == 1_000 {
			compare()
		}
	}
	compare()
	return level
}

func summarizingLetters(letters int) *side {
	w := newOrders(letters)
	return &side{settings: w.String(), run: func(t *trial) {
		in, _ := t.quarantine(w)
		registry := must(deadletter.NewRegistry(in.pool, allowingAll))
		var summary deadletter.Summary
		t.measure(reads*letters, func() {
			for range reads {
				summary = must(registry.Summary(t.ctx, operator.Actor, deadletter.AllTenants))
			}
		})
		t.expect("dead letters", int(summary.Quarantined), letters)
	}}
}

// browsing times a page of the console, which does so many units of work, over a table of letters.
func browsing(path string, letters, units int) *side {
	w := newOrders(letters)
	return &side{settings: fmt.Sprintf("GET %s; %s", path, w), run: func(t *trial) {
		in, _ := t.quarantine(w)
		pages := must(console.New(console.Config{
			Databases:  []console.Database{{Name: "bench", Pool: in.pool}},
			Identify:   func(*http.Request) (console.User, error) { return console.User{Actor: operator.Actor}, nil },
			Authorizer: allowingAll.Authorizer,
		}))
		served := 0
		t.measure(reads*units, func() {
			for range reads {
				page := httptest.NewRecorder()
				pages.ServeHTTP(page, httptest.NewRequestWithContext(t.ctx, http.MethodGet, path, nil))
				if page.Code == http.StatusOK && strings.Contains(page.Body.String(), consumerName) {
					served++
				}
			}
		})
		t.expect("pages that show the consumer's letters", served, reads)
	}}
}
