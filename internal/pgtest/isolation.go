package pgtest

import (
	"context"
	"crypto/rand"
	"net/url"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Pool returns a pool of up to 16 connections to the shared server, closed when the test ends.
func Pool(t testing.TB, configure ...func(*pgxpool.Config)) *pgxpool.Pool {
	t.Helper()
	require.NoError(t, shared.start())
	return Connect(t, DSN(), configure...)
}

// Connect is [Pool] for another database or server.
func Connect(t testing.TB, dsn string, configure ...func(*pgxpool.Config)) *pgxpool.Pool {
	t.Helper()
	config, err := pgxpool.ParseConfig(dsn)
	require.NoError(t, err)
	config.MaxConns = 16
	for _, change := range configure {
		change(config)
	}
	pool, err := pgxpool.NewWithConfig(context.Background(), config)
	require.NoError(t, err)
	t.Cleanup(func() {
		closed := make(chan error, 1)
		go func() {
			pool.Close()
			closed <- nil
		}()
		await(t, closed, "the pool cannot close: a connection, a transaction or a result set is still held")
	})
	return pool
}

// QueryModes returns the pgx modes that can work with the shared server. A DSN that names a mode is a pooler's, behind
// which no statement may be prepared in one round trip and run in another.
func QueryModes(t testing.TB) []pgx.QueryExecMode {
	t.Helper()
	modes := []pgx.QueryExecMode{pgx.QueryExecModeCacheDescribe, pgx.QueryExecModeExec, pgx.QueryExecModeSimpleProtocol}
	if Pool(t).Config().ConnConfig.DefaultQueryExecMode != pgx.QueryExecModeCacheStatement {
		t.Log("behind a pooler, so the modes cache_statement and describe_exec are left out")
		return modes
	}
	return append(modes, pgx.QueryExecModeCacheStatement, pgx.QueryExecModeDescribeExec)
}

// Schema returns the name of a schema that does not exist yet, and that needs no quoting. If it exists when the test
// ends, it is dropped.
func Schema(t testing.TB) string {
	t.Helper()
	require.NoError(t, shared.start())
	name := uniqueName()
	t.Cleanup(func() { assert.NoError(t, shared.exec("DROP SCHEMA IF EXISTS "+name+" CASCADE")) })
	return name
}

// Database returns the connection string of a new, empty database, dropped when the test ends.
// The options are those of CREATE DATABASE.
func Database(t testing.TB, options ...string) string {
	t.Helper()
	dsn, drop, err := createDatabase(options...)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, drop()) })
	return dsn
}

// NewDatabase is [Database] for Example functions, which have no test. Both it and drop panic on failure.
func NewDatabase() (dsn string, drop func()) {
	dsn, tryDrop, err := createDatabase()
	if err != nil {
		panic(err)
	}
	return dsn, func() {
		if err := tryDrop(); err != nil {
			panic(err)
		}
	}
}

func createDatabase(options ...string) (dsn string, drop func() error, err error) {
	name := uniqueName()
	if err := shared.exec("CREATE DATABASE " + name + " TEMPLATE template0 " + strings.Join(options, " ")); err != nil {
		return "", nil, err
	}
	return WithDatabase(DSN(), name), func() error { return shared.exec("DROP DATABASE " + name + " WITH (FORCE)") }, nil
}

// WithDatabase returns dsn, in URL or keyword form, changed to name another database. The name must need no quoting.
func WithDatabase(dsn, name string) string {
	u, err := url.Parse(dsn)
	if err != nil || u.Scheme == "" {
		return dsn + " dbname=" + name
	}
	u.Path = "/" + name
	if query := u.Query(); query.Has("dbname") {
		query.Del("dbname")
		u.RawQuery = strings.ReplaceAll(query.Encode(), "+", "%20")
	}
	return u.String()
}

// uniqueName is random because several test binaries may share a server.
func uniqueName() string { return "test_" + strings.ToLower(rand.Text()[:16]) }
