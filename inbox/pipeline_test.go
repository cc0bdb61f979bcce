package inbox_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/inbox"
)

// Neighbours in a job share round trips. These tests show that they share nothing else.

func TestAnEventIsNotChargedWithTheErrorOfOneThatWasHandedBack(t *testing.T) {
	w := newWorld(t)
	c := w.bare(inbox.Config{Workers: 1, Retry: inbox.RetryPolicy{MaxAttempts: 1}})
	inbox.HandleQueued(c, accepted, func(_ context.Context, b *pgx.Batch, e orderEvent) error {
		sleep, number := 0.0, "1"
		switch e.EventID {
		case "tn-a/a#1":
			sleep = 0.8
		case "tn-b/b#1":
			number = "secret of tn-b"
		}
		b.Queue(`SELECT pg_sleep($1::float8), $2::text::int4`, sleep, number)
		return nil
	})
	w.warmUp(c)
	require.NoError(t, c.Deliver(w.ctx, []bus.Message{msg("tn-a/a#1"), msg("tn-a/a#2"), msg("tn-b/b#1")}))
	require.Equal(t, []string{"tn-b/b#1 quarantined ATTEMPTS_EXHAUSTED"}, w.open(),
		"letters with tn-b's error: %v", w.texts(`SELECT event_id FROM $.parked p WHERE p::text LIKE '%secret of tn-b%'`))
}

func TestAHandlersTimeoutDoesNotCountItsNeighboursTime(t *testing.T) {
	config := inbox.Config{Workers: 1, HandlerTimeout: 2 * time.Second, Retry: inbox.RetryPolicy{MaxAttempts: 1}}
	sleepOf := func(e orderEvent) float64 {
		if e.TenantID == "tn-a" {
			return 1.2
		}
		return 0
	}
	t.Run("queued", func(t *testing.T) {
		w := newWorld(t)
		c := w.bare(config)
		inbox.HandleQueued(c, accepted, func(_ context.Context, b *pgx.Batch, e orderEvent) error {
			b.Queue(`SELECT pg_sleep($1::float8)`, sleepOf(e))
			return nil
		})
		w.warmUp(c)
		require.Equal(t, []string{"applied", "applied"}, w.apply(c, msg("tn-a/a#1"), msg("tn-a/a#2")))
	})
	t.Run("a slow commit", func(t *testing.T) {
		w := newWorld(t)
		w.exec(`CREATE FUNCTION $.slow() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(1.2); RETURN NULL; END'`)
		w.exec(`CREATE CONSTRAINT TRIGGER slow AFTER INSERT ON $.effects INITIALLY DEFERRED
			FOR EACH ROW WHEN (NEW.event_id = 'tn-b/b#1') EXECUTE FUNCTION $.slow()`)
		c := w.consumer(config, func(ctx context.Context, tx pgx.Tx, e orderEvent) error {
			_, err := tx.Exec(ctx, `SELECT pg_sleep($1::float8)`, sleepOf(e))
			return err
		})
		w.warmUp(c)
		require.Equal(t, []string{"applied", "applied"}, w.apply(c, msg("tn-b/b#1"), msg("tn-a/a#1")))
	})
}

func TestAHandlerThatTimesOutBehindAQuickNeighbourRunsOnce(t *testing.T) {
	w := newWorld(t)
	var runs atomic.Int32
	c := w.consumer(inbox.Config{Workers: 1, HandlerTimeout: 3 * time.Second, Retry: never}, func(ctx context.Context, _ pgx.Tx, e orderEvent) error {
		if e.AggregateID == "hangs" {
			runs.Add(1)
			<-ctx.Done()
		}
		return ctx.Err()
	})
	w.warmUp(c)
	assert.Equal(t, []string{"applied", "retrying HANDLER_FAILED"}, w.apply(c, msg("tn-a/quick#1"), msg("tn-a/hangs#1")))
	assert.EqualValues(t, 1, runs.Load())
}

func TestAHandlerMayAskForItsConnectionWhileItReadsRows(t *testing.T) {
	w := newWorld(t)
	var runs atomic.Int32
	w.expect(w.consumer(inbox.Config{}, func(ctx context.Context, tx pgx.Tx, _ orderEvent) error {
		runs.Add(1)
		rows, _ := tx.Query(ctx, `SELECT generate_series(1, $1::int4)`, 3)
		for rows.Next() {
			_, known := tx.Conn().TypeMap().TypeForOID(rows.FieldDescriptions()[0].DataTypeOID)
			assert.True(t, known)
		}
		return rows.Err()
	}), msg("tn-a/a#1"), "applied")
	assert.EqualValues(t, 1, runs.Load())
}

