// Package sqltx presents a pgx transaction as a *sql.Tx. pgx's own driver
// cannot do that: it only works on connections that it opened itself.
package sqltx

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
)

// With calls fn with a *sql.Tx whose statements run in tx. Its Commit and
// Rollback are tx's. Whatever fn leaves open is closed, and tx stays open.
func With(ctx context.Context, tx pgx.Tx, fn func(*sql.Tx) error) error {
	c := &conn{tx: tx}
	db := sql.OpenDB(c)
	defer db.Close()
	// A context that can end would let database/sql roll back behind fn's back.
	sqlTx, err := db.BeginTx(context.WithoutCancel(ctx), nil)
	if err != nil {
		return err
	}
	defer func() {
		c.detached.Store(true)
		_ = sqlTx.Rollback() // it closes rows and statements, and nothing else now
	}()
	return fn(sqlTx)
}

// conn is the connector, its one connection, and that connection's transaction.
type conn struct {
	tx       pgx.Tx
	detached atomic.Bool
}

func (c *conn) Connect(context.Context) (driver.Conn, error) { return c, nil }
func (c *conn) Open(string) (driver.Conn, error)             { return c, nil }
func (c *conn) Driver() driver.Driver                        { return c }
func (c *conn) Begin() (driver.Tx, error)                    { return c, nil }
func (c *conn) Close() error                                 { return nil }
func (c *conn) Commit() error                                { return c.tx.Commit(context.Background()) }

func (c *conn) Rollback() error {
	if c.detached.Load() {
		return nil
	}
	return c.tx.Rollback(context.Background())
}

// CheckNamedValue leaves every argument to pgx, which also knows driver.Valuer.
func (c *conn) CheckNamedValue(*driver.NamedValue) error { return nil }

func (c *conn) ExecContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error) {
	tag, err := c.tx.Exec(ctx, query, values(nil, args)...)
	return driver.RowsAffected(tag.RowsAffected()), err
}

func (c *conn) QueryContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Rows, error) {
	pgxRows, err := c.tx.Query(ctx, query, values([]any{binaryFormats}, args)...)
	if err != nil {
		return nil, err
	}
	return newRows(pgxRows)
}

func values(to []any, args []driver.NamedValue) []any {
	for _, arg := range args {
		to = append(to, arg.Value)
	}
	return to
}

// Prepare only remembers the query, since pgx prepares and caches by itself.
func (c *conn) Prepare(query string) (driver.Stmt, error) { return statement{c, query}, nil }

type statement struct {
	conn  *conn
	query string
}

func (statement) Close() error  { return nil }
func (statement) NumInput() int { return -1 }

func (statement) Exec([]driver.Value) (driver.Result, error) { return nil, errors.ErrUnsupported }
func (statement) Query([]driver.Value) (driver.Rows, error)  { return nil, errors.ErrUnsupported }

func (s statement) ExecContext(ctx context.Context, args []driver.NamedValue) (driver.Result, error) {
	return s.conn.ExecContext(ctx, s.query, args)
}

func (s statement) QueryContext(ctx context.Context, args []driver.NamedValue) (driver.Rows, error) {
	return s.conn.QueryContext(ctx, s.query, args)
}
