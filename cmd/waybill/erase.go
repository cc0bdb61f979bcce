package main

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/parcelflow/waybill/deadletter"
)

type erasedIn struct {
	Database string `json:"database"`
	deadletter.Erased
}

type erasures []erasedIn

func (all erasures) String() string {
	var parts []string
	for _, e := range all {
		parts = append(parts, fmt.Sprintf("%s and %s in %s", count(e.Events, "event"), count(e.Letters, "letter"), e.Database))
	}
	return strings.Join(parts, ", ")
}

type eraser struct {
	*change
	erasure   deadletter.Erasure
	databases []*database
}

func (a *app) eraseCommand() *cobra.Command {
	e := &eraser{change: &change{app: a}}
	cmd := command("erase", `Remove a tenant's or an aggregate's payloads for good

Give the producer's database and every consumer's, each with --database.
It exits with 3, and erases nothing, if no such event is known, or if some
have not taken effect yet.`, cobra.NoArgs, e.run)
	flags := cmd.Flags()
	streamFlags(cmd, &e.erasure.Source, &e.erasure.Topic, &e.erasure.Tenant, &e.erasure.Aggregate)
	flags.Lookup("tenant").Usage = "whose events to erase (required)"
	flags.BoolVar(&e.erasure.AllStreams, "all-streams", false, "erase every stream that has the aggregate ID")
	flags.StringVar(&e.erasure.ID, "id", "", "repeat the erasure with this `ID`, and its cut-off")
	flags.BoolVar(&e.erasure.DropUnapplied, "drop-unapplied", false, "also erase events that have not taken effect, which then never will")
	durationFlag(cmd, &e.erasure.Wait, "wait", "10s", "how long to wait for open transactions, and for events to take effect")
	requireFlags(cmd, "tenant")
	e.flags(cmd, true)
	return cmd
}

func (e *eraser) run(ctx context.Context, _ []string) (err error) {
	if e.erasure.Wait <= 0 {
		return usage("--wait must be above 0")
	}
	if e.databases, err = e.all(ctx); err != nil {
		return err
	}
	counts, err := e.erase(ctx, e.preview(), true)
	if err != nil {
		return err
	}
	scope := deadletter.Filter{Tenant: e.erasure.Tenant, Aggregate: e.erasure.Aggregate, Source: counts[0].Source, Topic: counts[0].Topic}
	would := fmt.Sprintf("erase the payloads of %s from %s", scope, counts)
	e.tellUnattributed(counts)
	if unapplied := e.tellUnapplied(counts); unapplied && e.erasure.DropUnapplied {
		would += ", and drop for good those that have not taken effect"
	} else if unapplied {
		would += ", once all have taken effect"
	}
	return e.carryOut(ctx, plan{Would: would, Counts: counts}, func() error {
		erased, err := e.erase(ctx, e.decision(), false)
		if err != nil {
			return err
		}
		return e.report(erased, func() {
			e.out.line("Erased %s.", erased)
			e.out.line("This is erasure %s, of %s, up to %s.", erased[0].ID, scope, stamp(erased[0].CutOff))
		})
	})
}

func (e *eraser) tellUnapplied(counts erasures) (some bool) {
	for _, in := range counts {
		for _, event := range in.Unapplied {
			some = true
			e.log.line("In %s, %s.", in.Database, event)
		}
	}
	return some
}

func (e *eraser) tellUnattributed(counts erasures) {
	for _, in := range counts {
		if in.Unattributed > 0 {
			e.log.line("In %s, this leaves %s whose tenant or aggregate is unknown. See `waybill dead-letters list --cause malformed`.",
				in.Database, count(in.Unattributed, "malformed letter"))
		}
	}
}

func (e *eraser) erase(ctx context.Context, decision deadletter.Decision, dryRun bool) (all erasures, err error) {
	erasure := e.erasure
	erasure.DryRun = dryRun
	registries := make([]*deadletter.Registry, len(e.databases))
	for i, db := range e.databases {
		registries[i] = db.registry
	}
	var results []deadletter.Erased
	err = e.patiently(func() (err error) {
		results, err = deadletter.EraseAcross(ctx, decision, erasure, registries...)
		return err
	})
	for i, result := range results {
		all = append(all, erasedIn{e.databases[i].name, result})
	}
	if _, ambiguous := errors.AsType[*deadletter.AmbiguousError](err); ambiguous {
		return nil, usage("%v. Add --topic and --source, or --all-streams", err)
	}
	if _, unapplied := errors.AsType[*deadletter.UnappliedError](err); unapplied {
		return nil, exitError{exitAttention, fmt.Sprintf("%v. Deal with them and repeat with --id %s, or add --drop-unapplied", err, all[0].ID)}
	}
	if errors.Is(err, deadletter.ErrNothingToErase) {
		return nil, exitError{exitAttention, err.Error()}
	}
	return all, err
}
