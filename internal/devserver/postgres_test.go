package devserver_test

import (
	"context"
	"os"
	"path/filepath"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/internal/devserver"
	"github.com/parcelflow/waybill/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func TestServerIsDurableOutlivesItsContextAndLeavesNothing(t *testing.T) {
	t.Parallel()
	ctx, cancel := context.WithCancel(t.Context())
	server, err := devserver.StartPostgres(ctx, devserver.PostgresConfig{Settings: map[string]string{"max_connections": "17"}})
	cancel()
	require.NoError(t, err)
	defer server.Close()

	pool := pgtest.Connect(t, server.DSN())
	for name, want := range map[string]string{"fsync": "on", "synchronous_commit": "on", "max_connections": "17"} {
		assert.Equal(t, want, pgtest.Value[string](t, pool, "SHOW "+name), name)
	}
	data := pgtest.Value[string](t, pool, "SHOW data_directory")
	require.DirExists(t, data)

	require.NoError(t, server.Close())
	assert.NoDirExists(t, filepath.Dir(data))
	_, err = pgx.Connect(t.Context(), server.DSN())
	require.Error(t, err)
}

func TestWrongBinariesNameTheCure(t *testing.T) {
	bin := t.TempDir()
	t.Setenv("WAYBILL_POSTGRES_BIN", bin)
	_, err := devserver.StartPostgres(t.Context(), devserver.PostgresConfig{})
	require.ErrorContains(t, err, "set WAYBILL_POSTGRES_BIN to a folder that holds postgres")

	require.NoError(t, os.WriteFile(filepath.Join(bin, "postgres"), []byte("#!/bin/sh\necho 'postgres (PostgreSQL) 13.4'\n"), 0o755))
	_, err = devserver.StartPostgres(t.Context(), devserver.PostgresConfig{})
	require.ErrorContains(t, err, "PostgreSQL 14 or newer")
}
