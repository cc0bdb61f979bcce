package check

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"
)

// Kind is a way to break the promise.
type Kind string

// The kinds of violation. "Skipped" means that a later event of the stream got further, so slowness cannot explain it.
const (
	Unpublished       Kind = "committed but not published"
	SkippedInLog      Kind = "skipped or reordered in the log"
	InventedRecord    Kind = "published without a commit"
	AlteredRecord     Kind = "altered in the log"
	Unapplied         Kind = "committed but not applied"
	SkippedByConsumer Kind = "published but skipped by a consumer"
	AppliedTwice      Kind = "applied twice"
	OutOfOrder        Kind = "applied out of order"
	InventedEffect    Kind = "effect without a commit"
	AlteredEffect     Kind = "effect differs from its change"
	PoisonApplied     Kind = "effect of a failed handler"
	WronglyDead       Kind = "quarantined for no planted cause"
	PoisonMissed      Kind = "poison not quarantined"
	LeftOpen          Kind = "still parked or in the backlog"
)

// Violation is one broken promise.
type Violation struct {
	Kind Kind
	// Owner is a consumer or [Relay].
	Owner, EventID, Stream string
}

type ownedEvent struct{ owner, eventID string }

type judge struct {
	*History
	changes map[string]*Change
	// published has every ID in the log.
	published  map[string]bool
	garbage    map[string]bool
	dead       map[ownedEvent]bool
	violations []Violation
}

// Check returns every violation in a history.
func Check(h *History) []Violation {
	j := &judge{
		History: h, changes: make(map[string]*Change, len(h.Changes)), published: make(map[string]bool, len(h.Changes)),
		garbage: map[string]bool{}, dead: map[ownedEvent]bool{},
	}
	for i := range h.Changes {
		j.changes[h.Changes[i].EventID] = &h.Changes[i]
	}
	j.log()
	j.deadLetters()
	for consumer, effects := range h.Effects {
		j.consumer(consumer, effects)
	}
	return j.violations
}

func (j *judge) report(kind Kind, owner, eventID string) {
	v := Violation{Kind: kind, Owner: owner, EventID: eventID}
	if c := j.changes[eventID]; c != nil {
		v.Stream = c.Stream
	}
	j.violations = append(j.violations, v)
}

// log requires the first copies of each stream to lie in one partition, in order and with no gap.
func (j *judge) log() {
	latest := map[string]Record{}
	for _, r := range j.Log {
		c, repeated := j.changes[r.EventID], j.published[r.EventID]
		j.published[r.EventID] = true
		switch {
		case r.Stream == "":
			j.garbage[r.EventID] = true
		case c == nil:
			j.report(InventedRecord, Relay, r.EventID)
		case r.Stream != c.Stream || r.Sequence != c.Version || r.Marker != (c.Poison == TooLarge):
			j.report(AlteredRecord, Relay, r.EventID)
		case !repeated && c.Version != 0:
			before, known := latest[r.Stream]
			if r.Sequence != before.Sequence+1 || known && r.Partition != before.Partition {
				j.report(SkippedInLog, Relay, r.EventID)
			}
			latest[r.Stream] = r
		}
	}
	for _, c := range j.Changes {
		if !j.published[c.EventID] {
			j.report(Unpublished, Relay, c.EventID)
		}
	}
}

// plantedCause is why owner must quarantine the change's event, if it must.
func (c *Change) plantedCause(owner string) string {
	switch {
	case c.Poison == TooLarge && owner == Relay:
		return "PUBLISH_REJECTED"
	case c.Poison == BadBytes && owner != Relay:
		return "MALFORMED"
	case c.Victim != owner:
		return ""
	case c.Poison == Exits:
		return "CRASHED"
	}
	return "ATTEMPTS_EXHAUSTED"
}

func (c *Change) isDueTo(consumer string) bool {
	return c.Poison != BadBytes && c.Poison != TooLarge && (c.Victim != consumer || c.Mendable)
}

func (j *judge) deadLetters() {
	for _, q := range j.Quarantines {
		switch c := j.changes[q.EventID]; {
		case j.garbage[q.EventID] && q.Cause == "MALFORMED", c != nil && q.Cause == c.plantedCause(q.Owner):
			j.dead[ownedEvent{q.Owner, q.EventID}] = true
		case c != nil && q.Cause == "EXPIRED" && q.At.Sub(c.At) > j.Receipts:
			// The run's short retention is the cause. The event must still take effect once.
		case c != nil && q.Cause == "SEQUENCE_GAP" && j.followsLossyFailover(q.At):
			// The event before it was undone, and its batch was not acknowledged. Both must still take effect.
		default:
			j.report(WronglyDead, q.Owner, q.EventID)
		}
	}
	for _, q := range j.Open {
		j.report(LeftOpen, q.Owner, q.EventID)
	}
	j.requirePoisonDead(Relay)
}

