package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/parcelflow/waybill/deadletter"
)

func (a *app) auditCommand() *cobra.Command {
	var tenant string
	var page deadletter.Page
	cmd := command("audit", "Show who decided what, newest first", cobra.NoArgs, func(ctx context.Context, _ []string) error {
		db, err := a.one(ctx, partLetters)
		if err != nil {
			return err
		}
		trail, err := db.registry.Trail(ctx, a.actor, tenant, page)
		if err != nil {
			return err
		}
		return a.report(trail, func() {
			a.out.table(auditTable(trail.Entries))
			a.mentionNextPage(trail.Next)
		})
	})
	tenantFlag(cmd, &tenant)
	pageFlags(cmd, &page)
	return cmd
}

func auditTable(entries []deadletter.AuditEntry) table {
	t := newTable("AT", "ACTOR", "ROLE", "ACTION", "TENANT", "OUTCOME", "SUBJECT", "REASON")
	for _, e := range entries {
		t.add(e.At, e.Actor, e.DatabaseRole, e.Action, e.Tenant, e.Outcome, e.Subject, e.Reason)
	}
	return t
}
