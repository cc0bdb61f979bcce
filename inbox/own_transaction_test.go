package inbox_test

import (
	"context"
	"fmt"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/pgtest"
)

// statement is SQL with "$." for the schema, and its arguments.
type statement struct {
	sql  string
	args []any
}

func do(sql string, args ...any) statement { return statement{sql, args} }

// script is a handler that only sends statements.
type script func(orderEvent) []statement

type scripter func(inbox.Config, script) *inbox.Consumer

// withEachHandlerKind runs a test with scripts that execute their statements, and with ones that queue them.
// The consumers have one worker and have learnt that events are quick, so neighbours share round trips.
func withEachHandlerKind(t *testing.T, test func(t *testing.T, w *world, consumer scripter)) {
	for _, kind := range []string{"Handle", "HandleQueued"} {
		t.Run(kind, func(t *testing.T) {
			w := newWorld(t)
			test(t, w, func(config inbox.Config, script script) *inbox.Consumer {
				config.Workers, config.Retry = 1, never
				c := w.bare(config)
				if kind == "Handle" {
					inbox.Handle(c, accepted, func(ctx context.Context, tx pgx.Tx, e orderEvent) error {
						for _, s := range script(e) {
							if _, err := tx.Exec(ctx, w.sql(s.sql), s.args...); err != nil {
								return err
							}
						}
						return nil
					})
				} else {
					inbox.HandleQueued(c, accepted, func(_ context.Context, b *pgx.Batch, e orderEvent) error {
						for _, s := range script(e) {
							b.Queue(w.sql(s.sql), s.args...)
						}
						return nil
					})
				}
				w.warmUp(c)
				return c
			})
		})
	}
}

// warmUp registers a handler that does nothing, and lets the consumer measure it.
func (w *world) warmUp(c *inbox.Consumer) {
	w.t.Helper()
	inbox.HandleQueued(c, envelope.Define[order]("orders", "Warm", 1), func(context.Context, *pgx.Batch, orderEvent) error { return nil })
	var messages []bus.Message
	for i := range 100 {
		messages = append(messages, msg(fmt.Sprintf("tn-a/warm%d#1", i), withType("Warm")))
	}
	w.apply(c, messages...)
}

func effect(e orderEvent) statement { return do(insertEffect, e.EventID, e.Data.Note) }

// role returns a new role that may use the schema and its effects, but none of Waybill's tables.
func (w *world) role(attributes string) string {
	role := pgtest.Schema(w.t)
	w.exec(fmt.Sprintf(`CREATE ROLE %[1]s %[2]s; GRANT USAGE ON SCHEMA %[3]s TO %[1]s; GRANT ALL ON $.effects TO %[1]s`, role, attributes, w.schema))
	return role
}

func TestEachEventHasItsOwnNow(t *testing.T) {
	withEachHandlerKind(t, func(t *testing.T, w *world, consumer scripter) {
		w.exec(`ALTER TABLE $.effects ADD created_at timestamptz DEFAULT now()`)
		w.apply(consumer(inbox.Config{}, func(e orderEvent) []statement { return []statement{effect(e)} }), grid("tn-a", 1, 3)...)
		assert.Equal(t, []string{"tn-a/o0#3", "tn-a/o0#2", "tn-a/o0#1"}, w.texts(`SELECT event_id FROM $.effects ORDER BY created_at DESC, n`))
	})
}

func TestARoleEndsWithTheHandlerThatSetIt(t *testing.T) {
	withEachHandlerKind(t, func(t *testing.T, w *world, consumer scripter) {
		role := w.role("BYPASSRLS")
		w.apply(consumer(inbox.Config{}, func(e orderEvent) []statement {
			note := do(`INSERT INTO $.effects (event_id, note) VALUES ($1::text, current_user)`, e.EventID)
			if e.AggregateSequence == 1 {
				return []statement{do(`SET LOCAL ROLE ` + role), note}
			}
			return []statement{note}
		}), grid("tn-a", 5, 2)...)
		w.requireOrder(10)
		assert.Equal(t, []string{"1"}, w.texts(`SELECT DISTINCT right(event_id, 1) FROM $.effects WHERE note = $1::text`, role))
	})
}

func TestADeferredTriggerSeesEachEventsResult(t *testing.T) {
	withEachHandlerKind(t, func(t *testing.T, w *world, consumer scripter) {
		w.exec(`
			CREATE TABLE $.account AS SELECT 0 AS balance;
			CREATE FUNCTION $.no_overdraft() RETURNS trigger LANGUAGE plpgsql AS $body$ BEGIN
				IF (SELECT balance FROM $.account) < 0 THEN RAISE 'overdraft'; END IF;
				RETURN NULL;
			END $body$;
			CREATE CONSTRAINT TRIGGER no_overdraft AFTER UPDATE ON $.account DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION $.no_overdraft()`)
		amounts := map[string]int{"gift": 1, "withdrawal": -50, "deposit": 100}
		c := consumer(inbox.Config{}, func(e orderEvent) []statement {
			return []statement{do(`UPDATE $.account SET balance = balance + $1::int`, amounts[e.AggregateID])}
		})
		assert.Equal(t, []string{"applied", "retrying HANDLER_FAILED", "applied"},
			w.apply(c, msg("tn-a/gift#1"), msg("tn-a/withdrawal#1"), msg("tn-a/deposit#1")))
		assert.Equal(t, 1, w.count(`$.account WHERE balance = 101`))
	})
}

