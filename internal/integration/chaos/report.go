package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/parcelflow/waybill/internal/integration/chaos/check"
)

// tally counts what happened. Faults are only what the lanes injected; the rest is part of the load.
type tally struct {
	mu             sync.Mutex
	faults, others map[string]int
	largestBacklog int64
}

func (t *tally) noteBacklog(events int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.largestBacklog = max(t.largestBacklog, events)
}

func (t *tally) add(what string)      { t.count(&t.others, what) }
func (t *tally) addFault(what string) { t.count(&t.faults, what) }

func (t *tally) count(in *map[string]int, what string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if *in == nil {
		*in = map[string]int{}
	}
	(*in)[what]++
}

func (t *tally) faultCount() (total int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, n := range t.faults {
		total += n
	}
	return total
}

func printTable(title string, counts map[string]int) {
	fmt.Printf("\n%s\n", title)
	for _, name := range slices.Sorted(maps.Keys(counts)) {
		fmt.Printf("%10d  %s\n", counts[name], name)
	}
}

// printCounts is for when every process has ended.
func (w *world) printCounts(ctx context.Context, h *check.History) error {
	events := map[string]int{"committed": len(h.Changes), "records in the broker's log, with repeats": len(h.Log)}
	events["in a consumer's backlog, at most"] = int(w.tally.largestBacklog)
	for name, effects := range h.Effects {
		events["effects at "+name] = len(effects)
	}
	seen := map[check.Quarantine]bool{}
	for _, q := range h.Quarantines {
		if letter := (check.Quarantine{Owner: q.Owner, EventID: q.EventID, Cause: q.Cause}); !seen[letter] {
			seen[letter] = true
			events["dead letters: "+q.Cause]++
		}
	}
	var kept, receipts int
	err := errors.Join(
		w.producer.QueryRow(ctx, `SELECT (SELECT count(*) FROM `+busyOutbox+`.events) + count(*) FROM `+heldOutbox+`.events`).Scan(&kept),
		w.consumers[consumers[0]].QueryRow(ctx, `SELECT count(*) FROM waybill.receipts`).Scan(&receipts))
	events["left by retention: outbox rows"], events["left by retention: receipts at "+consumers[0]] = kept, receipts

	printTable("Events", events)
	printTable("Faults", w.tally.faults)
	printTable("Also, all the while", w.tally.others)
	fmt.Printf("\n%d events, %d faults\n", len(h.Changes), w.tally.faultCount())
	return err
}

func judge(h *check.History) error {
	if len(h.Changes) < 100 {
		return fmt.Errorf("only %d events were committed, which proves nothing", len(h.Changes))
	}
	violations := check.Check(h)
	byKind := map[check.Kind][]check.Violation{}
	for _, v := range violations {
		byKind[v.Kind] = append(byKind[v.Kind], v)
	}
	for _, kind := range slices.Sorted(maps.Keys(byKind)) {
		all := byKind[kind]
		fmt.Printf("\nVIOLATION %s: %d\n", kind, len(all))
		for _, v := range all[:min(len(all), 3)] {
			fmt.Print(h.Story(v))
		}
	}
	if len(violations) > 0 {
		return fmt.Errorf("%d violations", len(violations))
	}
	return nil
}
