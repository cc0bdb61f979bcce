package inbox_test

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/pgtest"
)

const transactions = `(SELECT DISTINCT xid FROM $.effects) t`

func TestTransactionsAreSharedOnlyAsFarAsAsked(t *testing.T) {
	const mixedGroups = `(SELECT FROM $.effects GROUP BY xid HAVING count(DISTINCT left(event_id, 4)) > 1) t`
	run := func(t *testing.T, config inbox.Config) *world {
		w := newWorld(t)
		config.Workers = 1
		w.apply(w.consumer(config), slices.Concat(grid("tn-a", 3, 1), grid("tn-b", 20, 5))...)
		w.requireOrder(103)
		return w
	}
	t.Run("default", func(t *testing.T) { assert.Equal(t, 103, run(t, inbox.Config{}).count(transactions)) })
	t.Run("MaxBatch", func(t *testing.T) {
		w := run(t, inbox.Config{MaxBatch: 10})
		assert.Less(t, w.count(transactions), 103)
		assert.Zero(t, w.count(`(SELECT FROM $.effects GROUP BY xid HAVING count(*) > 10) t`))
		assert.Zero(t, w.count(mixedGroups))
	})
}

// sharedOrNot runs a test with a transaction for each event, and with shared ones.
func sharedOrNot(t *testing.T, name string, test func(t *testing.T, maxBatch int)) {
	t.Run(name, func(t *testing.T) { test(t, 1) })
	t.Run(name+", shared", func(t *testing.T) { test(t, 500) })
}

func TestF21_OnlyTheMisbehavingEventIsParked(t *testing.T) {
	for name, misbehave := range map[string]func(context.Context, pgx.Tx) error{
		"error":  func(context.Context, pgx.Tx) error { return errBoom },
		"panic":  func(context.Context, pgx.Tx) error { panic("boom") },
		"Goexit": func(context.Context, pgx.Tx) error { runtime.Goexit(); return nil },
		"hidden SQL error": func(ctx context.Context, tx pgx.Tx) error {
			_, _ = tx.Exec(ctx, `SELECT 1/0`)
			return nil
		},
		"open rows": func(ctx context.Context, tx pgx.Tx) error {
			_, err := tx.Query(ctx, `SELECT generate_series(1, 10)`)
			return err
		},
		"panic with open rows": func(ctx context.Context, tx pgx.Tx) error {
			_, _ = tx.Query(ctx, `SELECT generate_series(1, 10)`)
			panic("boom")
		},
		"Commit":   func(ctx context.Context, tx pgx.Tx) error { return tx.Commit(ctx) },
		"Rollback": func(ctx context.Context, tx pgx.Tx) error { return tx.Rollback(ctx) },
		"COMMIT in SQL": func(ctx context.Context, tx pgx.Tx) error {
			_, _ = tx.Exec(ctx, `COMMIT`)
			return nil
		},
		"its own transaction on the connection": func(ctx context.Context, tx pgx.Tx) error {
			return pgx.BeginFunc(ctx, tx.Conn(), func(pgx.Tx) error { return nil })
		},
		"ROLLBACK and BEGIN in SQL": func(ctx context.Context, tx pgx.Tx) error {
			_, err := tx.Exec(ctx, `ROLLBACK AND CHAIN`)
			return err
		},
	} {
		sharedOrNot(t, name, func(t *testing.T, maxBatch int) {
			w := newWorld(t)
			c := w.consumer(inbox.Config{Retry: never, MaxBatch: maxBatch}, func(ctx context.Context, tx pgx.Tx, e orderEvent) error {
				if e.AggregateID == "o7" {
					return misbehave(ctx, tx)
				}
				return nil
			})
			w.apply(c, grid("tn-a", 40, 1)...)
			w.requireOrder(39)
			assert.Equal(t, 39, w.count(`$.receipts`))
			assert.Equal(t, 1, w.count(`$.parked WHERE aggregate_id = 'o7' AND attempts = 1`), w.open())
		})
	}
}

