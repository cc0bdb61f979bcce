package deadletter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/audit"
	"github.com/parcelflow/waybill/internal/handling"
)

// Erase is [EraseAcross] for this database alone. To erase another one later
// with the same cut-off, pass on the result's ID, Source and Topic.
func (r *Registry) Erase(ctx context.Context, decision Decision, erasure Erasure) (Erased, error) {
	erased, err := EraseAcross(ctx, decision, erasure, r)
	return erased[0], err
}

// EraseAcross removes the payloads, headers, trace IDs and error text of a
// tenant's or an aggregate's events so far from each registry's database. It
// returns a result for each, even with an error. The decision must have a reason.
//
// It first fixes a cut-off by the producer's clock, and waits out the
// transactions that have appended. Later events are not affected. It then waits
// for the earlier ones to take effect, and fails with an [UnappliedError] if any
// is still pending, parked, or not yet applied by a consumer in these databases.
// It fails with an [AmbiguousError] or [ErrNothingToErase] if the erasure names too
// much or nothing, and with [ErrInvalid] inside a transactional handler.
//
// A late copy of an erased event is neither stored nor applied. A consumer's
// database that is erased without its producer's cannot know what is still on
// its way, so it does apply events that it has never seen.
//
// Tenant, aggregate and event IDs stay, with types, times and digests: they are
// what keeps a stream in order and recognises a redelivery. Malformed letters that
// do not say whose they are stay too, and [Erased.Unattributed] counts them.
//
// After an error, repeat the call with the result's ID.
func EraseAcross(ctx context.Context, decision Decision, erasure Erasure, registries ...*Registry) ([]Erased, error) {
	e := &eraser{Erasure: erasure, decision: decision, scope: erasure.filter()}
	for i, r := range registries {
		s := &site{Registry: r}
		if len(registries) > 1 {
			s.name = fmt.Sprintf("%s#%d", r.pool.Config().ConnConfig.Database, i+1)
		}
		e.sites = append(e.sites, s)
	}
	err := e.run(ctx)
	results := make([]Erased, len(e.sites))
	for i, s := range e.sites {
		results[i] = s.erased
		results[i].ID, results[i].CutOff, results[i].Source, results[i].Topic = e.id, e.cutOff.at, e.scope.Source, e.scope.Topic
	}
	return results, err
}

// eraser is one call's work.
type eraser struct {
	Erasure
	decision Decision
	sites    []*site

	// scope is what was asked for, narrowed to the one stream that was meant.
	scope  Filter
	cutOff cutOff
	id     string
}

func (e *eraser) run(ctx context.Context) error {
	if err := e.admit(ctx); err != nil {
		return err
	}
	err := e.prepare(ctx)
	if err == nil {
		err = e.each(func(s *site) error { return s.countUnattributed(ctx, e.decision.Actor) })
	}
	if e.DryRun {
		if err != nil {
			return err
		}
		return e.each(func(s *site) error { return s.count(ctx) })
	}
	if err != nil {
		return errors.Join(err, e.record(context.WithoutCancel(ctx), OutcomeRefused))
	}
	// Every database gets its tombstones before any content goes, so none can hand a copy to another.
	err = e.record(ctx, OutcomeRequested)
	if err == nil {
		err = e.each(func(s *site) error { return s.bury(ctx, e.tombstones()) })
	}
	if err == nil {
		patience := max(e.Wait, ownerPatience)
		err = e.each(func(s *site) error { return s.removeContent(ctx, e.DropUnapplied, time.Now().Add(patience)) })
	}
	if err != nil {
		return fmt.Errorf("erasure %s is not complete, so repeat it with that ID: %w", e.id, err)
	}
	return e.record(ctx, OutcomeDone)
}

func (e *eraser) each(step func(*site) error) error {
	for _, s := range e.sites {
		if err := step(s); err != nil {
			return s.named(err)
		}
	}
	return nil
}

func (e *eraser) entry() audit.Entry[Action] {
	subject := e.scope.String()
	if e.id != "" {
		subject += " erasure=" + e.id
	}
	if e.DropUnapplied {
		subject += ", dropping what has not taken effect"
	}
	return audit.Entry[Action]{Actor: e.decision.Actor, Reason: e.decision.Reason, Action: ActionErase, Tenant: e.Tenant, Subject: subject}
}

func (e *eraser) record(ctx context.Context, outcome string) error {
	return e.each(func(s *site) error { return s.gate.Record(ctx, s.pool, e.entry(), outcome) })
}

