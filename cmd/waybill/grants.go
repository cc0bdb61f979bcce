package main

import (
	"context"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/parcelflow/waybill/internal/grants"
	"github.com/parcelflow/waybill/internal/schema"
	"github.com/parcelflow/waybill/internal/spelling"
)

var jobs = map[string]map[string]grants.Role{
	"producer": {partOutbox: grants.Producer},
	"relay":    {partOutbox: grants.Relay},
	"consumer": {partInbox: grants.Consumer},
	"operator": {partOutbox: grants.OutboxOperator, partInbox: grants.InboxOperator},
}

func jobsFlag(cmd *cobra.Command, names *[]string) {
	cmd.Flags().StringSliceVar(names, "as", []string{"producer", "relay", "consumer"}, "the role's `jobs`: any of producer, relay, consumer and operator")
}

// rolesFor returns what the named jobs need on those parts that count.
func rolesFor(names []string, counts func(part string) bool) (roles []grants.Role, err error) {
	for _, name := range names {
		job, known := jobs[spelling.Fold(name)]
		if !known {
			return nil, usage("--as %q is none of producer, relay, consumer and operator", name)
		}
		for _, part := range bothParts {
			if role, needed := job[part]; needed && counts(part) {
				roles = append(roles, role)
			}
		}
	}
	return roles, nil
}

func (a *app) printGrants(grantee string, as, parts []string) error {
	s, err := schema.New(a.schemaName(0))
	if err != nil {
		return err
	}
	roles, err := rolesFor(as, func(part string) bool { return len(parts) == 0 || slices.Contains(parts, part) })
	if err != nil {
		return err
	}
	var sql strings.Builder
	for _, role := range roles {
		sql.WriteString(role.SQL(s.Name(), grantee))
	}
	return a.report(sql.String(), func() { a.out.block("", sql.String()) })
}

// missingGrants asks the catalog, so the role in use needs none of them itself.
func (db *database) missingGrants(ctx context.Context, grantee string, as []string) (missing []string, err error) {
	roles, err := rolesFor(as, func(part string) bool { return db.has(part) || db.unreadable != nil })
	if err != nil {
		return nil, err
	}
	var wanted []string
	for _, role := range roles {
		for _, grant := range role.Grants {
			for _, name := range grant.Tables {
				for _, privilege := range grant.Privileges {
					wanted = append(wanted, privilege+" on "+name)
				}
			}
		}
	}
	lacks, err := query[struct{ Grant string }](ctx, db, `
		WITH space AS (SELECT oid, coalesce(nullif($2::text, ''), current_user)::name AS who FROM pg_namespace WHERE nspname = $1::text)
		SELECT 'USAGE on the schema' FROM space WHERE NOT has_schema_privilege(who, oid, 'USAGE')
		UNION SELECT wanted FROM space JOIN pg_class AS c ON relnamespace = space.oid
			JOIN unnest($3::text[]) AS wanted ON relname = split_part(wanted, ' ', 3)
			WHERE NOT has_table_privilege(who, c.oid, split_part(wanted, ' ', 1))
		UNION SELECT 'EXECUTE on ' || proname FROM space JOIN pg_proc AS p ON pronamespace = space.oid
			WHERE NOT has_function_privilege(who, p.oid, 'EXECUTE')
		ORDER BY 1`, db.schema.Name(), grantee, wanted)
	for _, lack := range lacks {
		missing = append(missing, lack.Grant)
	}
	return missing, err
}