func TestF22_DeferredConstraintIsPinnedOnItsEvent(t *testing.T) {
	w := newWorld(t)
	w.exec(`CREATE TABLE $.notes (note text PRIMARY KEY); INSERT INTO $.notes VALUES ('ok')`)
	w.exec(`ALTER TABLE $.effects ADD FOREIGN KEY (note) REFERENCES $.notes DEFERRABLE INITIALLY DEFERRED`)
	messages := grid("tn-a", 100, 1)
	messages[41] = msg("tn-a/o41#1", withData(`{"note":"unknown"}`))
	w.apply(w.consumer(inbox.Config{Retry: never}), messages...)
	w.requireOrder(99)
	assert.Equal(t, []string{"tn-a/o41#1 retrying HANDLER_FAILED"}, w.open())
	assert.Equal(t, 1, w.count(`$.parked WHERE attempts = 1`))
}

func TestHandlersThatShareRowsSpendNoAttempts(t *testing.T) {
	for _, isolation := range []pgx.TxIsoLevel{pgx.ReadCommitted, pgx.Serializable} {
		t.Run(string(isolation), func(t *testing.T) {
			w := newWorld(t)
			w.exec(`CREATE TABLE $.totals AS SELECT generate_series(0, 2) AS id, 0 AS total`)
			retries := quickly
			retries.MaxAttempts = 1
			c := w.consumer(inbox.Config{Isolation: isolation, Retry: retries}, func(ctx context.Context, tx pgx.Tx, e orderEvent) error {
				_, err := tx.Exec(ctx, w.sql(`UPDATE $.totals SET total = total + 1 WHERE id = $1::int`), (int(e.AggregateID[1])+int(e.AggregateSequence))%3)
				return err
			})
			w.run(c, nil)
			require.NoError(t, c.Deliver(w.ctx, grid("tn-a", 30, 5)))
			w.await(150, `$.effects`)
			w.requireOrder(150)
			assert.Equal(t, 150, pgtest.Value[int](t, w.pool, w.sql(`SELECT sum(total) FROM $.totals`)))
			assert.Zero(t, w.count(`$.parked WHERE attempts > 0`))
		})
	}
}

func TestSlowHandlersRunAlone(t *testing.T) {
	w := newWorld(t)
	w.apply(w.consumer(inbox.Config{Workers: 2, MaxBatch: 500}, func(ctx context.Context, tx pgx.Tx, _ orderEvent) error {
		_, err := tx.Exec(ctx, `SELECT pg_sleep(0.11)`)
		return err
	}), grid("tn-a", 3, 3)...)
	w.requireOrder(9)
	assert.Equal(t, 9, w.count(transactions))
}

func (w *world) queuedConsumer(config inbox.Config) *inbox.Consumer {
	c := w.bare(config)
	inbox.HandleQueued(c, accepted, func(_ context.Context, b *pgx.Batch, e orderEvent) error {
		b.Queue(w.sql(insertEffect), e.EventID, e.Data.Note)
		switch e.Data.Note {
		case "fails":
			b.Queue(`SELECT 1/(random() * 0)::int`)
		case "does not parse":
			b.Queue(`SELEKT`)
		case "bad argument":
			b.Queue(`SELECT $1::int`, struct{}{})
		case "callback fails":
			b.Queue(`SELECT 1`).QueryRow(func(pgx.Row) error { return errBoom })
		case "callback panics":
			b.Queue(`SELECT 1`).QueryRow(func(pgx.Row) error { panic("boom") })
		}
		return nil
	})
	return c
}

func TestQueuedFailureIsPinnedOnItsEvent(t *testing.T) {
	for _, note := range []string{"fails", "does not parse", "bad argument", "callback fails", "callback panics"} {
		sharedOrNot(t, note, func(t *testing.T, maxBatch int) {
			w := newWorld(t)
			messages := grid("tn-a", 40, 1)
			messages[7] = msg("tn-a/o7#1", withData(`{"note":"`+note+`"}`))
			w.apply(w.queuedConsumer(inbox.Config{Retry: never, MaxBatch: maxBatch}), messages...)
			w.requireOrder(39)
			assert.Equal(t, []string{"tn-a/o7#1 retrying HANDLER_FAILED"}, w.open())
		})
	}
}

