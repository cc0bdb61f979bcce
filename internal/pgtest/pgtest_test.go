package pgtest_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func ExampleNewDatabase() {
	dsn, drop := pgtest.NewDatabase()
	defer drop()

	ctx := context.Background()
	conn, err := pgx.Connect(ctx, dsn)
	if err != nil {
		panic(err)
	}
	defer conn.Close(ctx)
	var tables int
	err = conn.QueryRow(ctx, "SELECT count(*) FROM pg_stat_user_tables").Scan(&tables)
	fmt.Println(tables, err)
	// Output: 0 <nil>
}

func TestSchemaAndDatabaseEndWithTheirTest(t *testing.T) {
	t.Parallel()
	pool := pgtest.Pool(t)
	var schema, database string
	existing := func() []string {
		return pgtest.Column[string](t, pool, `
			SELECT nspname FROM pg_namespace WHERE nspname = $1
			UNION ALL SELECT datname FROM pg_database WHERE datname = $2`, schema, database)
	}
	inner := &scope{TB: t}
	schema = pgtest.Schema(inner)
	pgtest.Exec(t, pool, "CREATE SCHEMA "+schema)
	database = pgtest.Value[string](t, pgtest.Connect(inner, pgtest.Database(inner)), "SELECT current_database()")
	require.ElementsMatch(t, []string{schema, database}, existing())

	inner.end()
	assert.Empty(t, inner.failures)
	assert.Empty(t, existing())
}

// scope is a test whose cleanups run, and whose failures are seen, before the real one ends.
type scope struct {
	testing.TB
	cleanups []func()
	failures []string
}

func (s *scope) Cleanup(f func()) { s.cleanups = append([]func(){f}, s.cleanups...) }

func (s *scope) Errorf(format string, args ...any) {
	s.failures = append(s.failures, fmt.Sprintf(format, args...))
}

func (s *scope) end() {
	for _, cleanup := range s.cleanups {
		cleanup()
	}
}

func TestGoFailsTheTestOnAnError(t *testing.T) {
	t.Parallel()
	inner := &scope{TB: t}
	pgtest.Go(inner, func(ctx context.Context) error {
		<-ctx.Done()
		return assert.AnError
	})
	inner.end()
	require.Len(t, inner.failures, 1)
	assert.Contains(t, inner.failures[0], assert.AnError.Error())
}

func TestWithDatabase(t *testing.T) {
	t.Parallel()
	for _, dsn := range []string{
		"postgres://u:p@127.0.0.1:5/old?application_name=a%20b",
		"postgresql://u:p@127.0.0.1:5?dbname=old&application_name=a%20b",
		"host=127.0.0.1 port=5 user=u password=p dbname=old application_name='a b'",
	} {
		config, err := pgconn.ParseConfig(pgtest.WithDatabase(dsn, "new"))
		require.NoError(t, err)
		assert.Equal(t, "new", config.Database, dsn)
		assert.Equal(t, "a b", config.RuntimeParams["application_name"], dsn)
	}
}

func proxiedTable(t *testing.T) (proxy *pgtest.Proxy, proxied *pgxpool.Pool, insert string, count func() int) {
	t.Helper()
	direct, schema := pgtest.Pool(t), pgtest.Schema(t)
	pgtest.Exec(t, direct, fmt.Sprintf("CREATE SCHEMA %[1]s; CREATE TABLE %[1]s.numbers (n int UNIQUE)", schema))
	proxy = pgtest.NewProxy(t)
	return proxy, pgtest.Pool(t, proxy.Route), "INSERT INTO " + schema + ".numbers VALUES ($1)",
		func() int { return pgtest.Value[int](t, direct, "SELECT count(*) FROM "+schema+".numbers") }
}

func TestProxyDropsTheReplyToOneCommit(t *testing.T) {
	t.Parallel()
	proxy, pool, insert, count := proxiedTable(t)
	commit := func(n int) error {
		return pgx.BeginFunc(t.Context(), pool, func(tx pgx.Tx) error {
			pgtest.Exec(t, tx, insert, n)
			return nil
		})
	}
	dropped := proxy.DropNextCommitReply()
	require.Error(t, commit(1))
	<-dropped
	assert.Equal(t, 1, count())
	require.NoError(t, commit(2))
}

func TestProxyDropsTheReplyToAChosenImplicitCommit(t *testing.T) {
	t.Parallel()
	proxy, pool, insert, count := proxiedTable(t)
	pgtest.Exec(t, pool, insert, 1) // prepared from here on, so its text is not sent again
	dropped := proxy.DropCommitReplyOf("numbers")

	pgtest.Exec(t, pool, "BEGIN; SELECT 1; COMMIT")
	_, err := pool.Exec(t.Context(), insert, 1)
	var duplicate *pgconn.PgError
	require.ErrorAs(t, err, &duplicate, "a transaction that fails keeps its reply")

	_, err = pool.Exec(t.Context(), insert, 2)
	require.Error(t, err)
	<-dropped
	assert.Equal(t, 2, count())
}

func TestProxyOutages(t *testing.T) {
	t.Parallel()
	proxy, pool, insert, count := proxiedTable(t)
	tx, err := pool.Begin(t.Context())
	require.NoError(t, err)
	pgtest.Exec(t, tx, insert, 1)
	proxy.Cut()
	require.Error(t, tx.Commit(t.Context()))
	assert.Zero(t, count())
	require.NoError(t, pool.Ping(t.Context()))

	proxy.Refuse()
	require.Error(t, pool.Ping(t.Context()))
	require.Error(t, pool.Ping(t.Context()))
	proxy.Restore()
	require.NoError(t, pool.Ping(t.Context()))

	proxy.Silence()
	brief, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, pool.Ping(brief), context.DeadlineExceeded)
	proxy.Restore()
	require.NoError(t, pool.Ping(t.Context()))
}
