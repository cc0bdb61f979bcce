package sqltx_test

import (
	"database/sql"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/internal/sqltx"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func TestValuesAreThoseOfPgxsDriver(t *testing.T) {
	t.Parallel()
	queries := map[string][]any{
		`$1::text`: {sql.NullString{String: "é", Valid: true}}, `$1::int4`: {sql.NullInt32{}}, `$1::int8`: {uint8(7)},
		`$1::bytea`: {[]byte{0, 255}}, `$1::timestamptz`: {time.Unix(1e9, 1000)}, `$1::text[]`: {[]string{"a", "b c"}},
	}
	for _, literal := range []string{
		`true`, `1::int2`, `2::int4`, `3::int8`, `4::oid`, `1.1::float4`, `1.1::float8`, `1.10::numeric`, `'a'::varchar`, `''::text`, `NULL::text`,
		`''::bytea`, `'2020-01-02'::date`, `'2020-01-02 03:04:05.678'::timestamp`, `'2020-01-02 03:04+02'::timestamptz`, `'infinity'::timestamptz`,
		`'03:04'::time`, `'1 day'::interval`, `'{"a": 1}'::json`, `'{"a":1}'::jsonb`, `'<a/>'::xml`, `ARRAY[1,2]`, `'10.0.0.1'::inet`,
		`'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'::uuid`, `'[1,3)'::int4range`, `'5'::xid`, `'6'::cid`,
	} {
		queries[literal] = nil
	}
	usual := pgtest.Pool(t).Config().ConnConfig.DefaultQueryExecMode
	for _, mode := range []pgx.QueryExecMode{usual, pgx.QueryExecModeExec, pgx.QueryExecModeSimpleProtocol} {
		pool := pgtest.Pool(t, func(c *pgxpool.Config) { c.ConnConfig.DefaultQueryExecMode = mode })
		db := stdlib.OpenDBFromPool(pool)
		require.NoError(t, pgx.BeginFunc(t.Context(), pool, func(tx pgx.Tx) error {
			return sqltx.With(t.Context(), tx, func(tx *sql.Tx) error {
				for query, args := range queries {
					var want, got any
					require.NoError(t, db.QueryRow(`SELECT `+query, args...).Scan(&want), query)
					require.NoError(t, tx.QueryRow(`SELECT `+query, args...).Scan(&got), query)
					assert.Equal(t, want, got, "%s in mode %s", query, mode)
				}
				return nil
			})
		}))
		require.NoError(t, db.Close())
	}
}

func TestWhatIsLeftOpenIsClosedAndTheTransactionGoesOn(t *testing.T) {
	t.Parallel()
	require.NoError(t, pgx.BeginFunc(t.Context(), pgtest.Pool(t), func(tx pgx.Tx) error {
		var kept *sql.Tx
		require.NoError(t, sqltx.With(t.Context(), tx, func(tx *sql.Tx) error {
			kept = tx
			statement, err := tx.Prepare(`SELECT set_config('app.mark', $1, true) FROM generate_series(1, 3)`)
			require.NoError(t, err)
			_, err = statement.Query("kept")
			return err
		}))
		assert.Equal(t, "kept", pgtest.Value[string](t, tx, `SELECT current_setting('app.mark')`))
		_, err := kept.Exec(`SELECT 1`)
		assert.ErrorIs(t, err, sql.ErrTxDone)
		return nil
	}))
}
