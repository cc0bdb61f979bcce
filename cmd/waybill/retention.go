package main

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/outbox"
)

// remove counts first, and removes once that is confirmed.
func remove[T fmt.Stringer](ctx context.Context, c *change, verb, past string, call func(deadletter.Decision, bool) (T, error)) error {
	var counts T
	run := func(decision deadletter.Decision, dryRun bool) error {
		return c.patiently(func() (err error) {
			counts, err = call(decision, dryRun)
			return err
		})
	}
	if err := run(c.preview(), true); err != nil {
		return err
	}
	return c.carryOut(ctx, plan{Would: verb + " " + counts.String(), Counts: counts}, func() error {
		if err := run(c.decision(), false); err != nil {
			return fmt.Errorf("%w (part of it may be done: run the command again)", err)
		}
		return c.report(counts, func() { c.out.line("%s %s.", past, counts) })
	})
}

type pruned struct {
	Outbox outbox.Pruned `json:"outbox"`
	Inbox  inbox.Pruned  `json:"inbox"`
}

func (p pruned) String() string {
	return fmt.Sprintf("%s, %s, %s and %s", count(p.Outbox.Events, "event"),
		count(p.Inbox.Receipts, "receipt"), count(p.Inbox.Positions, "position"), count(p.Inbox.Letters, "closed letter"))
}

func (a *app) pruneCommand() *cobra.Command {
	c := &change{app: a}
	var request outbox.PruneRequest
	cmd := command("prune", `Delete old events, receipts and closed letters now

Running relays and consumers do this by themselves. An inbox is pruned by the
windows that its consumers last ran with. An outbox is pruned only with
--older-than.`, cobra.NoArgs, func(ctx context.Context, _ []string) error {
		db, err := a.one(ctx, partLetters)
		switch {
		case err != nil:
			return err
		case request.OlderThan > 0:
		case request.ByAgeAlone || !db.has(partInbox):
			return usage("give --older-than, above 0: the relay's replay window, which is %dd unless configured", outbox.DefaultReplayWindow/day)
		case db.has(partOutbox):
			a.log.line("The outbox is left as it is: add --older-than to prune it too.")
		}
		return remove(ctx, c, "prune", "Pruned", func(decision deadletter.Decision, dryRun bool) (p pruned, err error) {
			if request.DryRun = dryRun; db.has(partOutbox) && request.OlderThan > 0 {
				p.Outbox, err = db.outbox.Prune(ctx, decision, request)
			}
			if err == nil && db.has(partInbox) {
				p.Inbox, err = db.inbox.Prune(ctx, decision, inbox.PruneRequest{DryRun: dryRun})
			}
			return p, err
		})
	})
	durationFlag(cmd, &request.OlderThan, "older-than", "0", "how long ago an outbox event must have been published, such as 7d")
	cmd.Flags().BoolVar(&request.ByAgeAlone, "by-age-alone", false, "also delete unpublished events, in an outbox that only change data capture reads")
	c.flags(cmd, true)
	return cmd
}
