package schema

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/internal/pg"
)

// buildIndex runs a step that builds an index while the table is in use. It can
// be interrupted anywhere, and goes on from what it finds.
func (s *Schema) buildIndex(ctx context.Context, pool *pgxpool.Pool, st step, components []Component) error {
	unlock, err := s.lockBuilds(ctx, pool)
	if err != nil {
		return err
	}
	defer unlock()

	// The server goes on with the build of a process that was killed.
	var building bool
	err = pool.QueryRow(ctx, `
		SELECT EXISTS (
			SELECT FROM pg_stat_progress_create_index AS p
			JOIN pg_locks AS l ON l.pid = p.pid AND l.granted
			JOIN pg_class AS c ON c.oid = l.relation
			JOIN pg_namespace AS n ON n.oid = c.relnamespace
			WHERE p.datname = current_database() AND n.nspname = $1::text)`, s.name).Scan(&building)
	if err != nil {
		return err
	}
	if building {
		return errBusy
	}
	// In this order, because the next step renames the index as it records itself.
	name, _ := st.index()
	if built, err := s.indexes(ctx, pool, name, true); err != nil || len(built) > 0 {
		return err
	}
	if upgrades, _, err := s.missing(ctx, pool, components); err != nil || !slices.Contains(upgrades, st) {
		return err
	}

	unfinished, err := s.indexes(ctx, pool, name, false)
	if err != nil {
		return err
	}
	for _, index := range unfinished {
		if _, err := pool.Exec(ctx, `DROP INDEX CONCURRENTLY `+pgx.Identifier{s.name, index}.Sanitize()); err != nil {
			return err
		}
	}
	if _, err = pool.Exec(ctx, s.SQL(st.script)); pg.Code(err) == "57014" {
		return fmt.Errorf("%s was cancelled: migrate again, with no statement_timeout shorter than its index takes to build: %w", st.file, err)
	} else if err != nil {
		return fmt.Errorf("%s: %w", st.file, err)
	}
	return nil
}

// lockBuilds holds a lock in an idle transaction, on a connection that it takes
// out of the pool, which may have only one. It is not the lock of the other
// steps: older builds wait for that one, and would deadlock with the index.
func (s *Schema) lockBuilds(ctx context.Context, pool *pgxpool.Pool) (unlock func(), err error) {
	pooled, err := pool.Acquire(ctx)
	if err != nil {
		return nil, err
	}
	if _, err = pooled.Exec(ctx, `BEGIN ISOLATION LEVEL READ COMMITTED`); err == nil {
		err = s.tryLock(ctx, pooled, "build")
	}
	if err == nil {
		// As a simple query, this also ends the snapshot of the one before.
		_, err = pooled.Exec(ctx, `SET LOCAL idle_in_transaction_session_timeout = 0`)
	}
	if err != nil {
		pg.Abort(ctx, pooled.Conn(), err)
		pooled.Release()
		return nil, err
	}
	conn := pooled.Hijack()
	return func() {
		pg.Abort(ctx, conn, nil)
		_ = conn.Close(ctx) // the server ends the lock either way
	}, nil
}

// indexes returns the finished, or the unfinished, tries at building an index.
func (s *Schema) indexes(ctx context.Context, db Querier, name string, finished bool) ([]string, error) {
	rows, _ := db.Query(ctx, `
		SELECT c.relname::text FROM pg_index AS i
		JOIN pg_class AS c ON c.oid = i.indexrelid
		JOIN pg_namespace AS n ON n.oid = c.relnamespace
		WHERE n.nspname = $1::text AND starts_with(c.relname, $2::text) AND i.indisvalid = $3::bool`, s.name, name, finished)
	return pgx.CollectRows(rows, pgx.RowTo[string])
}
