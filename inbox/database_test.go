package inbox_test

import (
	"context"
	"errors"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/pgtest"
)

func TestAStatementThatPassesAConfiguredLimitSpendsAnAttempt(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{Retry: never}, func(ctx context.Context, tx pgx.Tx, _ orderEvent) error {
		_, err := tx.Exec(ctx, `SET LOCAL temp_file_limit = 0; SET LOCAL work_mem = 64; SELECT count(*) FROM generate_series(1, 100000)`)
		return err
	})
	w.expect(c, msg("tn-a/o#1"), "retrying HANDLER_FAILED")
	assert.Equal(t, 1, w.count(`$.parked WHERE attempts = 1 AND history::text LIKE '%53400%'`))
}

// newLatin1World is on a database in which the first version put its tables.
func newLatin1World(t *testing.T) *world {
	t.Parallel()
	pool := pgtest.Connect(t, pgtest.Database(t, "ENCODING 'LATIN1' LOCALE 'C'"), func(c *pgxpool.Config) {
		c.ConnConfig.RuntimeParams["client_encoding"] = "UTF8"
	})
	w := &world{t: t, ctx: t.Context(), pool: pool, schema: inbox.DefaultSchema}
	files, err := inbox.Migrations(w.schema)
	require.NoError(t, err)
	pgtest.Exec(t, pool, files["0001_waybill_deadletter.up.sql"]+files["0003_waybill_inbox.up.sql"])
	require.NoError(t, inbox.Migrate(w.ctx, pool, w.schema))
	w.exec(`CREATE TABLE $.effects (n int8 GENERATED ALWAYS AS IDENTITY, event_id text, note text)`)
	return w
}

func TestContentThatTheDatabaseRefusesHoldsUpNoOtherEvent(t *testing.T) {
	for _, route := range []string{"applied", "shared", "stored first", "called"} {
		t.Run(route, func(t *testing.T) {
			w := newLatin1World(t)
			fail := func(_ context.Context, e orderEvent) error {
				if e.AggregateID == "fails" {
					return errors.New("5 € short")
				}
				return nil
			}
			config := inbox.Config{Retry: never, MaxBatch: map[string]int{"shared": 100}[route]}
			c := w.consumer(config, func(ctx context.Context, _ pgx.Tx, e orderEvent) error { return fail(ctx, e) })
			if route == "called" {
				c = w.caller(w.bare(config), fail)
			}
			messages := append(grid("tn-a", 10, 2), msg("tn-a/fails#1"), msg("tn-a/o€#1", withID("name")), msg("tn-a/p#1", withID("€")), msg("tn-a/p#2"))
			if route == "stored first" {
				w.publish(inbox.NewDirect(c), messages...)
				w.drain(c)
			} else {
				w.apply(c, messages...)
			}
			w.requireOrder(20)
			assert.Equal(t, []string{
				" quarantined MALFORMED", "name quarantined MALFORMED", "tn-a/fails#1 retrying HANDLER_FAILED", "tn-a/p#2 waiting BEHIND",
			}, w.open())
			assert.Equal(t, 2, w.count(`$.parked WHERE history::text LIKE '%cannot store%' AND body IS NOT NULL`))
			assert.Zero(t, w.count(`$.backlog`))

			w.apply(c, messages...)
			assert.Len(t, w.open(), 4, "a redelivery makes no more letters")
		})
	}
}

func TestTheSessionsOutputSettingsDoNotMatter(t *testing.T) {
	for _, mode := range pgtest.QueryModes(t) {
		t.Run(mode.String(), func(t *testing.T) {
			w := newWorld(t)
			dsn := pgtest.Database(t)
			database, err := pgx.ParseConfig(dsn)
			require.NoError(t, err)
			for _, setting := range []string{"bytea_output = escape", "DateStyle = German", "IntervalStyle = iso_8601"} {
				w.exec(`ALTER DATABASE ` + database.Database + ` SET ` + setting)
			}
			w.pool = pgtest.Connect(t, dsn, func(c *pgxpool.Config) { c.ConnConfig.DefaultQueryExecMode = mode })
			require.NoError(t, inbox.Migrate(w.ctx, w.pool, w.schema))
			w.exec(`CREATE TABLE $.effects (n int8 GENERATED ALWAYS AS IDENTITY, event_id text, note text)`)

			failures := make(chan error, 1)
			failures <- errBoom
			close(failures)
			c := w.consumer(inbox.Config{Retry: quickly}, func(ctx context.Context, tx pgx.Tx, _ orderEvent) error {
				var style string
				assert.NoError(t, tx.QueryRow(ctx, `SELECT current_setting('bytea_output')`).Scan(&style))
				assert.Equal(t, "escape", style, "a handler has the session's own settings")
				return <-failures
			})
			direct, messages := inbox.NewDirect(c), grid("tn-a", 2, 3)
			w.start(c, direct)
			w.publish(direct, messages...)
			w.await(6, `$.effects`)
			assert.Equal(t, []string{"duplicate", "quarantined ID_CONFLICT"}, w.apply(c, messages[0], msg("tn-a/o1#1", withData(`{}`))))
		})
	}
}
