package servers

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/testcontainers/testcontainers-go"
	"github.com/testcontainers/testcontainers-go/wait"

	"github.com/parcelflow/waybill/internal/devserver"
	"github.com/parcelflow/waybill/internal/pgtest"
)

// Postgres starts a server with the settings of a [Cluster] and returns its DSN. It is for a test that needs such
// settings and no control over the server, so it honours WAYBILL_TEST_DOCKER.
func Postgres(t testing.TB, settings map[string]string) string {
	t.Helper()
	if !UseDocker() {
		return NewCluster(t, settings).DSN()
	}
	command := []string{"postgres"}
	for name, value := range clusterSettings(settings) {
		command = append(command, "-c", name+"="+value)
	}
	return superuserDSN(Container(t, "postgres:18", "5432/tcp",
		testcontainers.WithCmd(command...),
		testcontainers.WithEnv(map[string]string{"POSTGRES_PASSWORD": "postgres"}),
		// The image's first start only initialises the data.
		testcontainers.WithWaitStrategy(wait.ForLog("ready to accept connections").WithOccurrence(2), wait.ForListeningPort("5432/tcp"))))
}

func superuserDSN(addr string) string {
	return "postgresql://postgres:postgres@" + addr + "/postgres?sslmode=disable"
}

func clusterSettings(overrides map[string]string) map[string]string {
	settings := pgtest.Settings(overrides)
	for name, value := range map[string]string{"wal_level": "logical", "wal_keep_size": "1GB"} {
		if _, set := settings[name]; !set {
			settings[name] = value
		}
	}
	return settings
}

// PostgresTool returns the path of a program that comes with the server, such as pg_dump, pg_restore or psql.
func PostgresTool(name string) (string, error) {
	const hint = "install PostgreSQL (apt-get install postgresql), or set WAYBILL_POSTGRES_BIN to the folder of its binaries"
	bin := devserver.PostgresBin()
	if bin == "" {
		return "", errors.New(hint)
	}
	path := filepath.Join(bin, name)
	if _, err := os.Stat(path); err != nil {
		return "", fmt.Errorf("%s: %w", hint, err)
	}
	return filepath.Abs(path)
}

// Cluster is a PostgreSQL server that keeps its data and its port through stops and starts. DSN and Addr may be called
// at any time; the other methods by one goroutine at a time.
type Cluster struct {
	dir    string
	config devserver.PostgresConfig
	server *devserver.Postgres // the latest run, which may have ended
}

// NewCluster is [StartCluster] for a test. If the test fails, it shows the server's log.
func NewCluster(t testing.TB, settings map[string]string) *Cluster {
	t.Helper()
	c, err := StartCluster(t.Context(), settings)
	return c.closeWith(t, err)
}

func (c *Cluster) closeWith(t testing.TB, startErr error) *Cluster {
	t.Helper()
	require.NoError(t, startErr)
	t.Cleanup(func() {
		assert.NoError(t, c.Close())
		if t.Failed() {
			t.Logf("log of PostgreSQL at %s:\n%s", c.Addr(), c.Logs())
		}
	})
	return c
}

// StartCluster starts a new, empty cluster. Its settings go on top of [pgtest.Settings] and wal_level=logical, and
// ALTER SYSTEM cannot change any of those.
func StartCluster(ctx context.Context, settings map[string]string) (*Cluster, error) {
	return startCluster(ctx, clusterSettings(settings), func(*Cluster) error { return nil })
}

// startCluster lets fill write the data folder before the first start.
func startCluster(ctx context.Context, settings map[string]string, fill func(*Cluster) error) (*Cluster, error) {
	if _, err := PostgresTool("postgres"); err != nil {
		return nil, err
	}
	port, err := FreePort()
	if err != nil {
		return nil, err
	}
	dir, err := serverDir("postgres")
	if err != nil {
		return nil, err
	}
	c := &Cluster{dir: dir, config: devserver.PostgresConfig{Settings: settings, DataDir: filepath.Join(dir, "data"), Port: port}}
	if err = fill(c); err == nil {
		err = c.Start(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(dir))
	}
	return c, nil
}

// Addr is the server's host:port.
func (c *Cluster) Addr() string { return loopbackAddr(c.config.Port) }

// DSN is the superuser's URL for the database "postgres".
func (c *Cluster) DSN() string { return superuserDSN(c.Addr()) }

// Logs returns the end of the log of the latest run.
func (c *Cluster) Logs() string { return c.server.Logs() }

// Start starts a stopped server, and returns when it has recovered and takes connections.
func (c *Cluster) Start(ctx context.Context) error {
	if c.Running() {
		return errors.New("PostgreSQL is already running: call Stop or Crash first")
	}
	server, err := devserver.StartPostgres(ctx, c.config)
	if err == nil {
		c.server = server
	}
	return err
}

// Running reports whether the server has been started, and has not ended since.
func (c *Cluster) Running() bool {
	if c.server == nil {
		return false
	}
	select {
	case <-c.server.Done():
		return false
	default:
		return true
	}
}

// Stop is a fast shutdown: sessions are ended, and a checkpoint is written.
func (c *Cluster) Stop() error { return c.server.Close() }

// Crash is an immediate shutdown. The next Start goes through crash recovery, which empties unlogged tables.
func (c *Cluster) Crash() error {
	if !c.Running() {
		return nil
	}
	lockFile, err := os.ReadFile(filepath.Join(c.config.DataDir, "postmaster.pid"))
	if err != nil {
		return err
	}
	firstLine, _, _ := strings.Cut(string(lockFile), "\n")
	pid, err := strconv.Atoi(firstLine)
	if err != nil {
		return err
	}
	if err := syscall.Kill(pid, syscall.SIGQUIT); err != nil {
		return err
	}
	<-c.server.Done()
	return nil
}

// Restart is Stop and then Start.
func (c *Cluster) Restart(ctx context.Context) error {
	if err := c.Stop(); err != nil {
		return err
	}
	return c.Start(ctx)
}

// Close stops the server and removes its data.
func (c *Cluster) Close() error { return errors.Join(c.Stop(), os.RemoveAll(c.dir)) }
