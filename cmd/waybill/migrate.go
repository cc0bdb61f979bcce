package main

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/spf13/cobra"

	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/schema"
	"github.com/parcelflow/waybill/outbox"
)

var (
	bothParts = []string{partOutbox, partInbox}
	migrators = map[string]struct {
		apply func(context.Context, *pgxpool.Pool, string) error
		files func(string) (map[string]string, error)
		write func(string, string) ([]string, error)
	}{
		partOutbox: {outbox.Migrate, outbox.Migrations, outbox.WriteMigrations},
		partInbox:  {inbox.Migrate, inbox.Migrations, inbox.WriteMigrations},
	}
)

func (a *app) migrateCommand() *cobra.Command {
	var printSQL bool
	var dir, role string
	var as []string
	cmd := command("migrate [outbox] [inbox]", `Create or upgrade the tables, or hand their SQL to another tool

With no argument it upgrades what the database has, and prints or writes both.
--print, --dir and --grants need no database.`, cobra.OnlyValidArgs, func(ctx context.Context, parts []string) error {
		if role != "" {
			return a.printGrants(role, as, parts)
		}
		if !printSQL && dir == "" {
			return a.migrate(ctx, parts)
		}
		if len(parts) == 0 {
			parts = bothParts
		}
		if dir != "" {
			return a.writeFiles(dir, parts)
		}
		files, err := migrationFiles(a.schemaName(0), parts)
		if err != nil {
			return err
		}
		return a.report(files, func() { a.out.block("", schema.ForEmptyDatabase(files)) })
	})
	cmd.ValidArgs = bothParts
	jobsFlag(cmd, &as)
	cmd.Flags().BoolVar(&printSQL, "print", false, "print the SQL for an empty database")
	cmd.Flags().StringVar(&dir, "dir", "", "add the files that this `directory` of goose, golang-migrate or Atlas lacks")
	cmd.Flags().StringVar(&role, "grants", "", "print the grants that this `role` needs at run time")
	cmd.MarkFlagsMutuallyExclusive("print", "dir", "grants")
	return cmd
}

func migrationFiles(schemaName string, parts []string) (map[string]string, error) {
	all := map[string]string{}
	for _, part := range parts {
		files, err := migrators[part].files(schemaName)
		if err != nil {
			return nil, err
		}
		maps.Copy(all, files)
	}
	return all, nil
}

func (a *app) writeFiles(dir string, parts []string) error {
	paths := []string{}
	for _, part := range parts {
		added, err := migrators[part].write(dir, a.schemaName(0))
		if err != nil {
			return err
		}
		paths = append(paths, added...)
	}
	return a.report(paths, func() { a.out.block("", cmp.Or(strings.Join(paths, "\n"), dir+" is up to date.")) })
}

func (a *app) migrate(ctx context.Context, named []string) error {
	databases, err := a.connect(ctx)
	if err != nil {
		return err
	}
	migrated := map[string][]string{}
	for _, db := range databases {
		parts := db.parts()
		if len(named) > 0 {
			parts = named
		}
		if len(parts) == 0 || db.unreadable != nil {
			return cmp.Or(db.need(partLetters), db.need(partOutbox))
		}
		for _, part := range parts {
			if err := a.patiently(func() error { return migrators[part].apply(ctx, db.pool, db.schema.Name()) }); err != nil {
				return fmt.Errorf("database %s: %w", db.name, err)
			}
		}
		migrated[db.name] = parts
	}
	return a.report(migrated, func() {
		for _, db := range databases {
			for _, part := range bothParts {
				if slices.Contains(migrated[db.name], part) {
					a.out.line("%s: the %s in schema %q is up to date.", db.name, part, db.schema.Name())
				} else if len(named) == 0 {
					a.out.line("%s: there is no %s; `waybill migrate %[2]s` adds one.", db.name, part)
				}
			}
		}
	})
}
