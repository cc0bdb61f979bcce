package main

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/internal/schema"
)

// The run-time grants are all of tablePrivileges on every table, less those that are withheld.
var (
	tablePrivileges = []string{"SELECT", "INSERT", "UPDATE", "DELETE"}
	withheld        = map[string][]string{
		"audit":      {"UPDATE", "DELETE"},
		"migrations": {"INSERT", "UPDATE", "DELETE"},
	}
)

func (a *app) printGrants(role string) error {
	s, err := schema.New(a.schemaName(0))
	if err != nil {
		return err
	}
	in, to := pgx.Identifier{s.Name()}.Sanitize(), pgx.Identifier{role}.Sanitize()
	statements := []string{
		fmt.Sprintf("GRANT USAGE ON SCHEMA %s TO %s;", in, to),
		fmt.Sprintf("GRANT %s ON ALL TABLES IN SCHEMA %s TO %s;", strings.Join(tablePrivileges, ", "), in, to),
	}
	for _, name := range slices.Sorted(maps.Keys(withheld)) {
		statements = append(statements, fmt.Sprintf("REVOKE %s ON %s.%s FROM %s;", strings.Join(withheld[name], ", "), in, name, to))
	}
	return a.report(statements, func() {
		for _, statement := range statements {
			a.out.line("%s", statement)
		}
	})
}

// missingGrants asks the catalog, so the role in use needs none of them itself.
func (db *database) missingGrants(ctx context.Context, role string) (missing []string, err error) {
	lacks, err := query[struct{ Privilege, Object string }](ctx, db, `
		WITH space AS (SELECT oid, coalesce(nullif($2::text, ''), current_user)::name AS who FROM pg_namespace WHERE nspname = $1::text)
		SELECT 'USAGE', 'the schema' FROM space WHERE NOT has_schema_privilege(who, oid, 'USAGE')
		UNION ALL
		SELECT privilege, relname::text FROM space JOIN pg_class AS c ON relnamespace = space.oid, unnest($3::text[]) AS privilege
		WHERE relkind = 'r' AND NOT has_table_privilege(who, c.oid, privilege)
		UNION ALL
		SELECT 'EXECUTE', proname::text FROM space JOIN pg_proc AS p ON pronamespace = space.oid
		WHERE NOT has_function_privilege(who, p.oid, 'EXECUTE')`, db.schema.Name(), role, tablePrivileges)
	for _, lack := range lacks {
		if !slices.Contains(withheld[lack.Object], lack.Privilege) {
			missing = append(missing, lack.Privilege+" on "+lack.Object)
		}
	}
	return missing, err
}
