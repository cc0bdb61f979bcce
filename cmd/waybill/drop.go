package main

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/outbox"
)

func (a *app) dropCommand() *cobra.Command {
	c := &change{app: a}
	var outboxOnly bool
	cmd := command("drop CONSUMER", `Remove a retired consumer's positions, receipts and letters

With no broker the outbox keeps events for each consumer. This releases those
too. If the outbox is in another database, run it on both.`,
		cobra.ExactArgs(1), func(ctx context.Context, args []string) error {
			part := partLetters
			if outboxOnly {
				part = partOutbox
			}
			db, err := c.one(ctx, part)
			if err != nil {
				return err
			}
			drops, err := c.planDrops(ctx, db, args[0], outboxOnly)
			if err != nil {
				return err
			}
			var would []string
			for _, drop := range drops {
				would = append(would, drop.Would)
			}
			return c.apply(ctx, consumerChange{plan{Would: strings.Join(would, ", and ")}, func() error {
				// Each step is taken once, though a later one may have to be repeated.
				for ; len(drops) > 0; drops = drops[1:] {
					if err := drops[0].act(); err != nil {
						return err
					}
				}
				return nil
			}})
		})
	cmd.Flags().BoolVar(&outboxOnly, "outbox-only", false, "release only what the outbox keeps for it, and keep its receipts")
	c.flags(cmd, true)
	return cmd
}

// planDrops has a step for each half of the database that knows the consumer.
func (c *change) planDrops(ctx context.Context, db *database, name string, outboxOnly bool) (drops []consumerChange, err error) {
	var names []string
	if db.has(partOutbox) {
		status, err := db.outbox.Status(ctx, c.actor, "")
		if err != nil {
			return nil, err
		}
		for _, s := range status.Subscribers {
			names = append(names, s.Consumer)
		}
		if slices.ContainsFunc(status.Subscribers, func(s outbox.Subscriber) bool { return s.Consumer == name }) {
			drops = append(drops, consumerChange{
				plan{Would: "release the events that the outbox keeps for " + name},
				func() error { return db.outbox.Drop(ctx, c.decision(), name) },
			})
		}
	}
	if db.has(partInbox) && !outboxOnly {
		statuses, err := db.inbox.Status(ctx, c.actor, "")
		if err != nil {
			return nil, err
		}
		for _, s := range statuses {
			names = append(names, s.Consumer)
		}
		if i := slices.IndexFunc(statuses, func(s inbox.Status) bool { return s.Consumer == name }); i >= 0 {
			if statuses[i].Replicas > 0 {
				return nil, fmt.Errorf("consumer %q is running: stop all its replicas first", name)
			}
			drops = append(drops, consumerChange{
				plan{Would: "drop " + name + " with its positions, receipts and letters, open ones too"},
				func() error { return db.inbox.Drop(ctx, c.decision(), name) },
			})
		}
	}
	if len(drops) == 0 {
		slices.Sort(names)
		return nil, noSuchConsumer(db, name, slices.Compact(names))
	}
	return drops, nil
}
