package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/internal/devserver"
	"github.com/parcelflow/waybill/internal/pgtest"
)

func TestDoctorChecksReplication(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	home, err := os.MkdirTemp("", "waybill-doctor") //nolint:usetesting // the server's account cannot enter t.TempDir
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, os.RemoveAll(home)) })
	uid, gid := devserver.Account()
	require.NoError(t, os.Chown(home, uid, gid))
	data := filepath.Join(home, "data")
	start := func(settings map[string]string) *devserver.Postgres {
		server, err := devserver.StartPostgres(ctx, devserver.PostgresConfig{DataDir: data, Settings: settings})
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, server.Close()) })
		return server
	}
	server := start(map[string]string{"wal_level": "logical"})
	doctor := func(want int) string { return typed(t, want, "", "doctor", "-d", server.DSN(), "--schema", "waybill") }
	replicate := func(mode, command string) *pgconn.PgConn {
		config, err := pgconn.ParseConfig(server.DSN())
		require.NoError(t, err)
		config.RuntimeParams["replication"] = mode
		conn, err := pgconn.ConnectConfig(ctx, config)
		require.NoError(t, err)
		require.NoError(t, conn.Exec(ctx, command).Close())
		return conn
	}
	typed(t, 0, "", "migrate", "inbox", "-d", server.DSN(), "--schema", "waybill")

	capture := replicate("database", "CREATE_REPLICATION_SLOT capture TEMPORARY LOGICAL pgoutput")
	defer capture.Close(ctx)
	assert.Regexp(t, `durability +ok`, doctor(0), "change data capture is no standby")
	standby := replicate("true", "IDENTIFY_SYSTEM")
	defer standby.Close(ctx)
	assert.Contains(t, doctor(3), "Replication is asynchronous")

	pool := pgtest.Connect(t, server.DSN())
	set := func(name, value string) {
		pgtest.Exec(t, pool, "ALTER SYSTEM SET "+name+" = '"+value+"'")
		pgtest.Exec(t, pool, "SELECT pg_reload_conf()")
		pgtest.Eventually(t, func() bool { return pgtest.Value[string](t, pool, "SHOW "+name) == value })
	}
	set("synchronous_standby_names", "*")
	assert.Regexp(t, `durability +ok`, doctor(0))
	set("synchronous_commit", "local")
	assert.Contains(t, doctor(3), "commits do not wait for the standby")

	pool.Close()
	require.NoError(t, server.Close())
	require.NoError(t, os.WriteFile(filepath.Join(data, "standby.signal"), nil, 0o644))
	require.NoError(t, os.Chown(filepath.Join(data, "standby.signal"), uid, gid))
	server = start(map[string]string{"wal_level": "logical", "fsync": "off", "full_page_writes": "off"})
	assert.Regexp(t, `fsync is off.*full_page_writes is off.*This server is a standby`, strings.ReplaceAll(doctor(3), "\n", " "))
}
