// Package devserver starts a real, throwaway PostgreSQL server for the examples, the tests and the benchmarks.
//
//	server, err := devserver.StartPostgres(ctx, devserver.PostgresConfig{})
//	defer server.Close()
//	pool, err := pgxpool.New(ctx, server.DSN())
//
// It runs the binaries that [PostgresBin] finds, and downloads some if there are none. The server listens on loopback
// only and stops when this process ends, however it ends. Close also removes its folder, so a program should catch
// Ctrl-C with [os/signal.NotifyContext] and return through its deferred Close.
//
// The broker to go with it is in the package devkafka.
package devserver

import (
	"context"
	"fmt"
	"os"
	"time"

	embeddedpostgres "github.com/fergusstrange/embedded-postgres/v2"
)

// PostgresConfig describes a server. The zero value gives PostgreSQL's own defaults, so commits are durable.
type PostgresConfig struct {
	// Settings are server settings by name, such as "fsync", "max_connections", "max_prepared_transactions" or
	// "wal_level". Default: none.
	Settings map[string]string
	// DataDir is a data folder that outlives the server, and is initialised if it is missing or empty. Its parent
	// must be open to [Account]. Default: a temporary folder, which Close removes.
	DataDir string
	// Port is the port on 127.0.0.1. Default: a free one.
	Port uint16
}

// Postgres is a running server.
type Postgres struct {
	server *embeddedpostgres.EmbeddedPostgres
	origin string
}

// StartPostgres returns once the server takes connections. The context bounds only the start: the server runs until
// Close, so that its clients can shut down in good order after an interrupt.
func StartPostgres(ctx context.Context, config PostgresConfig) (*Postgres, error) {
	supervisor, err := supervisorPath(ctx)
	if err != nil {
		return nil, err
	}
	options := embeddedpostgres.DefaultConfig().
		Supervisor(supervisor).
		Port(uint32(config.Port)).
		Storage(embeddedpostgres.Storage{DataDir: config.DataDir}).
		StartParameters(config.Settings).
		StopTimeout(time.Minute)
	if os.Geteuid() == 0 {
		options = options.RunAs(embeddedpostgres.User{UID: nobody, GID: nobody})
	}

	origin := fmt.Sprintf("PostgreSQL %s (downloaded)", majorOf(string(embeddedpostgres.V18)))
	if bin := PostgresBin(); bin != "" {
		major, err := installedMajor(ctx, bin)
		if err != nil {
			return nil, err
		}
		options = options.Version(embeddedpostgres.PostgresVersion(major + ".0")).Provider(installed(bin))
		origin = fmt.Sprintf("PostgreSQL %s (%s)", major, bin)
	}

	lifetime, abort := context.WithCancel(context.WithoutCancel(ctx))
	defer context.AfterFunc(ctx, abort)()
	server := embeddedpostgres.NewDatabase(options)
	if err := server.StartContext(lifetime); err != nil {
		return nil, fmt.Errorf("start %s; to use other binaries, set %s to their folder: %w", origin, binVariable, err)
	}
	return &Postgres{server: server, origin: origin}, nil
}

// DSN is the superuser's URL for the database "postgres".
func (p *Postgres) DSN() string { return p.server.ConnectionURL() }

// String names the version and where the binaries came from.
func (p *Postgres) String() string { return p.origin }

// Logs returns the end of the server's log, also after Close.
func (p *Postgres) Logs() string { return p.server.Logs() }

// Done is closed when the server has ended, for any reason, and has been cleaned up after.
func (p *Postgres) Done() <-chan struct{} { return p.server.Done() }

// Close stops the server and removes its temporary files. It may be called more than once.
func (p *Postgres) Close() error { return p.server.Close() }

// nobody is the conventional ID of the user and the group that own nothing.
const nobody = 65534

// Account is the user and group that the server runs as: the caller's, unless that is root, which PostgreSQL refuses.
func Account() (uid, gid int) {
	if os.Geteuid() == 0 {
		return nobody, nobody
	}
	return os.Geteuid(), os.Getegid()
}
