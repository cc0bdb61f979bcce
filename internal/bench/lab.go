package main

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/internal/devserver"
	"github.com/parcelflow/waybill/internal/integration/servers"
)

// poolSize leaves no side waiting for a connection.
const poolSize = 16

var serverSettings = map[string]string{
	"fsync":              "on",
	"synchronous_commit": "on",
	"shared_buffers":     "1GB",
	// Checkpoints come between runs, not in them.
	"max_wal_size":       "8GB",
	"checkpoint_timeout": "1h",
	// Latency is read from the commit times of an order and its effect.
	"track_commit_timestamp": "on",
}

// lab holds the servers that all runs share.
type lab struct {
	postgres *devserver.Postgres
	admin    *pgxpool.Pool
	// fixtures and brokers are made on first use, and found by name.
	fixtures map[string]string
	brokers  map[string]string
	kafka    *servers.Kafka
	topics   map[string]bool
	closers  []func() error
	names    int
}

func openLab(ctx context.Context) (*lab, error) {
	postgres, err := devserver.StartPostgres(ctx, devserver.PostgresConfig{Settings: serverSettings})
	if err != nil {
		return nil, err
	}
	l := &lab{
		postgres: postgres, closers: []func() error{postgres.Close},
		fixtures: map[string]string{}, brokers: map[string]string{}, topics: map[string]bool{},
	}
	if l.admin, err = pgxpool.New(ctx, postgres.DSN()); err != nil {
		return nil, errors.Join(err, postgres.Close())
	}
	return l, nil
}

func (l *lab) close() (err error) {
	l.admin.Close()
	for _, closer := range slices.Backward(l.closers) {
		err = errors.Join(err, closer())
	}
	return err
}

func (l *lab) String() string {
	var settings []string
	for name, value := range serverSettings {
		settings = append(settings, name+"="+value)
	}
	slices.Sort(settings)
	return fmt.Sprintf("%s, %s/%s, %d CPUs; %s; %s",
		runtime.Version(), runtime.GOOS, runtime.GOARCH, runtime.NumCPU(), l.postgres, strings.Join(settings, " "))
}

// newName returns a name that no database or topic has yet.
func (l *lab) newName() string {
	l.names++
	return fmt.Sprint("bench_", l.names)
}

// database returns an empty database that lasts as long as the trial.
func (t *trial) database() *pgxpool.Pool { return t.copyOf("template1") }

// copyOf returns a copy of a database, which lasts as long as the trial.
func (t *trial) copyOf(template string) *pgxpool.Pool {
	name := t.createDatabase(template)
	t.cleanup(func() { must(t.lab.admin.Exec(context.WithoutCancel(t.ctx), "DROP DATABASE "+name+" WITH (FORCE)")) })
	return t.connect(name)
}

// fixture names a database that fill prepares once for all trials that give the same key.
func (t *trial) fixture(key string, fill func(*pgxpool.Pool)) string {
	if t.lab.fixtures[key] == "" {
		name := t.createDatabase("template1")
		pool := t.connect(name)
		fill(pool)
		t.exec(pool, "VACUUM ANALYZE")
		pool.Close()
		t.lab.fixtures[key] = name
	}
	return t.lab.fixtures[key]
}

func (t *trial) createDatabase(template string) string {
	name := t.lab.newName()
	t.exec(t.lab.admin, "CREATE DATABASE "+name+" TEMPLATE "+template)
	return name
}

func (t *trial) connect(database string) *pgxpool.Pool {
	config := t.lab.admin.Config()
	config.ConnConfig.Database, config.MaxConns = database, poolSize
	return t.warmPool(config)
}

// warmPool returns a pool whose connections are open already.
func (t *trial) warmPool(config *pgxpool.Config) *pgxpool.Pool {
	pool := t.pool(config)
	for range config.MaxConns {
		defer must(pool.Acquire(t.ctx)).Release()
	}
	return pool
}

func (t *trial) pool(config *pgxpool.Config) *pgxpool.Pool {
	pool := must(pgxpool.NewWithConfig(t.ctx, config))
	t.cleanup(pool.Close)
	return pool
}

func (t *trial) exec(pool *pgxpool.Pool, sql string, args ...any) {
	must(pool.Exec(t.ctx, sql, args...))
}

// count counts the rows of a table, which a WHERE clause may follow.
func (t *trial) count(pool *pgxpool.Pool, rows string) int {
	return query[int](t, pool, "SELECT count(*) FROM "+rows)
}

func query[T any](t *trial, pool *pgxpool.Pool, sql string, args ...any) (value T) {
	check(pool.QueryRow(t.ctx, sql, args...).Scan(&value))
	return value
}
