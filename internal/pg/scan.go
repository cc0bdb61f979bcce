package pg

import (
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
)

// Into returns the callback with which a queued query collects its rows.
func Into[T any](all *[]T, scan pgx.RowToFunc[T]) func(pgx.Rows) error {
	return func(rows pgx.Rows) (err error) {
		*all, err = pgx.CollectRows(rows, scan)
		return err
	}
}

// UTC returns a scan target that stores a timestamptz in UTC, and NULL as the zero time.
func UTC(into *time.Time) pgtype.TimestamptzScanner { return (*utc)(into) }

type utc time.Time

func (u *utc) ScanTimestamptz(t pgtype.Timestamptz) error {
	*u = utc(t.Time.UTC())
	return nil
}