func TestQueuedStatementsGoBeforeOtherSQL(t *testing.T) {
	w := newWorld(t)
	c := w.queuedConsumer(inbox.Config{Middleware: []inbox.Middleware{
		func(ctx context.Context, tx pgx.Tx, e envelope.Header, next func(context.Context) error) error {
			if err := next(ctx); err != nil || e.AggregateSequence != 3 {
				return err
			}
			return w.write(ctx, tx, orderEvent{EventID: "after"})
		},
	}})
	inbox.Handle(c, envelope.Define[order]("orders", "OrderPacked", 1), w.write)
	w.apply(c, msg("tn-a/o#1"), msg("tn-a/o#2", withType("OrderPacked")), msg("tn-a/o#3"), msg("tn-a/o#4"))
	assert.Equal(t, []string{"tn-a/o#1", "tn-a/o#2", "tn-a/o#3", "after", "tn-a/o#4"}, w.effects(""))
}

func TestMiddlewareCannotEarnAReceiptForAHandlerThatDidNotSucceed(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{Retry: never, Middleware: []inbox.Middleware{
		func(ctx context.Context, _ pgx.Tx, e envelope.Header, next func(context.Context) error) error {
			if e.AggregateID != "skipped" {
				_ = next(ctx)
			}
			return nil
		},
	}}, failing("tn-a/hidden#1", func() error { return errBoom }))
	assert.Equal(t, []string{"retrying HANDLER_FAILED", "retrying HANDLER_FAILED", "applied"},
		w.apply(c, msg("tn-a/skipped#1"), msg("tn-a/hidden#1"), msg("tn-a/fine#1")))
}

func TestSavepointsWorkAndAKeptTransactionIsClosed(t *testing.T) {
	w := newWorld(t)
	var kept pgx.Tx
	c := w.consumer(inbox.Config{}, func(ctx context.Context, tx pgx.Tx, e orderEvent) error {
		kept = tx
		err := pgx.BeginFunc(ctx, tx, func(tx pgx.Tx) error { return errors.Join(w.write(ctx, tx, e), errBoom) })
		assert.ErrorIs(t, err, errBoom)
		return nil
	})
	w.expect(c, msg("tn-a/o#1"), "applied")
	w.requireOrder(1)
	_, err := kept.Exec(w.ctx, `SELECT 1`)
	assert.ErrorIs(t, err, pgx.ErrTxClosed)
	assert.ErrorIs(t, kept.QueryRow(w.ctx, `SELECT 1`).Scan(nil), pgx.ErrTxClosed)
}

func TestF30_EveryKindOfHandlerInEveryQueryMode(t *testing.T) {
	for _, mode := range pgtest.QueryModes(t) {
		t.Run(mode.String(), func(t *testing.T) {
			w := newWorld(t)
			pool := pgtest.Pool(t, func(config *pgxpool.Config) {
				config.ConnConfig.DefaultQueryExecMode = mode
			})
			var failed atomic.Bool
			c := w.consumerOn(pool, inbox.Config{Retry: quickly}, failing("tn-a/o#1", func() error {
				if failed.Swap(true) {
					return nil
				}
				return errBoom
			}))
			of := func(version int) envelope.Definition[order] {
				return envelope.Define[order]("orders", "OrderAccepted", version)
			}
			inbox.HandleQueued(c, of(2), func(_ context.Context, b *pgx.Batch, e orderEvent) error {
				b.Queue(w.sql(insertEffect), e.EventID, e.Data.Note)
				return nil
			})
			inbox.HandleSQL(c, of(3), func(ctx context.Context, tx *sql.Tx, e orderEvent) error {
				assert.Error(t, tx.QueryRowContext(ctx, `SELECT 1 WHERE false`).Scan(new(int)))
				_, err := tx.ExecContext(ctx, w.sql(insertEffect), e.EventID, e.Data.Note)
				return err
			})
			inbox.HandleExternal(c, of(4), func(ctx context.Context, _ string, e orderEvent) error {
				_, err := w.pool.Exec(ctx, w.sql(insertEffect), e.EventID, e.Data.Note)
				return err
			})
			w.run(c, nil)
			const note = `'); --\ $1 é`
			for _, n := range []int{4, 2, 1, 3, 3} {
				w.apply(c, msg(fmt.Sprint("tn-'a/o#", n), withID(fmt.Sprint("tn-a/o#", n)), withVersion(n), withData(fmt.Sprintf(`{"note":%q}`, note))))
			}
			w.await(4, `$.receipts`)
			w.requireOrder(4)
			assert.Equal(t, 4, w.count(`$.effects WHERE note = $1::text`, note))
		})
	}
}