func TestATemporaryTableIsEmptiedAfterEachEvent(t *testing.T) {
	withEachHandlerKind(t, func(t *testing.T, w *world, consumer scripter) {
		w.apply(consumer(inbox.Config{}, func(e orderEvent) []statement {
			return []statement{do(fmt.Sprintf(`DO $body$ BEGIN
				CREATE TEMP TABLE IF NOT EXISTS staged (id text) ON COMMIT DELETE ROWS;
				INSERT INTO staged VALUES ('%s');
				INSERT INTO $.effects (event_id) SELECT id FROM staged;
			END $body$`, e.EventID))}
		}), grid("tn-a", 1, 3)...)
		w.requireOrder(3)
	})
}

// lockRow holds a lock that the statement waitsForLock needs, until unlock.
func (w *world) lockRow() (unlock func()) {
	w.t.Helper()
	w.exec(`CREATE TABLE $.locked AS SELECT 1 AS id`)
	tx, err := pgtest.Pool(w.t).Begin(w.ctx)
	require.NoError(w.t, err)
	unlock = sync.OnceFunc(func() { assert.NoError(w.t, tx.Rollback(context.Background())) })
	w.t.Cleanup(unlock)
	pgtest.Exec(w.t, tx, w.sql(`SELECT FROM $.locked FOR UPDATE`))
	return unlock
}

const waitsForLock = `UPDATE $.locked SET id = 1 WHERE id = $1::int`

// awaitLockWait returns once a statement has waited for longer than any lock timeout of Waybill's own.
func (w *world) awaitLockWait() {
	w.t.Helper()
	w.await(1, `pg_stat_activity WHERE wait_event_type = 'Lock' AND strpos(query, $1::text) > 0 AND query_start < now() - interval '0.2 s'`, w.schema)
}

func TestAHandlerWaitsForALockAndTakesNoFallback(t *testing.T) {
	sharedOrNot(t, "savepoint", func(t *testing.T, maxBatch int) {
		w := newWorld(t)
		unlock := w.lockRow()
		c := w.bare(inbox.Config{MaxBatch: maxBatch, Workers: 1})
		inbox.Handle(c, accepted, func(ctx context.Context, tx pgx.Tx, e orderEvent) error {
			if pgx.BeginFunc(ctx, tx, func(tx pgx.Tx) error {
				_, err := tx.Exec(ctx, w.sql(waitsForLock), 1)
				return err
			}) != nil {
				e.Data.Note = "fallback"
			}
			return w.write(ctx, tx, e)
		})
		w.warmUp(c)
		w.start(c, nil)
		require.NoError(t, c.Deliver(w.ctx, grid("tn-a", 3, 1)))
		w.awaitLockWait()
		unlock()
		w.await(3, `$.effects WHERE note = 'ok'`)
	})
}

func TestMiddlewareMayTakeARoleThatCannotSeeWaybillsTables(t *testing.T) {
	sharedOrNot(t, "role", func(t *testing.T, maxBatch int) {
		withEachHandlerKind(t, func(t *testing.T, w *world, consumer scripter) {
			role, business := w.role(""), pgtest.Schema(t)
			w.exec(fmt.Sprintf(`
				REVOKE USAGE ON SCHEMA %[3]s FROM %[1]s;
				CREATE SCHEMA %[2]s; CREATE TABLE %[2]s.orders (id text); CREATE TABLE %[2]s.fired (who text, tenant text);
				GRANT USAGE ON SCHEMA %[2]s TO %[1]s; GRANT ALL ON ALL TABLES IN SCHEMA %[2]s TO %[1]s;
				CREATE FUNCTION %[2]s.fire() RETURNS trigger LANGUAGE plpgsql AS $body$ BEGIN
					INSERT INTO %[2]s.fired VALUES (current_user, current_setting('app.tenant') || '=' || left(NEW.id, 4));
					RETURN NULL;
				END $body$;
				CREATE CONSTRAINT TRIGGER fire AFTER INSERT ON %[2]s.orders DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION %[2]s.fire()`,
				role, business, w.schema))
			c := consumer(inbox.Config{MaxBatch: maxBatch, Middleware: []inbox.Middleware{
				func(ctx context.Context, tx pgx.Tx, e envelope.Header, next func(context.Context) error) error {
					if _, err := tx.Exec(ctx, `SELECT set_config('role', $1::text, true), set_config('app.tenant', $2::text, true)`, role, e.TenantID); err != nil {
						return err
					}
					return next(ctx)
				},
			}}, func(e orderEvent) []statement {
				return []statement{do(`INSERT INTO `+business+`.orders VALUES ($1::text)`, e.EventID)}
			})
			// The events that come early are parked, so their transactions write to Waybill's tables too.
			messages := append(grid("tn-a", 5, 5), grid("tn-b", 5, 5)...)
			w.apply(c, append(messages[20:25:25], messages[45:]...)...)
			w.apply(c, append(messages[:20:20], append(messages[25:45:45], msg("tn-a/last#1", closing))...)...)

			assert.Equal(t, 51, w.count(business+`.fired WHERE who = $1::text AND tenant IN ('tn-a=tn-a', 'tn-b=tn-b')`, role))
			assert.Zero(t, w.count(`$.parked WHERE attempts + deferrals > 0`))
		})
	})
}
