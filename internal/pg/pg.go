// Package pg has the habits that all of Waybill's database calls share.
package pg

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

// Timeout bounds one call of Waybill's own, so that a silent network ends it.
const Timeout = 15 * time.Second

// Code returns the SQLSTATE in err, if it has one.
func Code(err error) string {
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		return pgErr.Code
	}
	return ""
}

// IsReadOnly reports whether the server refused a write, as a demoted primary does.
func IsReadOnly(err error) bool { return Code(err) == "25006" }

// IsBadContent reports whether the server refused a value, as it would every time.
func IsBadContent(err error) bool {
	code := Code(err)
	return strings.HasPrefix(code, "22") || strings.HasPrefix(code, "54")
}

// Send runs a batch as one transaction, in one round trip, within [Timeout].
// It runs at READ COMMITTED and with [PlainOutput] whatever the defaults, and
// with sequential scans off, since a cached plan may have been made on an empty
// table. An error from a callback undoes nothing: guards must raise in SQL.
func Send(ctx context.Context, pool *pgxpool.Pool, batch *pgx.Batch) error {
	ctx, cancel := context.WithTimeout(ctx, Timeout)
	defer cancel()
	conn, err := pool.Acquire(ctx)
	if err != nil {
		return err
	}
	defer conn.Release()

	whole := &pgx.Batch{}
	whole.Queue(`BEGIN ISOLATION LEVEL READ COMMITTED`)
	whole.Queue(PreferIndexes + ", " + plainOutput)
	whole.QueuedQueries = append(whole.QueuedQueries, batch.QueuedQueries...)
	whole.Queue(`COMMIT`)
	if err = conn.SendBatch(ctx, whole).Close(); err != nil {
		Abort(ctx, conn.Conn(), err)
	}
	return err
}

// PreferIndexes makes the rest of a transaction use indexes. The penalty that
// does so would also set off the JIT compiler, which costs more than any of
// Waybill's statements.
const PreferIndexes = `SELECT set_config('enable_seqscan', 'off', true), set_config('jit', 'off', true)`

// PlainOutput makes the rest of a transaction spell bytes, times and intervals
// in the one way that pgx can read in the query modes whose results are text.
const PlainOutput = `SELECT ` + plainOutput

const plainOutput = `set_config('bytea_output', 'hex', true), set_config('DateStyle', 'ISO', true), set_config('IntervalStyle', 'postgres', true)`

// HasPlainOutput is an SQL condition: the session has no need of [PlainOutput].
const HasPlainOutput = `current_setting('bytea_output') = 'hex' AND current_setting('DateStyle') LIKE 'ISO%'
	AND current_setting('IntervalStyle') = 'postgres'`

// IsUTF8 is an SQL condition: the session can store any character.
const IsUTF8 = `current_setting('server_encoding') = 'UTF8' AND pg_client_encoding() = 'UTF8'`

// StorableText is SQL that turns a parameter with the bytes of UTF-8 into text.
// Another encoding may lack a character, and would fail the statement each time
// that it is tried. There, all but ASCII is spelled in octal.
func StorableText(parameter string) string {
	return `CASE WHEN ` + IsUTF8 + `
		THEN convert_from(` + parameter + `::bytea, 'UTF8') ELSE encode(` + parameter + `::bytea, 'escape') END`
}

// Abort ends the connection's transaction, if it has one, after cause. It
// closes a read-only connection, since a new one may reach the new primary.
func Abort(ctx context.Context, conn *pgx.Conn, cause error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	if conn.IsClosed() {
		return
	}
	if !IsReadOnly(cause) {
		if conn.PgConn().TxStatus() == 'I' {
			return
		}
		if _, err := conn.Exec(ctx, `ROLLBACK`); err == nil {
			return
		}
	}
	_ = conn.Close(ctx) // the server rolls back either way
}

// InBatches repeats a statement, which does a bounded piece of work and
// returns a count, until that count is 0. It returns the total.
func InBatches(ctx context.Context, pool *pgxpool.Pool, sql string, args ...any) (int64, error) {
	var total int64
	for {
		var count int64
		batch := &pgx.Batch{}
		batch.Queue(sql, args...).QueryRow(func(row pgx.Row) error { return row.Scan(&count) })
		if err := Send(ctx, pool, batch); err != nil || count == 0 {
			return total, err
		}
		total += count
	}
}

// Collect runs one query through [Send] and scans its rows.
func Collect[T any](ctx context.Context, pool *pgxpool.Pool, scan pgx.RowToFunc[T], sql string, args ...any) ([]T, error) {
	var all []T
	batch := &pgx.Batch{}
	batch.Queue(sql, args...).Query(func(rows pgx.Rows) (err error) {
		all, err = pgx.CollectRows(rows, scan)
		return err
	})
	err := Send(ctx, pool, batch)
	return all, err
}

// DeleteAll deletes the rows that have a value in a column. It goes through the table a
// range of pages at a time, which is one pass in short transactions, with no index needed.
func DeleteAll(ctx context.Context, pool *pgxpool.Pool, table, column, value string) error {
	const pagesAtOnce = 256
	var pages int64
	err := pool.QueryRow(ctx, `SELECT pg_relation_size($1::text::regclass) / current_setting('block_size')::int8`, table).Scan(&pages)
	for page := int64(0); page < pages && err == nil; page += pagesAtOnce {
		batch := &pgx.Batch{}
		batch.Queue(`DELETE FROM `+table+` WHERE ctid >= $1::text::tid AND ctid < $2::text::tid AND `+column+` || '' = $3::text`,
			fmt.Sprintf("(%d,0)", page), fmt.Sprintf("(%d,0)", page+pagesAtOnce), value)
		err = Send(ctx, pool, batch)
	}
	return err
}