func (j *judge) followsLossyFailover(at time.Time) bool {
	return slices.ContainsFunc(j.LossyFailovers, func(failover time.Time) bool {
		return at.After(failover) && at.Sub(failover) < 10*time.Second
	})
}

func (j *judge) requirePoisonDead(owner string) {
	for i := range j.Changes {
		if c := &j.Changes[i]; c.plantedCause(owner) != "" && !j.dead[ownedEvent{owner, c.EventID}] {
			j.report(PoisonMissed, owner, c.EventID)
		}
	}
	for body := range j.garbage {
		if owner != Relay && !j.dead[ownedEvent{owner, body}] {
			j.report(PoisonMissed, owner, body)
		}
	}
}

func (j *judge) consumer(name string, effects []Effect) {
	j.requirePoisonDead(name)
	slices.SortFunc(effects, func(a, b Effect) int { return cmp.Compare(a.Turn, b.Turn) })
	applied, reached := make(map[string]bool, len(effects)), map[string]int64{}
	for _, e := range effects {
		switch c := j.changes[e.EventID]; {
		case c == nil:
			j.report(InventedEffect, name, e.EventID)
		case applied[e.EventID]:
			j.report(AppliedTwice, name, e.EventID)
		case !c.isDueTo(name):
			j.report(PoisonApplied, name, e.EventID)
		case e.Stream != c.Stream || e.Version != c.Version || e.Amount != c.Amount:
			j.report(AlteredEffect, name, e.EventID)
		case c.Version != 0 && c.Version < reached[c.Stream]:
			j.report(OutOfOrder, name, e.EventID)
		}
		applied[e.EventID], reached[e.Stream] = true, max(reached[e.Stream], e.Version)
	}

	// A consumer that lacks an event either goes on without it or parks the next one as a gap.
	for _, q := range j.Quarantines {
		if c := j.changes[q.EventID]; c != nil && q.Owner == name && q.Cause == "SEQUENCE_GAP" {
			reached[c.Stream] = max(reached[c.Stream], c.Version)
		}
	}
	for i := range j.Changes {
		switch c := &j.Changes[i]; {
		case applied[c.EventID] || !c.isDueTo(name):
		case j.published[c.EventID] && c.Version != 0 && c.Version < reached[c.Stream]:
			j.report(SkippedByConsumer, name, c.EventID)
		default:
			j.report(Unapplied, name, c.EventID)
		}
	}
}

// Story tells what became of a violation's event, and of its neighbours in its stream.
func (h *History) Story(v Violation) string {
	var centre int64
	for _, c := range h.Changes {
		if c.EventID == v.EventID {
			centre = c.Version
		}
	}
	lines := map[string][]string{v.EventID: nil}
	var near []Change
	for _, c := range h.Changes {
		if c.EventID == v.EventID || c.Stream == v.Stream && c.Version != 0 && max(c.Version-centre, centre-c.Version) <= 2 {
			near, lines[c.EventID] = append(near, c), nil
		}
	}
	add := func(eventID, format string, args ...any) {
		if earlier, wanted := lines[eventID]; wanted {
			lines[eventID] = append(earlier, fmt.Sprintf(format, args...))
		}
	}
	const clock = "15:04:05.000"
	for _, c := range near {
		add(c.EventID, "version %d written %s %s %s", c.Version, c.At.UTC().Format(clock), c.Poison, c.Victim)
	}
	for _, r := range h.Log {
		add(r.EventID, "log %d@%d", r.Partition, r.Offset)
	}
	for _, e := range h.Effects[v.Owner] {
		add(e.EventID, "applied in turn %d", e.Turn)
	}
	for _, q := range h.Quarantines {
		add(q.EventID, "%s quarantined %s %s", q.Owner, q.Cause, q.At.UTC().Format(clock))
	}
	for _, q := range h.Open {
		add(q.EventID, "%s still has it as %s", q.Owner, q.Cause)
	}
	if len(near) == 0 {
		near = []Change{{EventID: v.EventID}}
	}
	slices.SortFunc(near, func(a, b Change) int { return cmp.Compare(a.Version, b.Version) })
	var story strings.Builder
	fmt.Fprintf(&story, "  %s, stream %q, event %q\n", v.Owner, v.Stream, v.EventID)
	for _, c := range near {
		fmt.Fprintf(&story, "    %q: %s\n", c.EventID, strings.Join(lines[c.EventID], "; "))
	}
	return story.String()
}