func TestAFirstStatementThatIsNeverSentLeavesTheTransactionUsable(t *testing.T) {
	w := newWorld(t)
	c := w.bare(inbox.Config{Retry: never})
	inbox.Handle(c, accepted, func(ctx context.Context, tx pgx.Tx, e orderEvent) error {
		if _, err := tx.Exec(ctx, `SELECT $1::int2`, make(chan int)); err == nil {
			return errBoom
		}
		return w.write(ctx, tx, e)
	})
	w.expect(c, msg("tn-a/a#1"), "applied")
}

func TestACommitThroughTheRowsConnectionLosesNoEvent(t *testing.T) {
	w := newWorld(t)
	c := w.bare(inbox.Config{Retry: never})
	inbox.Handle(c, accepted, func(ctx context.Context, tx pgx.Tx, _ orderEvent) error {
		rows, _ := tx.Query(ctx, `SELECT $1::int4`, 1)
		rows.Close()
		_, _ = rows.Conn().Exec(ctx, `COMMIT`)
		return errBoom
	})
	w.expect(c, msg("tn-a/a#1"), "retrying HANDLER_FAILED")
	require.Zero(t, w.count(`$.receipts`))
}

func TestNoStatementIsPreparedUnderAnotherEventsSettings(t *testing.T) {
	w := newWorld(t)
	var runs atomic.Int32
	role := w.role("")
	w.exec(`REVOKE USAGE ON SCHEMA ` + w.schema + ` FROM ` + role)
	c := w.bare(inbox.Config{Workers: 1})
	inbox.Handle(c, accepted, func(ctx context.Context, tx pgx.Tx, e orderEvent) error {
		runs.Add(1)
		// Each event's statement is new to the connection, and its neighbour's role could not prepare it.
		if _, err := tx.Exec(ctx, w.sql(insertEffect+" -- "+e.EventID), e.EventID, ""); err != nil {
			return err
		}
		_, err := tx.Exec(ctx, `SET LOCAL ROLE `+role)
		return err
	})
	w.warmUp(c)
	w.apply(c, grid("tn-a", 20, 1)...)
	w.requireOrder(20)
	assert.EqualValues(t, 20, runs.Load())
}

func TestAClaimThatIsOvertakenOverridesWhatTheHandlerMakesOfIt(t *testing.T) {
	for name, verdict := range map[string]error{"nil": nil, "Permanent": inbox.Permanent(errBoom), "Reject": inbox.Reject(errBoom)} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			other, c := w.consumer(inbox.Config{}), w.bare(inbox.Config{})
			event := msg("tn-a/o#1")
			inbox.Handle(c, accepted, func(ctx context.Context, tx pgx.Tx, e orderEvent) error {
				_, err := other.Apply(w.ctx, event)
				assert.NoError(t, err)
				assert.Error(t, w.write(ctx, tx, e))
				_, err = tx.Conn().Exec(ctx, w.sql(`ROLLBACK; INSERT INTO $.effects (event_id) VALUES ('stray')`))
				assert.Error(t, err)
				return verdict
			})
			w.expect(c, event, "duplicate")
			w.requireOrder(1)
			assert.Zero(t, w.count(`$.parked`))
		})
	}
}

func TestAHandlersFirstQueryWorksLikeAnyOther(t *testing.T) {
	const numbers = `SELECT 6 / n FROM generate_series($1::int, 0, -1) n LIMIT $2::int`
	w := newWorld(t)
	c := w.bare(inbox.Config{Retry: never, Workers: 1})
	inbox.Handle(c, accepted, func(ctx context.Context, tx pgx.Tx, e orderEvent) error {
		switch e.AggregateID {
		case "rows":
			rows, _ := tx.Query(ctx, numbers, 3, 3)
			got, err := pgx.CollectRows(rows, pgx.RowTo[int])
			assert.NoError(t, err)
			assert.Equal(t, []int{2, 3, 6}, got)
		case "unclosed":
			for rows, _ := tx.Query(ctx, numbers, 3, 3); rows.Next(); {
				assert.NoError(t, rows.Scan(nil))
			}
		case "none":
			assert.ErrorIs(t, tx.QueryRow(ctx, numbers, 3, 0).Scan(nil), pgx.ErrNoRows)
		case "unscannable":
			assert.Error(t, tx.QueryRow(ctx, numbers, 3, 1).Scan(new(chan int)))
		case "fails":
			rows, _ := tx.Query(ctx, numbers, 3, 4)
			_, err := pgx.CollectRows(rows, pgx.RowTo[int])
			assert.ErrorContains(t, err, "division by zero")
			return inbox.Reject(err)
		}
		return w.write(ctx, tx, e)
	})
	w.warmUp(c)
	assert.Equal(t, []string{"applied", "applied", "applied", "rejected", "applied"},
		w.apply(c, msg("tn-a/rows#1"), msg("tn-a/unclosed#1"), msg("tn-a/none#1"), msg("tn-a/fails#1"), msg("tn-a/unscannable#1")))
	w.requireOrder(4)
}
