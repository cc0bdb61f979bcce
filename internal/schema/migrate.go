package schema

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/retry"
)

var errBusy = errors.New("another process is migrating")

// Migrate applies what is missing. With nothing to do it only reads.
//
// It polls for its locks. Whoever waits for a lock holds a snapshot, which an
// index build would wait for in turn, and keeps all who come later waiting too.
func (s *Schema) Migrate(ctx context.Context, pool *pgxpool.Pool, components ...Component) error {
	for waits := 0; ; {
		done, err := s.advance(ctx, pool, components)
		if done {
			return nil
		}
		if errors.Is(err, errBusy) || pg.Code(err) == "55P03" || pg.Code(err) == "40P01" { // a lock timeout, a deadlock
			if waits++; retry.Sleep(ctx, retry.Delay(waits, 20*time.Millisecond, time.Second)) {
				continue
			}
			err = fmt.Errorf("%w while it waited: %w", ctx.Err(), err)
		}
		if err != nil {
			return fmt.Errorf("migrate schema %q: %w", s.name, err)
		}
	}
}

// advance does the next piece of work, or reports that none is left.
func (s *Schema) advance(ctx context.Context, pool *pgxpool.Pool, components []Component) (done bool, err error) {
	upgrades, installs, err := s.missing(ctx, pool, components)
	if err != nil || len(upgrades)+len(installs) == 0 {
		return err == nil, err
	}
	var build *step
	err = pgx.BeginTxFunc(ctx, pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) (err error) {
		if err := s.tryLock(ctx, tx, "migrate"); err != nil {
			return err
		}
		build, err = s.applyNext(ctx, tx, components)
		return err
	})
	if err == nil && build != nil {
		err = s.buildIndex(ctx, pool, *build, components)
	}
	return false, err
}

// tryLock takes a lock that ends with the transaction, so a pooler cannot strand it.
func (s *Schema) tryLock(ctx context.Context, db Querier, purpose string) error {
	var locked bool
	err := db.QueryRow(ctx, `SELECT pg_try_advisory_xact_lock(hashtextextended($1::text, 0))`, "waybill "+purpose+" "+s.name).Scan(&locked)
	if err == nil && !locked {
		return errBusy
	}
	return err
}

// applyNext runs one upgrade, so that it holds no lock while the next one waits
// for another. New components come last, and whole. If the next upgrade cannot
// run in a transaction, it is returned instead.
func (s *Schema) applyNext(ctx context.Context, tx pgx.Tx, components []Component) (build *step, err error) {
	upgrades, installs, err := s.missing(ctx, tx, components)
	if err != nil {
		return nil, err
	}
	if recorded, err := s.recordPresent(ctx, tx, slices.Concat(upgrades, installs)); err != nil || recorded {
		return nil, err
	}
	if _, err := tx.Exec(ctx, `SET LOCAL lock_timeout = '200ms'`); err != nil {
		return nil, err
	}
	for _, st := range upgrades {
		name, concurrent := st.index()
		if !concurrent {
			return nil, s.apply(ctx, tx, st)
		}
		if built, err := s.indexes(ctx, tx, name, true); err != nil || len(built) == 0 {
			return &st, err
		}
	}
	for _, st := range installs {
		st.script = forNewTable(st.script)
		if err := s.apply(ctx, tx, st); err != nil {
			return nil, err
		}
	}
	return nil, nil
}

func (s *Schema) apply(ctx context.Context, tx pgx.Tx, st step) error {
	if st.first() {
		if _, err := tx.Exec(ctx, requireUTF8); err != nil {
			return err
		}
	}
	_, err := tx.Exec(ctx, s.SQL(st.script))
	switch pg.Code(err) {
	case "42P07", "42723": // a table or a function exists
		return fmt.Errorf("%w: %s finds some of its names taken: restore the whole schema, or give Waybill one of its own: %w", ErrMismatch, st.file, err)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", st.file, err)
	}
	return nil
}

// recordPresent records the steps whose tables and functions are all there, as
// they are after a schema-only dump was loaded, or every table was truncated.
func (s *Schema) recordPresent(ctx context.Context, tx pgx.Tx, steps []step) (recorded bool, err error) {
	rows, _ := tx.Query(ctx, `
		SELECT tablename::text FROM pg_tables WHERE schemaname = $1::text
		UNION SELECT proname::text FROM pg_proc JOIN pg_namespace AS n ON n.oid = pronamespace WHERE nspname = $1::text`, s.name)
	present, err := pgx.CollectRows(rows, pgx.RowTo[string])
	if err != nil {
		return false, err
	}
	for _, st := range steps {
		objects := st.objects()
		if len(objects) == 0 || slices.ContainsFunc(objects, func(name string) bool { return !slices.Contains(present, name) }) {
			continue
		}
		if _, err := tx.Exec(ctx, s.SQL(st.lastLine())); err != nil {
			return false, err
		}
		recorded = true
	}
	return recorded, nil
}
