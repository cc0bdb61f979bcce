package schema

import (
	"context"
	"errors"
	"fmt"
	"io/fs"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/internal/pg"
)

// ErrMismatch marks tables that this build cannot use. Waiting will not help.
var ErrMismatch = errors.New("unusable schema")

// Component is a set of tables with a history of its own. Its files are
// migrations/*.sql; the nth in name order brings it to version n, and says so
// in the migrations table itself, so that other tools can apply it too.
type Component struct {
	Name  string
	Files fs.FS
}

func (c Component) fileNames() []string {
	names, _ := fs.Glob(c.Files, "migrations/*.sql") // the pattern is well formed
	return names
}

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

// missing returns the SQL of the migrations that the database lacks.
func (s *Schema) missing(ctx context.Context, db Querier, components []Component) ([]string, error) {
	versions, err := s.Versions(ctx, db)
	if err != nil {
		return nil, err
	}
	var scripts []string
	for _, component := range components {
		names, have := component.fileNames(), versions[component.Name]
		if have.OldestCode > len(names) {
			return nil, fmt.Errorf("%w: the %s tables in %q need a build that knows version %d, and this one knows %d: upgrade Waybill",
				ErrMismatch, component.Name, s.name, have.OldestCode, len(names))
		}
		for _, name := range names[min(have.Current, len(names)):] {
			script, err := fs.ReadFile(component.Files, name)
			if err != nil {
				return nil, err
			}
			scripts = append(scripts, s.SQL(string(script)))
		}
	}
	return scripts, nil
}

// Check fails with [ErrMismatch] unless this build can work on the tables.
// The last component is the one whose Migrate function is the cure.
func (s *Schema) Check(ctx context.Context, db Querier, components ...Component) error {
	scripts, err := s.missing(ctx, db, components)
	if err == nil && len(scripts) > 0 {
		name := components[len(components)-1].Name
		return fmt.Errorf("%w: the %s tables in %q are missing or out of date: call %s.Migrate, or run `waybill migrate`",
			ErrMismatch, name, s.name, name)
	}
	return err
}

// Migrate applies what is missing in one transaction. Its lock ends with that
// transaction, so a pooler cannot strand it. With nothing to do it only reads.
func (s *Schema) Migrate(ctx context.Context, pool *pgxpool.Pool, components ...Component) error {
	err := pgx.BeginTxFunc(ctx, pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, `SELECT pg_advisory_xact_lock(hashtextextended('waybill migrate ' || $1::text, 0))`, s.name); err != nil {
			return err
		}
		scripts, err := s.missing(ctx, tx, components)
		if err != nil {
			return err
		}
		for _, script := range scripts {
			if _, err := tx.Exec(ctx, script); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("migrate schema %q: %w", s.name, err)
	}
	return nil
}

// Export returns each migration's SQL by file name. The names suit
// golang-migrate, and the comments around the SQL are what goose needs.
func (s *Schema) Export(components ...Component) (map[string]string, error) {
	files := map[string]string{}
	for _, component := range components {
		for _, name := range component.fileNames() {
			script, err := fs.ReadFile(component.Files, name)
			if err != nil {
				return nil, err
			}
			files[name[len("migrations/"):]] = "-- +goose Up\n-- +goose StatementBegin\n" + s.SQL(string(script)) + "-- +goose StatementEnd\n"
		}
	}
	return files, nil
}
