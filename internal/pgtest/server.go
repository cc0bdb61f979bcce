// Package pgtest gives tests a real PostgreSQL server, and each test a schema or a database of its own on it.
//
//	func TestMain(m *testing.M) { pgtest.Main(m) }
//
//	func TestSomething(t *testing.T) {
//		t.Parallel()
//		pool, schema := pgtest.Pool(t), pgtest.Schema(t)
//		...
//	}
//
// One server is started for the test binary, when a test first needs it. WAYBILL_POSTGRES_BIN chooses its binaries.
// WAYBILL_TEST_POSTGRES names a server, or a PgBouncer, to use instead: it needs a superuser, a few hundred
// connections and max_prepared_transactions above zero.
package pgtest

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"go.uber.org/goleak"

	"github.com/parcelflow/waybill/internal/devserver"
)

// DSNVariable is the environment variable that names an existing server. Set it to [DSN] for a child process.
const DSNVariable = "WAYBILL_TEST_POSTGRES"

// Settings returns the settings of a server for tests, with overrides on top: room for parallel tests, and no waiting
// for the disk. Only a crash of the operating system could tell that fsync is off.
func Settings(overrides map[string]string) map[string]string {
	settings := map[string]string{
		"fsync":                     "off",
		"max_connections":           "500",
		"max_prepared_transactions": "100",
	}
	maps.Copy(settings, overrides)
	return settings
}

// shared is the server of this test binary.
var shared sharedServer

type sharedServer struct {
	mu      sync.Mutex
	managed bool // Main is running, and will call stop
	err     error
	own     *devserver.Postgres
	dsn     string
	admin   *pgxpool.Pool
}

// Main is the whole body of a TestMain. It runs the tests, stops the server, fails the run if a goroutine has leaked,
// and exits.
func Main(m *testing.M, leakOptions ...goleak.Option) {
	shared.managed = true
	release := stopOnInterrupt()
	code := m.Run()
	err := shared.stop()
	release()
	if code == 0 {
		err = errors.Join(err, goleak.Find(leakOptions...))
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "pgtest:", err)
		code = 1
	}
	os.Exit(code)
}

// stopOnInterrupt keeps Ctrl-C from leaving the server's folder behind. A binary that started no server is not ended
// here while it has a signal handler of its own, as a test's child process may.
func stopOnInterrupt() (release func()) {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	go func() {
		received, ok := <-signals
		if !ok {
			return
		}
		shared.mu.Lock()
		own := shared.own
		if own != nil {
			_ = own.Close()
			os.Exit(1)
		}
		shared.mu.Unlock()
		signal.Stop(signals)
		if self, err := os.FindProcess(os.Getpid()); err == nil {
			_ = self.Signal(received)
		}
	}()
	return func() {
		signal.Stop(signals)
		close(signals)
	}
}

// DSN returns the connection string of the shared server. It needs no test, so Example functions can call it, and it
// panics if there is no server to be had.
func DSN() string {
	if err := shared.start(); err != nil {
		panic(err)
	}
	return shared.dsn
}

func (s *sharedServer) start() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.managed {
		return errors.New("pgtest: add func TestMain(m *testing.M) { pgtest.Main(m) } to this package")
	}
	if s.admin != nil || s.err != nil {
		return s.err
	}
	ctx := context.Background()
	if s.dsn = os.Getenv(DSNVariable); s.dsn == "" {
		if s.own, s.err = devserver.StartPostgres(ctx, devserver.PostgresConfig{Settings: Settings(nil)}); s.err != nil {
			return s.err
		}
		s.dsn = s.own.DSN()
	}
	s.admin, s.err = pgxpool.New(ctx, s.dsn)
	return s.err
}

func (s *sharedServer) stop() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.admin != nil {
		s.admin.Close()
	}
	if s.own != nil {
		return s.own.Close()
	}
	return nil
}

// exec runs a statement on a connection that no test can have broken.
func (s *sharedServer) exec(sql string) error {
	if err := s.start(); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	if _, err := s.admin.Exec(ctx, sql); err != nil {
		return fmt.Errorf("%s: %w", sql, err)
	}
	return nil
}