func TestF16_HostileErrorTextIsStoredClean(t *testing.T) {
	w := newWorld(t)
	retries := never
	retries.MaxAttempts = 2
	c := w.consumer(inbox.Config{Retry: retries}, failing("tn-a/o#1", func() error {
		return errors.New("nul\x00 bad\xff " + strings.Repeat("é", 3<<20))
	}))
	w.expect(c, msg("tn-a/o#1"), "retrying HANDLER_FAILED")
	w.retryNow(c)
	assert.Equal(t, []string{"tn-a/o#1 quarantined ATTEMPTS_EXHAUSTED"}, w.open())
	assert.Equal(t, 2, w.count(`$.parked, jsonb_array_elements(history) e WHERE e->>'error' LIKE 'nul� bad� éé%' AND length(e->>'error') < 2000`))
}

func TestErrorClasses(t *testing.T) {
	w := newWorld(t)
	failures := map[string]error{
		"permanent": fmt.Errorf("wrapped: %w", inbox.Permanent(errBoom)), "rejected": inbox.Reject(errBoom),
		"transient": inbox.Transient(errBoom), "later": inbox.RetryAfter(errBoom, 100*time.Hour), "none": inbox.Permanent(nil),
	}
	c := w.consumer(inbox.Config{Retry: never}, func(_ context.Context, _ pgx.Tx, e orderEvent) error {
		if e.AggregateSequence > 1 {
			return nil
		}
		return failures[e.AggregateID]
	})
	for aggregate, want := range map[string][]string{
		"permanent": {"quarantined PERMANENT_FAILURE", "waiting BEHIND"},
		"rejected":  {"rejected", "applied"},
		"transient": {"retrying TRANSIENT_FAILURE", "waiting BEHIND"},
		"later":     {"retrying HANDLER_FAILED", "waiting BEHIND"},
		"none":      {"applied", "applied"},
	} {
		assert.Equal(t, want, w.apply(c, msg("tn-a/"+aggregate+"#1"), msg("tn-a/"+aggregate+"#2")), aggregate)
	}
	assert.Equal(t, []string{"tn-a/rejected#2"}, w.effects("tn-a/rejected"))
	assert.Equal(t, 1, w.count(`$.receipts WHERE result = 'rejected'`))
	assert.Equal(t, 1, w.count(`$.parked WHERE state = 'resolved' AND cause = 'REJECTED' AND history->0->>'error' = 'boom'`))
	w.expect(c, msg("tn-a/rejected#1"), "duplicate")
	assert.Equal(t, 1, w.count(`$.parked WHERE due_at > now() + interval '99 hours' AND attempts = 1`))
}

func TestF28_ATransientErrorThatStaysBacksOffAndCanBeWaived(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{Retry: inbox.RetryPolicy{MaxAttempts: 1, FirstDelay: time.Hour, MaxDelay: 100 * time.Hour}},
		failing("tn-a/o#1", func() error { return inbox.Transient(errBoom) }))
	w.apply(c, msg("tn-a/o#1"), msg("tn-a/o#2"))
	w.retryNow(c)
	w.retryNow(c)
	assert.Equal(t, 1, w.count(`$.parked WHERE state = 'retrying' AND attempts = 0 AND due_at > now() + interval '2.9 hours'`))
	w.control(c)
	w.waive("tn-a/o#1")
	w.drain(c)
	assert.Equal(t, []string{"tn-a/o#2"}, w.effects("tn-a"))
}

