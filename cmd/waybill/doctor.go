package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/parcelflow/waybill/internal/pg"
)

// finding is the result of one check. It passed if it has no problems.
type finding struct {
	Database string    `json:"database"`
	Check    string    `json:"check"`
	Problems []problem `json:"problems"`
}

func (a *app) doctorCommand() *cobra.Command {
	var role string
	var as []string
	cmd := command("doctor", "Check the schema, the grants, the relay and the server's durability\n\nIt takes several databases, and exits with 3 if a check fails.",
		cobra.NoArgs, func(ctx context.Context, _ []string) error {
			databases, err := a.connect(ctx)
			if err != nil {
				return err
			}
			var findings []finding
			var verdict error
			for _, db := range databases {
				findings = append(findings, a.examine(ctx, db, role, as)...)
			}
			rows := newTable("DATABASE", "CHECK", "RESULT")
			for _, f := range findings {
				if len(f.Problems) == 0 {
					rows.add(f.Database, f.Check, "ok")
				}
				for _, p := range f.Problems {
					verdict = errAttention
					rows.add(f.Database, f.Check, "PROBLEM: "+p.What)
					rows = append(rows, []string{"", "", p.Advice})
				}
			}
			return cmp.Or(a.report(findings, func() { a.out.table(rows) }), verdict)
		})
	cmd.Flags().StringVar(&role, "role", "", "check the grants of the service's `role` (default: the one that connects)")
	jobsFlag(cmd, &as)
	return cmd
}

func (a *app) examine(ctx context.Context, db *database, role string, as []string) (findings []finding) {
	check := func(name string, problems []problem, err error) {
		if err != nil {
			problems = append(problems, problem{"It could not be checked.", strings.Join(strings.Fields(err.Error()), " ")})
		}
		findings = append(findings, finding{db.name, name, append([]problem{}, problems...)})
	}
	problems, err := db.schemaProblems()
	if check("schema", problems, err); err != nil && pg.Code(err) != "42501" {
		return findings
	}
	problems, err = db.grantProblems(ctx, role, as)
	check("grants", problems, err)
	problems, err = db.durabilityProblems(ctx)
	check("durability", problems, err)
	if db.has(partOutbox) {
		status, err := db.outbox.Status(ctx, a.actor, "")
		if problems = nil; err == nil {
			problems = relayProblems(&status)
		}
		if b := status.Blocker; b != nil && b.Since.IsZero() {
			err = fmt.Errorf("process %d keeps holes open, and only a role with pg_read_all_stats can see for how long", b.PID)
		}
		check("relay", problems, err)
	}
	if db.has(partInbox) {
		consumers, err := db.inbox.Status(ctx, a.actor, "")
		check("consumers", consumerProblems(consumers), err)
	}
	return findings
}

func (db *database) schemaProblems() (problems []problem, err error) {
	if err := db.need(partLetters); err != nil {
		return nil, err
	}
	files, err := migrationFiles(db.schema.Name(), bothParts)
	for _, part := range []string{partLetters, partOutbox, partInbox} {
		known, have := 0, db.installed[part]
		for name := range files {
			if strings.Contains(name, "_waybill_"+part) {
				known++
			}
		}
		versions := fmt.Sprintf("The %s tables are at version %d, and this program knows %d.", part, have.Current, known)
		if have.OldestCode > known {
			problems = append(problems, problem{versions, "Upgrade this program."})
		} else if db.has(part) && have.Current < known {
			problems = append(problems, problem{versions, "Run waybill migrate."})
		}
	}
	return problems, err
}

func (db *database) grantProblems(ctx context.Context, role string, as []string) ([]problem, error) {
	missing, err := db.missingGrants(ctx, role, as)
	if len(missing) == 0 {
		return nil, err
	}
	if len(missing) > screenRows {
		missing = append(missing[:screenRows], fmt.Sprintf("and %d more", len(missing)-screenRows))
	}
	cure := slices.Concat([]string{"waybill migrate"}, db.parts(), []string{
		"--schema", shellWord(db.schema.Name()), "--grants", shellWord(cmp.Or(role, "ROLE")), "--as", strings.Join(as, ","),
	})
	return []problem{{
		"The role lacks " + strings.Join(missing, ", ") + ".",
		"As the owner, run what `" + strings.Join(cure, " ") + "` prints, and grant EXECUTE if it was revoked from PUBLIC.",
	}}, nil
}

func (db *database) durabilityProblems(ctx context.Context) ([]problem, error) {
	return query[problem](ctx, db, `
		WITH tables AS (SELECT c.* FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = relnamespace WHERE nspname = $1::text)
		SELECT what, advice FROM (VALUES
			(current_setting('fsync') = 'off',
				'fsync is off: a power cut can lose or corrupt committed events.', 'Turn it on.'),
			(current_setting('full_page_writes') = 'off',
				'full_page_writes is off: a power cut can corrupt tables.', 'Turn it on, unless the storage never tears a page.'),
			(pg_is_in_recovery(),
				'This server is a standby.', 'Relays and consumers need the primary.'),
			(current_setting('synchronous_standby_names') = '' AND EXISTS (
				SELECT FROM pg_stat_replication AS r WHERE NOT EXISTS (SELECT FROM pg_replication_slots WHERE active_pid = r.pid AND slot_type = 'logical')),
				'Replication is asynchronous: a failover can lose events that were published or acknowledged.', 'Set synchronous_standby_names.'),
			(current_setting('synchronous_standby_names') <> '' AND current_setting('synchronous_commit') = 'local',
				'synchronous_commit is local: commits do not wait for the standby.', 'Set it to on.'),
			(EXISTS (SELECT FROM tables WHERE relkind = 'r' AND relpersistence = 'u' AND relname <> 'boot'),
				'A table other than boot is UNLOGGED: a crash empties it.', 'Run ALTER TABLE ... SET LOGGED.'),
			(EXISTS (SELECT FROM tables JOIN pg_sequence ON seqrelid = oid WHERE relname = 'events_position_seq' AND seqcache <> 1),
				'The sequence of event positions has a cache: the relay can miss events.', 'Run ALTER TABLE events ALTER position SET CACHE 1.')
		) AS checks (failed, what, advice) WHERE failed`, db.schema.Name())
}
