package main

import (
	"cmp"
	"context"
	"fmt"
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
				return cmp.Or(a.report(r, func() {
					a.out.line("Republished %d of %s; the broker rejected %d.", r.Published, count(r.Events, "event"), r.Rejected)
				}), verdict)
			})
		})
	streamFlags(cmd, &s.Source, &s.Topic, &s.Tenant, &s.Aggregate)
	periodFlags(cmd, &s.Since, &s.Until, "appended")
	durationFlag(cmd, &wait, "wait", "5s", "how long to follow the progress")
	c.flags(cmd, false)
	return cmd
}

func (a *app) awaitRepublication(ctx context.Context, db *database, r *outbox.Republication, wait time.Duration) error {
	progress := a.progress()
	for deadline := time.Now().Add(wait); r.FinishedAt.IsZero() && r.Events > 0; {
		if time.Now().After(deadline) || !retry.Sleep(ctx, 100*time.Millisecond) {
			return exitError{exitPending, "the request is recorded: " + a.whyPending(ctx, db, deadletter.RelayOwner)}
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
	return attentionIf(r.Rejected > 0)
}
