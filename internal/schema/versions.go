package schema

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/internal/pg"
)

// ErrMismatch marks tables that this build cannot use. Waiting will not help.
var ErrMismatch = errors.New("unusable schema")

// Querier is a pool, a connection or a transaction.
type Querier interface {
	Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error)
	QueryRow(ctx context.Context, sql string, args ...any) pgx.Row
}

// Version is what the database has of one component.
type Version struct {
	Current int
	// OldestCode is the lowest version that a build must know to work on it.
	OldestCode int
}

// Versions returns the installed components by name.
func (s *Schema) Versions(ctx context.Context, db Querier) (map[string]Version, error) {
	versions := map[string]Version{}
	// to_regclass would answer from a cache that is older than the migration lock.
	var exists bool
	err := db.QueryRow(ctx, `
		SELECT EXISTS (SELECT FROM pg_tables WHERE schemaname = $1::text AND tablename = 'migrations')`, s.name).Scan(&exists)
	if err != nil || !exists {
		return versions, err
	}
	rows, _ := db.Query(ctx, s.SQL(`SELECT component, max(version), max(oldest_code) FROM waybill.migrations GROUP BY component`))
	var name string
	var version Version
	_, err = pgx.ForEachRow(rows, []any{&name, &version.Current, &version.OldestCode}, func() error {
		versions[name] = version
		return nil
	})
	if pg.Code(err) == "42703" { // undefined column
		err = fmt.Errorf("%w: %q has a table named migrations that is not Waybill's: give Waybill a schema of its own", ErrMismatch, s.name)
	}
	return versions, err
}

// missing returns the steps that the database lacks, in the order of their
// files: those that upgrade a component, and those that install a new one.
func (s *Schema) missing(ctx context.Context, db Querier, components []Component) (upgrades, installs []step, err error) {
	versions, err := s.Versions(ctx, db)
	if err != nil {
		return nil, nil, err
	}
	for _, component := range components {
		steps, have := component.steps(), versions[component.Name]
		switch {
		case have.OldestCode > len(steps):
			return nil, nil, fmt.Errorf("%w: the %s tables in %q need a build that knows version %d, and this one knows %d: upgrade Waybill",
				ErrMismatch, component.Name, s.name, have.OldestCode, len(steps))
		case have.Current == 0:
			installs = append(installs, steps...)
		case have.Current < len(steps):
			upgrades = append(upgrades, steps[have.Current:]...)
		}
	}
	byFile := func(a, b step) int { return strings.Compare(a.file, b.file) }
	slices.SortFunc(upgrades, byFile)
	slices.SortFunc(installs, byFile)
	return upgrades, installs, nil
}

// Check fails with [ErrMismatch] unless this build can work on the tables.
// The last component is the one whose Migrate function is the cure.
func (s *Schema) Check(ctx context.Context, pool *pgxpool.Pool, components ...Component) error {
	last := components[len(components)-1]
	cure := fmt.Sprintf("call %s.Migrate, or run `waybill migrate %[1]s`", last.Name)
	upgrades, installs, err := s.missing(ctx, pool, components)
	if err != nil {
		return err
	}
	if len(upgrades)+len(installs) > 0 {
		return fmt.Errorf("%w: the %s tables in %q are missing or out of date: %s", ErrMismatch, last.Name, s.name, cure)
	}
	for _, table := range last.NeverEmpty {
		rows, err := pg.Collect(ctx, pool, pgx.RowTo[bool], s.SQL(`SELECT true FROM waybill.`+table+` LIMIT 1`))
		if err != nil {
			return err
		}
		if len(rows) == 0 {
			return fmt.Errorf("%w: the table %s in %q has lost its row: %s", ErrMismatch, table, s.name, cure)
		}
	}
	return nil
}
