package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/retry"
	"github.com/parcelflow/waybill/outbox"
)

func (a *app) republishCommand() *cobra.Command {
	c := change{app: a}
	var s outbox.Selection
	var wait time.Duration
	cmd := command("republish", "Publish retained events again\n\nThey keep their IDs, so a consumer that has applied one ignores it.",
		cobra.NoArgs, func(ctx context.Context, _ []string) error {
			db, err := a.one(ctx, partOutbox)
			if err != nil {
				return err
			}
			var r outbox.Republication
			republish := func(dryRun bool) error {
				return a.patiently(func() (err error) {
					r, err = db.outbox.Republish(ctx, c.decision(), outbox.RepublishRequest{Selection: s, DryRun: dryRun})
					return err
				})
			}
			if err := republish(true); err != nil {
				return err
			}
			would := fmt.Sprintf("republish %s from %s", count(r.Events, "event"), db.name)
			return c.carryOut(ctx, plan{Would: would, Counts: r, harmless: r.Events == 0}, func() error {
				if err := republish(false); err != nil {
					return err
				}
				verdict := a.awaitRepublication(ctx, db, &r, wait)
				return cmp.Or(a.report(r, func() { a.printRepublication(r) }), verdict)
			})
		})
	streamFlags(cmd, &s.Source, &s.Topic, &s.Tenant, &s.Aggregate)
	periodFlags(cmd, &s.Since, &s.Until, "appended")
	durationFlag(cmd, &wait, "wait", "5s", "how long to follow the progress")
	c.flags(cmd, false)
	cmd.AddCommand(a.cancelRepublishCommand())
	return cmd
}

func (a *app) cancelRepublishCommand() *cobra.Command {
	c := change{app: a}
	cmd := command("cancel REQUEST_ID", "End a republish\n\n`waybill status` shows the IDs of those that are unfinished.",
		cobra.ExactArgs(1), func(ctx context.Context, args []string) error {
			db, err := a.one(ctx, partOutbox)
			if err != nil {
				return err
			}
			return c.carryOut(ctx, plan{Would: "cancel republish " + args[0] + " in " + db.name, harmless: true}, func() error {
				r, err := db.outbox.CancelRepublish(ctx, c.decision(), args[0])
				if errors.Is(err, deadletter.ErrDenied) {
					return fmt.Errorf("database %s has no republish %s", db.name, args[0])
				} else if err != nil {
					return err
				}
				return a.report(r, func() {
					if !r.Cancelled {
						a.out.line("It had finished already.")
					}
					a.printRepublication(r)
				})
			})
		})
	c.flags(cmd, false)
	return cmd
}

func (a *app) printRepublication(r outbox.Republication) {
	a.out.line("Republished %d of %s; the broker rejected %d.", r.Published, count(r.Events, "event"), r.Rejected)
	if r.Cancelled {
		a.out.line("The rest is cancelled.")
	}
}

// stuckRepublishes names the requests that wait for a topic.
func stuckRepublishes(o *outbox.Status) (problems []problem) {
	for _, r := range o.Republishes {
		if len(r.WaitingFor) > 0 {
			problems = append(problems, problem{
				fmt.Sprintf("A republish cannot publish to %s.", strings.Join(r.WaitingFor, ", ")),
				"The relay's log says why. If the topic is gone for good: waybill republish cancel " + r.ID})
		}
	}
	return problems
}

func (a *app) awaitRepublication(ctx context.Context, db *database, r *outbox.Republication, wait time.Duration) error {
	progress := a.progress()
	for deadline := time.Now().Add(wait); r.FinishedAt.IsZero() && r.Events > 0; {
		if time.Now().After(deadline) || !retry.Sleep(ctx, 100*time.Millisecond) {
			why := a.whyPending(ctx, db, deadletter.RelayOwner)
			if len(r.WaitingFor) > 0 {
				why = "the relay cannot publish to " + strings.Join(r.WaitingFor, ", ")
			}
			return exitError{exitPending, "request " + r.ID + " is recorded: " + why}
		}
		status, err := db.outbox.Status(ctx, a.actor, r.Tenant)
		if err != nil {
			return err
		}
		for _, latest := range status.Republishes {
			if latest.ID == r.ID {
				*r = latest
			}
		}
		progress("Republished %d of %d.", r.Published, r.Events)
	}
	return attentionIf(r.Rejected > 0 || r.Published < r.Events)
}