// admit checks the request, and the actor's authority in every database.
func (e *eraser) admit(ctx context.Context) error {
	switch {
	case len(e.sites) == 0:
		return audit.Invalid("an erasure needs at least one registry")
	case e.Tenant == "" || e.Tenant == AllTenants:
		return audit.Invalid("an erasure must name one tenant")
	case handling.HoldsTransaction(ctx):
		return audit.Invalid("an erasure cannot run inside a transactional handler, since it would wait for that handler: note the request there, and erase afterwards")
	}
	if err := e.each(func(s *site) error { return s.gate.Authorize(ctx, e.entry()) }); err != nil {
		return err
	}
	if err := e.check(); err != nil {
		return err
	}
	if err := audit.NeedReason(ActionErase, e.decision.Reason); err != nil && !e.DryRun {
		return err
	}
	return e.each(func(s *site) error { return s.open(ctx) })
}

// prepare settles what is to go, and that it may. It changes nothing.
func (e *eraser) prepare(ctx context.Context) error {
	if err := e.fixCutOff(ctx); err != nil {
		return err
	}
	producers := e.producers()
	for _, s := range e.sites {
		s.args["source"], s.args["topic"] = e.scope.Source, e.scope.Topic
		s.args["cut_off"], s.args["producers"], s.args["most"] = e.cutOff.at, producers, maxUnapplied
	}
	if e.DryRun || e.DropUnapplied {
		return findUnapplied(ctx, e.sites, time.Now())
	}
	if err := findUnapplied(ctx, e.sites, e.deadline()); err != nil {
		return err
	}
	if events := unappliedIn(e.sites); len(events) > 0 {
		return &UnappliedError{Events: events}
	}
	return nil
}

func (e *eraser) deadline() time.Time { return time.Now().Add(cmp.Or(e.Wait, defaultErasureWait)) }

// fixCutOff sets the scope, the cut-off and the ID.
func (e *eraser) fixCutOff(ctx context.Context) error {
	// An open transaction may hold the only event that matches.
	deadline := e.deadline()
	err := e.each(func(s *site) error {
		if !s.hasOutbox {
			return nil
		}
		return s.awaitAppends(ctx, deadline)
	})
	if err != nil {
		return err
	}
	found, err := match(ctx, e.sites, e.scope)
	if err != nil {
		return err
	}
	if e.ID != "" {
		err = e.resume(found)
	} else {
		err = e.start(ctx, found)
	}
	if err != nil || e.DryRun {
		return err
	}
	e.id, deadline = e.cutOff.id(e.scope), e.deadline()
	return e.each(func(s *site) error {
		if !s.isProducer() {
			return nil
		}
		return s.seal(ctx, e.cutOff.at, deadline)
	})
}

func (e *eraser) narrowedTo(c channel) Filter {
	return Filter{Tenant: e.Tenant, Aggregate: e.Aggregate, Source: cmp.Or(e.Source, c.Source), Topic: cmp.Or(e.Topic, c.Topic)}
}

// start begins a new erasure of what was found.
func (e *eraser) start(ctx context.Context, found []channel) (err error) {
	switch {
	case len(found) == 0:
		return fmt.Errorf("%w: no event with %s is known here: check the spelling, and that the producer's database is among those given", ErrNothingToErase, e.scope)
	case e.Aggregate == "" || e.AllStreams:
	case len(found) == 1:
		// A stream of that ID in another topic may be on its way, and was not meant.
		e.scope = e.narrowedTo(found[0])
	default:
		ambiguous := &AmbiguousError{}
		for _, c := range found {
			ambiguous.Streams = append(ambiguous.Streams, envelope.Stream{Source: c.Source, Topic: c.Topic, Tenant: e.Tenant, Aggregate: e.Aggregate})
		}
		return ambiguous
	}
	e.cutOff, err = newCutOff(ctx, e.sites)
	return err
}

// resume takes up the erasure that ID names, which may have been narrowed.
func (e *eraser) resume(found []channel) error {
	scopes := []Filter{e.scope}
	for _, c := range found {
		scopes = append(scopes, e.narrowedTo(c))
	}
	fixed, scope, err := parseErasureID(e.ID, scopes)
	if err != nil {
		return err
	}
	e.cutOff, e.scope, e.id = fixed, scope, e.ID
	for _, s := range e.sites {
		s.produced = slices.DeleteFunc(s.produced, func(c channel) bool { return !channel{scope.Source, scope.Topic}.admits(c) })
	}
	return nil
}

// producers returns the sources whose events are stamped by the cut-off's
// clock. It is nil if a producer gave the cut-off, and is not here to say which.
func (e *eraser) producers() []string {
	sources := []string{}
	for _, s := range e.sites {
		for _, c := range s.produced {
			sources = append(sources, c.Source)
		}
	}
	if e.cutOff.byProducer && len(sources) == 0 {
		return nil
	}
	return sources
}

// tombstones are final only where an outbox has shown that nothing is still on
// its way, unless the operator gave that up.
func (e *eraser) tombstones() []tombstone {
	all := []tombstone{{channel{e.scope.Source, e.scope.Topic}, e.DropUnapplied}}
	for _, s := range e.sites {
		for _, c := range s.produced {
			all = append(all, tombstone{c, true})
		}
	}
	return all
}
