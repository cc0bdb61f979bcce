package pgtest

import (
	"context"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/require"
)

// DB is a pool, a connection or a transaction.
type DB interface {
	Exec(ctx context.Context, sql string, args ...any) (pgconn.CommandTag, error)
	Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error)
}

// Exec runs a statement, or several if there are no arguments, and requires success.
func Exec(t testing.TB, db DB, sql string, args ...any) {
	t.Helper()
	// Not the test's context, which has ended by the time its cleanups run.
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	_, err := db.Exec(ctx, sql, args...)
	require.NoError(t, err, sql)
}

// Column returns the only column of a query's rows.
func Column[T any](t testing.TB, db DB, sql string, args ...any) []T {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	rows, err := db.Query(ctx, sql, args...)
	require.NoError(t, err, sql)
	values, err := pgx.CollectRows(rows, pgx.RowTo[T])
	require.NoError(t, err, sql)
	return values
}

// Value returns the only column of a query's only row.
func Value[T any](t testing.TB, db DB, sql string, args ...any) T {
	t.Helper()
	values := Column[T](t, db, sql, args...)
	require.Len(t, values, 1, sql)
	return values[0]
}
