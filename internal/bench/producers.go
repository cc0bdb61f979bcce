package main

import (
	"context"
	"database/sql"
	"errors"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"golang.org/x/sync/errgroup"
)

const writers = 8

const (
	createOrders = `CREATE TABLE orders (n int8 PRIMARY KEY, tenant text NOT NULL, reference text NOT NULL, total int8 NOT NULL)`
	insertOrder  = `INSERT INTO orders VALUES ($1, $2, $3, 4200)`
)

// producer is one way to store an order together with events.
type producer struct {
	name, settings string
	// table gets a row for each event.
	table   string
	migrate func(*trial, *pgxpool.Pool)
	open    func(*trial, *pgxpool.Pool) commitFunc
}

// commitFunc commits the first event's order, and all the events, in one transaction.
type commitFunc func(ctx context.Context, events []event) error

// install creates the producer's tables and opens it.
func (p producer) install(t *trial, pool *pgxpool.Pool) commitFunc {
	t.exec(pool, createOrders)
	p.migrate(t, pool)
	return p.open(t, pool)
}

func (e event) orderRow() []any { return []any{e.data.N, e.Tenant, e.Aggregate} }

func inPgxTx(pool *pgxpool.Pool, store func(context.Context, pgx.Tx, []event) error) commitFunc {
	return func(ctx context.Context, events []event) error {
		return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
			if _, err := tx.Exec(ctx, insertOrder, events[0].orderRow()...); err != nil {
				return err
			}
			return store(ctx, tx, events)
		})
	}
}

func inSQLTx(db *sql.DB, store func(context.Context, *sql.Tx, []event) error) commitFunc {
	return func(ctx context.Context, events []event) error {
		tx, err := db.BeginTx(ctx, nil)
		if err != nil {
			return err
		}
		if _, err = tx.ExecContext(ctx, insertOrder, events[0].orderRow()...); err == nil {
			err = store(ctx, tx, events)
		}
		if err != nil {
			return errors.Join(err, tx.Rollback())
		}
		return tx.Commit()
	}
}

// sqlDB opens the pool's database through database/sql and pgx's driver.
func (t *trial) sqlDB(pool *pgxpool.Pool) *sql.DB {
	db := stdlib.OpenDB(*pool.Config().ConnConfig)
	db.SetMaxIdleConns(poolSize)
	t.cleanup(func() { check(db.Close()) })
	return db
}

// orderAlone is the business transaction with no outbox at all.
var orderAlone = producer{
	name: "the order alone", settings: "one INSERT in a pgx.Tx, and no event", table: "orders",
	migrate: func(*trial, *pgxpool.Pool) {},
	open: func(_ *trial, pool *pgxpool.Pool) commitFunc {
		return inPgxTx(pool, func(context.Context, pgx.Tx, []event) error { return nil })
	},
}

// write commits the events of w from first up to end, perTx to a transaction, from concurrent writers.
func (t *trial) write(commit commitFunc, w workload, first, end, perTx int) {
	group, ctx := errgroup.WithContext(t.ctx)
	for writer := range writers {
		group.Go(func() error {
			for start := first + writer*perTx; start < end; start += writers * perTx {
				events := make([]event, min(perTx, end-start))
				for i := range events {
					events[i] = w.event(start + i)
				}
				if err := commit(ctx, events); err != nil {
					return err
				}
			}
			return nil
		})
	}
	check(group.Wait())
}

// fill commits all of w quickly.
func (t *trial) fill(commit commitFunc, w workload) {
	t.write(commit, w, 0, w.events, min(250, 1+1<<20/w.payload))
}

// backlog returns a database in which p has stored all of w.
func (t *trial) backlog(p producer, w workload) *pgxpool.Pool {
	return t.copyOf(t.fixture(p.name+p.settings+w.topic+w.String(), func(pool *pgxpool.Pool) { t.fill(p.install(t, pool), w) }))
}

// convert gives each event the form that a library wants.
func convert[T any](events []event, to func(event) T) []T {
	converted := make([]T, len(events))
	for i, e := range events {
		converted[i] = to(e)
	}
	return converted
}
