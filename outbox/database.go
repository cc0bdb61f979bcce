package outbox

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/schema"
)

// database runs the outbox's own statements: each within a deadline, at READ
// COMMITTED, in one round trip, and with no session state.
type database struct {
	pool    *pgxpool.Pool
	schema  *schema.Schema
	timeout time.Duration
	// plain is set once sessions are known to start with the settings that [pg.Send] makes.
	plain atomic.Bool
	// utf8 is set once the database is known to store any character.
	utf8 atomic.Bool
}

func newDatabase(pool *pgxpool.Pool, schemaName string) (*database, error) {
	if pool == nil {
		return nil, errNilPool
	}
	s, err := schema.New(schemaName)
	return &database{pool: pool, schema: s, timeout: pg.Timeout}, err
}

// check fails with [ErrNotMigrated] unless this build can use the tables.
func (db *database) check(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, db.timeout)
	defer cancel()
	if err := db.schema.Check(ctx, db.pool, components...); err != nil {
		return err
	}
	var plain, utf8 bool
	err := db.pool.QueryRow(ctx, `
		SELECT current_setting('default_transaction_isolation') = 'read committed' AND `+pg.HasPlainOutput+`, `+pg.IsUTF8).Scan(&plain, &utf8)
	if err == nil {
		db.plain.Store(plain)
		db.utf8.Store(utf8)
	}
	return err
}

// batch is one transaction.
type batch struct {
	pgx.Batch
	db *database
}

// begin starts a batch in which "ORDER BY ... LIMIT" follows an index. Planned
// on a small table, it could otherwise collect and sort every match.
func (db *database) begin() *batch {
	b := &batch{db: db}
	b.Queue(`SELECT set_config('enable_bitmapscan', 'off', true)`)
	return b
}

func (b *batch) add(sql string, args ...any) *pgx.QueuedQuery {
	return b.Queue(b.db.schema.SQL(sql), args...)
}

func (b *batch) commit(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, b.db.timeout)
	defer cancel()
	return pg.Send(ctx, b.db.pool, &b.Batch)
}

func into(targets ...any) func(pgx.Row) error {
	return func(row pgx.Row) error { return row.Scan(targets...) }
}

func (db *database) exec(ctx context.Context, sql string, args ...any) error {
	b := db.begin()
	b.add(sql, args...)
	return b.commit(ctx)
}

func all[T any](ctx context.Context, db *database, scan pgx.RowToFunc[T], sql string, args ...any) (rows []T, err error) {
	b := db.begin()
	b.add(sql, args...).Query(pg.Into(&rows, scan))
	err = b.commit(ctx)
	return rows, err
}

func one[T any](ctx context.Context, db *database, scan pgx.RowToFunc[T], sql string, args ...any) (row T, err error) {
	rows, err := all(ctx, db, scan, sql, args...)
	if err != nil {
		return row, err
	}
	if len(rows) == 0 {
		return row, pgx.ErrNoRows
	}
	return rows[0], nil
}

// poll runs a statement that an idle relay repeats, and whose plan needs no
// help. Where it can, it spares the server the BEGIN and the COMMIT.
func (db *database) poll(ctx context.Context, read func(pgx.Rows) error, sql string, args ...any) error {
	b := &batch{db: db}
	b.add(sql, args...).Query(read)
	if !db.plain.Load() {
		return b.commit(ctx)
	}
	ctx, cancel := context.WithTimeout(ctx, db.timeout)
	defer cancel()
	return db.pool.SendBatch(ctx, &b.Batch).Close()
}
