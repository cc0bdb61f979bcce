package main

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
)

// consumerChange is a plan for one consumer, and the call that carries it out.
type consumerChange struct {
	plan
	act func() error
}

func (c *change) consumerCommand(name, help string, prepare func(context.Context, *inbox.Admin, inbox.Status) (consumerChange, error)) *cobra.Command {
	return command(name+" CONSUMER", help, cobra.ExactArgs(1), func(ctx context.Context, args []string) error {
		db, err := c.one(ctx, partInbox)
		if err != nil {
			return err
		}
		statuses, err := db.inbox.Status(ctx, c.actor, "")
		if err != nil {
			return err
		}
		var names []string
		for _, s := range statuses {
			names = append(names, s.Consumer)
		}
		i := slices.Index(names, args[0])
		if i < 0 {
			return noSuchConsumer(db, args[0], names)
		}
		prepared, err := prepare(ctx, db.inbox, statuses[i])
		if err != nil {
			return err
		}
		return c.apply(ctx, prepared)
	})
}

func noSuchConsumer(db *database, name string, known []string) error {
	return fmt.Errorf("database %s has no consumer %q; it has %q", db.name, name, known)
}

func (c *change) apply(ctx context.Context, prepared consumerChange) error {
	return c.carryOut(ctx, prepared.plan, func() error {
		if err := c.patiently(prepared.act); err != nil {
			return err
		}
		return c.report(map[string]string{"done": prepared.Would}, func() { c.out.line("Done: %s.", prepared.Would) })
	})
}

func forTenant(consumer, tenant string) string {
	if tenant == "" {
		return consumer
	}
	return consumer + " for tenant " + tenant
}

func (a *app) pauseCommand() *cobra.Command {
	c := &change{app: a}
	var tenant string
	cmd := c.consumerCommand("pause", "Stop a consumer's handlers, for one tenant or for all",
		func(ctx context.Context, admin *inbox.Admin, s inbox.Status) (consumerChange, error) {
			return consumerChange{
				plan{Would: "pause " + forTenant(s.Consumer, tenant), harmless: true},
				func() error { return admin.Pause(ctx, c.decision(), s.Consumer, tenant) },
			}, nil
		})
	tenantFlag(cmd, &tenant)
	c.flags(cmd, false)
	return cmd
}

func (a *app) resumeCommand() *cobra.Command {
	c := &change{app: a}
	var tenant string
	cmd := c.consumerCommand("resume", "End the pause that was made with the same arguments",
		func(ctx context.Context, admin *inbox.Admin, s inbox.Status) (consumerChange, error) {
			if tenant != "" && s.Paused {
				a.log.line("The whole consumer stays paused: resume it without --tenant.")
			} else if tenant == "" && len(s.PausedTenants) > 0 {
				a.log.line("These tenants stay paused until resumed with --tenant: %q", s.PausedTenants)
			}
			return consumerChange{
				plan{Would: "resume " + forTenant(s.Consumer, tenant), harmless: true},
				func() error { return admin.Resume(ctx, c.decision(), s.Consumer, tenant) },
			}, nil
		})
	tenantFlag(cmd, &tenant)
	c.flags(cmd, false)
	return cmd
}

func (a *app) moveCommand() *cobra.Command {
	c := &change{app: a}
	var stream envelope.Stream
	var to int64
	var restored bool
	cmd := c.consumerCommand("move", `Set a consumer's position in one stream

Move forward past events that are gone for good. Move back after the producer
was restored to an earlier point: its new events are then applied. A move never
makes an event take effect again.`,
		func(ctx context.Context, admin *inbox.Admin, s inbox.Status) (consumerChange, error) {
			from, err := admin.Positions(ctx, a.actor, s.Consumer, stream)
			if err != nil {
				return consumerChange{}, err
			}
			return consumerChange{
				plan{Would: fmt.Sprintf("move %s from %d to %d in %s", s.Consumer, from[0].LastSequence, to, stream)},
				func() error {
					if restored {
						return admin.MoveAfterRestore(ctx, c.decision(), s.Consumer, stream, to)
					}
					err := admin.Move(ctx, c.decision(), s.Consumer, stream, to)
					if errors.Is(err, inbox.ErrAlreadyApplied) {
						return fmt.Errorf("%w. To apply history again, use a new consumer name. If the producer was restored, add --after-restore", err)
					}
					return err
				},
			}, nil
		})
	streamFlags(cmd, &stream.Source, &stream.Topic, &stream.Tenant, &stream.Aggregate)
	cmd.Flags().Int64Var(&to, "to", 0, "the last `sequence` that counts as applied")
	cmd.Flags().BoolVar(&restored, "after-restore", false, "the producer was restored, and will use the later numbers again: move back before any fork shows")
	requireFlags(cmd, "source", "topic", "tenant", "aggregate", "to")
	c.flags(cmd, true)
	return cmd
}
