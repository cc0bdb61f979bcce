// Package schema names, migrates and checks Waybill's PostgreSQL schema.
package schema

import (
	"cmp"
	"fmt"
	"strings"
	"sync"
	"unicode"
	"unicode/utf8"

	"github.com/jackc/pgx/v5"
)

// Default is the schema that all SQL in this module is written for.
const Default = "waybill"

// bodyQuote delimits function bodies in migrations.
const bodyQuote = "$waybill$"

// Schema rewrites SQL for one schema name.
type Schema struct {
	name      string
	replacer  *strings.Replacer
	rewritten sync.Map
}

// New checks a schema name. The empty name means [Default].
func New(name string) (*Schema, error) {
	name = cmp.Or(name, Default)
	if len(name) > 63 || !utf8.ValidString(name) || strings.ContainsFunc(name, unicode.IsControl) || strings.Contains(name, bodyQuote) {
		return nil, fmt.Errorf("schema name %q must be at most 63 bytes of UTF-8, with no control characters and no %s", name, bodyQuote)
	}
	quoted := pgx.Identifier{name}.Sanitize()
	inLiteral := strings.ReplaceAll(quoted, "'", "''")
	return &Schema{name: name, replacer: strings.NewReplacer(
		"'waybill.", "'"+inLiteral+".",
		"'waybill'", "'"+inLiteral+"'",
		"waybill.", quoted+".",
		"SCHEMA waybill", "SCHEMA "+quoted,
	)}, nil
}

// Name returns the unquoted name.
func (s *Schema) Name() string { return s.name }

// SQL points a statement at this schema. It replaces the name in waybill.x,
// 'waybill.x', 'waybill' and SCHEMA waybill. Results are kept, so statements
// must come from a bounded set.
func (s *Schema) SQL(statement string) string {
	sql, ok := s.rewritten.Load(statement)
	if !ok {
		sql = s.replacer.Replace(statement)
		s.rewritten.Store(statement, sql)
	}
	return sql.(string) //nolint:forcetypeassert // only strings are stored
}
