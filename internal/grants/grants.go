// Package grants lists the least privileges that each kind of process needs.
// A test runs on exactly these, and docs/database.md is checked against them.
package grants

import (
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"
)

// Role is a kind of process. Besides its grants it needs USAGE on the schema.
type Role struct {
	Name   string
	Grants []Grant
}

// Grant gives each of the privileges on each of the tables.
type Grant struct {
	Privileges, Tables []string
}

func on(privileges, tables string) Grant {
	return Grant{Privileges: strings.Fields(privileges), Tables: strings.Fields(tables)}
}

// The roles. An operator has one for each side, since a database may hold only one.
var (
	Producer = Role{"producer", []Grant{
		on("SELECT", "migrations checkpoint"),
		on("SELECT INSERT", "events"),
		on("SELECT INSERT UPDATE", "streams"),
	}}
	Relay = Role{"relay", []Grant{
		on("SELECT", "migrations erasures tombstones"),
		on("INSERT", "audit"),
		on("SELECT INSERT", "boot"),
		on("SELECT UPDATE", "checkpoint lease"),
		on("SELECT DELETE", "events"),
		on("SELECT INSERT DELETE", "publications redeliveries"),
		on("SELECT INSERT UPDATE", "subscriptions bookmarks"),
		on("SELECT INSERT UPDATE DELETE", "republishes parked"),
	}}
	Consumer = Role{"consumer", []Grant{
		on("SELECT", "migrations erasures tombstones"),
		on("INSERT", "audit"),
		on("SELECT UPDATE", "pauses"), // a row lock needs UPDATE
		on("SELECT INSERT UPDATE", "consumers"),
		on("SELECT INSERT UPDATE DELETE", "positions receipts replicas parked backlog leases runs"),
	}}
	OutboxOperator = Role{"outbox_operator", append([]Grant{
		on("SELECT", "streams checkpoint lease bookmarks redeliveries"),
		on("SELECT DELETE", "publications subscriptions"),
		on("SELECT INSERT UPDATE DELETE", "republishes"),
		on("SELECT UPDATE DELETE", "events"),
	}, letters...)}
	InboxOperator = Role{"inbox_operator", append([]Grant{
		on("SELECT DELETE", "replicas"),
		on("SELECT INSERT DELETE", "pauses"),
		on("SELECT UPDATE DELETE", "consumers receipts backlog leases runs"), // pruning locks rows
		on("SELECT INSERT UPDATE DELETE", "positions"),
	}, letters...)}

	letters = []Grant{
		on("SELECT", "migrations"),
		on("SELECT INSERT", "audit"),
		on("SELECT INSERT UPDATE", "erasures tombstones"),
		on("SELECT UPDATE DELETE", "parked"),
	}

	// Roles has them all.
	Roles = []Role{Producer, Relay, Consumer, OutboxOperator, InboxOperator}
)

// SQL returns the statements, one a line, that give grantee the role's privileges in a schema.
func (r Role) SQL(schema, grantee string) string {
	schema, grantee = pgx.Identifier{schema}.Sanitize(), pgx.Identifier{grantee}.Sanitize()
	var sql strings.Builder
	fmt.Fprintf(&sql, "GRANT USAGE ON SCHEMA %s TO %s;\n", schema, grantee)
	for _, grant := range r.Grants {
		fmt.Fprintf(&sql, "GRANT %s ON %s.%s TO %s;\n",
			strings.Join(grant.Privileges, ", "), schema, strings.Join(grant.Tables, ", "+schema+"."), grantee)
	}
	return sql.String()
}
