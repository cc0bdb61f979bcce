package servers_test

import (
	"context"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/internal/integration/servers"
	"github.com/parcelflow/waybill/internal/pgtest"
)

func numbersIn(t *testing.T, dsn, table string) []int {
	t.Helper()
	return pgtest.Column[int](t, pgtest.Connect(t, dsn), "SELECT n FROM "+table+" ORDER BY n")
}

func TestOnlyACrashEmptiesUnloggedTables(t *testing.T) {
	t.Parallel()
	cluster := servers.NewCluster(t, nil)
	pgtest.Exec(t, pgtest.Connect(t, cluster.DSN()), `
		CREATE TABLE logged AS SELECT 1 AS n;
		CREATE UNLOGGED TABLE unlogged AS SELECT 1 AS n`)

	require.NoError(t, cluster.Restart(t.Context()))
	assert.Equal(t, []int{1}, numbersIn(t, cluster.DSN(), "unlogged"))

	require.NoError(t, cluster.Crash())
	require.NoError(t, cluster.Start(t.Context()))
	assert.Empty(t, numbersIn(t, cluster.DSN(), "unlogged"))
	assert.Equal(t, []int{1}, numbersIn(t, cluster.DSN(), "logged"))
}

func TestSynchronousStandbyHasEveryCommit(t *testing.T) {
	t.Parallel()
	primary := servers.NewCluster(t, nil)
	standby := primary.NewStandby(t, servers.Synchronous)
	pool := pgtest.Connect(t, primary.DSN())
	pgtest.Exec(t, pool, "CREATE TABLE numbers AS SELECT 1 AS n")

	require.NoError(t, standby.Stop())
	brief, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
	defer cancel()
	_, err := pool.Exec(brief, "INSERT INTO numbers VALUES (2)")
	require.ErrorIs(t, err, context.DeadlineExceeded, "a commit waits for the standby")

	require.NoError(t, primary.Crash())
	require.NoError(t, standby.Start(t.Context()))
	require.NoError(t, standby.Promote(t.Context()))
	pgtest.Exec(t, pgtest.Connect(t, standby.DSN()), "INSERT INTO numbers VALUES (3)")
	assert.Equal(t, []int{1, 3}, numbersIn(t, standby.DSN(), "numbers"))
}

func TestAsynchronousStandbyAndCloneLackLaterCommits(t *testing.T) {
	t.Parallel()
	primary := servers.NewCluster(t, nil)
	pool := pgtest.Connect(t, primary.DSN())
	pgtest.Exec(t, pool, "CREATE TABLE numbers AS SELECT 1 AS n")
	standby, clone := primary.NewStandby(t, servers.Asynchronous), primary.NewClone(t)

	require.NoError(t, standby.Stop())
	pgtest.Exec(t, pool, "INSERT INTO numbers VALUES (2)")
	require.NoError(t, primary.Crash())
	require.NoError(t, standby.Start(t.Context()))
	require.NoError(t, standby.Promote(t.Context()))
	assert.Equal(t, []int{1}, numbersIn(t, standby.DSN(), "numbers"))
	assert.Equal(t, []int{1}, numbersIn(t, clone.DSN(), "numbers"))
}

func TestToolsMatchTheServer(t *testing.T) {
	t.Parallel()
	dsn := servers.NewCluster(t, nil).DSN()
	pgtest.Exec(t, pgtest.Connect(t, dsn), "CREATE DATABASE restored")
	pgtest.Exec(t, pgtest.Connect(t, dsn), "CREATE TABLE numbers AS SELECT 1 AS n")
	dump, restored := filepath.Join(t.TempDir(), "dump"), pgtest.WithDatabase(dsn, "restored")
	for _, command := range [][]string{{"pg_dump", "-Fc", "-f", dump, dsn}, {"pg_restore", "-d", restored, dump}} {
		tool, err := servers.PostgresTool(command[0])
		require.NoError(t, err)
		output, err := exec.CommandContext(t.Context(), tool, command[1:]...).CombinedOutput()
		require.NoError(t, err, string(output))
	}
	assert.Equal(t, []int{1}, numbersIn(t, restored, "numbers"))
}

func TestMissingPostgresNamesTheCure(t *testing.T) {
	t.Setenv("WAYBILL_POSTGRES_BIN", t.TempDir())
	_, err := servers.StartCluster(t.Context(), nil)
	require.ErrorContains(t, err, "apt-get install postgresql")
}

func TestPgBouncerMovesAClientBetweenSessions(t *testing.T) {
	t.Parallel()
	bouncer := servers.NewPgBouncer(t, servers.Postgres(t, nil))
	pool := pgtest.Connect(t, bouncer.DSN())
	client, err := pool.Acquire(t.Context())
	require.NoError(t, err)
	defer client.Release()

	const session = "SELECT pg_backend_pid() + $1::int"
	first := pgtest.Value[int](t, client, session, 0)
	require.NoError(t, pgx.BeginFunc(t.Context(), pool, func(other pgx.Tx) error {
		assert.Equal(t, first, pgtest.Value[int](t, other, session, 0), "another client takes the idle session")
		assert.NotEqual(t, first, pgtest.Value[int](t, client, session, 0))
		return nil
	}))
	assert.Equal(t, "logical", pgtest.Value[string](t, pool, "SHOW wal_level"))
}
