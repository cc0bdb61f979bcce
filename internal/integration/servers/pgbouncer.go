package servers

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// PgBouncer is a pooler in transaction mode for every database of one server.
type PgBouncer struct {
	dsn, version, dir string
	stop              func()
}

// NewPgBouncer is [StartPgBouncer] for a test.
func NewPgBouncer(t testing.TB, serverDSN string) *PgBouncer {
	t.Helper()
	b, err := StartPgBouncer(t.Context(), serverDSN)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, b.Close()) })
	return b
}

// Round robin moves a client from one server connection to the next, so that reliance on session state shows.
const pgBouncerConfig = `[databases]
* = host=%s port=%d

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %d
unix_socket_dir =
auth_type = scram-sha-256
auth_file = users.txt
pool_mode = transaction
server_round_robin = 1
default_pool_size = 100
max_client_conn = 900
log_connections = 0
log_disconnections = 0
`

// StartPgBouncer puts a PgBouncer in front of the server at serverDSN.
func StartPgBouncer(ctx context.Context, serverDSN string) (*PgBouncer, error) {
	server, err := pgconn.ParseConfig(serverDSN)
	if err != nil {
		return nil, err
	}
	program, major, minor, err := findPgBouncer(ctx)
	if err != nil {
		return nil, err
	}
	port, err := FreePort()
	if err != nil {
		return nil, err
	}
	config := fmt.Sprintf(pgBouncerConfig, server.Host, server.Port, port)
	query := url.Values{"sslmode": {"disable"}}
	if major > 1 || minor >= 21 {
		config += "max_prepared_statements = 200\n"
	} else {
		query.Set("default_query_exec_mode", "exec")
	}
	dsn := url.URL{
		Scheme: "postgresql", User: url.UserPassword(server.User, server.Password),
		Host: loopbackAddr(port), Path: server.Database, RawQuery: query.Encode(),
	}
	dir, err := serverDir("pgbouncer")
	if err != nil {
		return nil, err
	}
	b := &PgBouncer{dsn: dsn.String(), version: fmt.Sprintf("%d.%d", major, minor), dir: dir}

	quote := func(s string) string { return `"` + strings.ReplaceAll(s, `"`, `""`) + `"` }
	err = errors.Join(
		os.WriteFile(filepath.Join(dir, "pgbouncer.ini"), []byte(config), 0o644),
		os.WriteFile(filepath.Join(dir, "users.txt"), []byte(quote(server.User)+" "+quote(server.Password)+"\n"), 0o644))
	if err == nil {
		ready := func(ctx context.Context) error { return requireTrue(ctx, b.dsn, "SELECT true") }
		b.stop, err = startDaemon(ctx, dir, ready, program, "pgbouncer.ini")
	}
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(dir))
	}
	return b, nil
}

func findPgBouncer(ctx context.Context) (program string, major, minor int, err error) {
	if program, err = exec.LookPath("pgbouncer"); err != nil {
		program = "/usr/sbin/pgbouncer" // not on an ordinary user's PATH
	}
	version, err := exec.CommandContext(ctx, program, "--version").Output()
	if err == nil {
		_, err = fmt.Sscanf(string(version), "PgBouncer %d.%d", &major, &minor)
	}
	if err != nil {
		return "", 0, 0, fmt.Errorf("install PgBouncer (apt-get install pgbouncer): %w", err)
	}
	return program, major, minor, nil
}

// DSN reaches the server through the pooler. PgBouncer before 1.21 cannot track prepared statements, so for those
// versions it also puts pgx in the mode that prepares none, as their users must.
func (b *PgBouncer) DSN() string { return b.dsn }

// String names the version.
func (b *PgBouncer) String() string { return "PgBouncer " + b.version }

// Close stops the pooler.
func (b *PgBouncer) Close() error {
	b.stop()
	return os.RemoveAll(b.dir)
}