func TestOptionsOverrideTheConfigForOneHandler(t *testing.T) {
	w := newWorld(t)
	c := w.bare(inbox.Config{Retry: never})
	inbox.Handle(c, accepted, func(ctx context.Context, tx pgx.Tx, _ orderEvent) error {
		_, err := tx.Exec(ctx, `SELECT pg_sleep(60)`)
		return err
	}, inbox.WithTimeout(50*time.Millisecond), inbox.WithRetry(inbox.RetryPolicy{MaxAttempts: 1}))
	outcomes, err := c.Apply(w.ctx, msg("tn-a/o#1"))
	require.NoError(t, err)
	assert.ErrorContains(t, outcomes[0].Err, "ran out of time")
	assert.Equal(t, []string{"tn-a/o#1 quarantined ATTEMPTS_EXHAUSTED"}, w.open())
}

func TestTenantsStayApartAfterAFailedCommit(t *testing.T) {
	w := newWorld(t)
	w.exec(`
		CREATE SEQUENCE $.commits;
		CREATE FUNCTION $.conflict_once() RETURNS trigger LANGUAGE plpgsql AS $body$ BEGIN
			IF nextval('$.commits') = 1 THEN RAISE serialization_failure; END IF;
			RETURN NULL;
		END $body$;
		CREATE CONSTRAINT TRIGGER conflict_once AFTER INSERT ON $.effects
			DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION $.conflict_once()`)
	c := w.consumer(inbox.Config{Workers: 1, MaxBatch: 500})
	w.apply(c, msg("tn-a/o#1"), msg("tn-b/o#1"), msg("tn-b/p#1"))
	w.requireOrder(3)
	assert.Zero(t, w.count(`(SELECT FROM $.effects GROUP BY xid HAVING count(DISTINCT left(event_id, 4)) > 1) t`))
}

func TestANilPointerInAnErrorIsTheHandlersFailure(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{Retry: never}, failing("tn-a/o#1", func() error { return (*json.SyntaxError)(nil) }))
	w.expect(c, msg("tn-a/o#1"), "retrying HANDLER_FAILED")
	assert.Equal(t, 1, w.count(`$.parked WHERE history::text LIKE '%SyntaxError%'`))
}

func TestAHandlersOwnDeadlineIsNoDatabaseOutage(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{Retry: never}, func(ctx context.Context, tx pgx.Tx, _ orderEvent) error {
		ctx, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
		defer cancel()
		_, err := tx.Exec(ctx, `SELECT pg_sleep(1)`)
		return err
	})
	w.expect(c, msg("tn-a/o#1"), "retrying HANDLER_FAILED")
}

func TestAFailureIsLoggedOnceAndWithoutItsText(t *testing.T) {
	w, logs := newWorld(t), &strings.Builder{}
	logger := slog.New(slog.NewTextHandler(logs, &slog.HandlerOptions{Level: slog.LevelDebug}))
	c := w.consumer(inbox.Config{Retry: never, Workers: 1, Logger: logger}, failing("tn-a/o#2", func() error { return errors.New("personal data") }))
	w.apply(c, msg("tn-a/o#1"), msg("tn-a/o#2"))
	w.retryNow(c)
	assert.Equal(t, 1, strings.Count(logs.String(), "letter="+w.letter("tn-a/o#2")))
	assert.NotContains(t, logs.String(), "personal data")
}

func TestAFirstDelayIsNotCutShortByAMaxDelayThatWasNotSetWithIt(t *testing.T) {
	long := inbox.RetryPolicy{FirstDelay: 4 * time.Hour}
	for name, given := range map[string]struct{ config, handler inbox.RetryPolicy }{
		"in the config":   {config: long},
		"for one handler": {handler: long},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			c := w.bare(inbox.Config{Retry: given.config})
			inbox.Handle(c, accepted, func(context.Context, pgx.Tx, orderEvent) error { return errBoom }, inbox.WithRetry(given.handler))
			w.apply(c, msg("tn-a/o#1"))
			assert.Equal(t, 1, w.count(`$.parked WHERE due_at > now() + interval '2.9 hours'`))
		})
	}
}
