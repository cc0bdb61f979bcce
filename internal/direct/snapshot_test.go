package direct_test

import (
	"context"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/internal/pgtest"
)

// While pg_dump holds its snapshot, no dead row can be removed.
func TestAnOldSnapshotDoesNotMakeALiveEventCostly(t *testing.T) {
	t.Parallel()
	s := withOutbox(openDatabase(t, pgtest.Connect(t, pgtest.Database(t)), "waybill"))
	s.pool.Reset()
	dump, err := s.pool.BeginTx(t.Context(), pgx.TxOptions{IsoLevel: pgx.RepeatableRead})
	require.NoError(t, err)
	defer dump.Rollback(context.Background())
	pgtest.Exec(t, dump, `SELECT 1`)

	// pass runs a replica for some batches, and returns how many blocks it touched for each scan of a table.
	// Polling repeats the same scans, so unlike the total this does not depend on how long the test takes.
	// The tables of work that is set aside are counted apart: a live event should not read them at all.
	total := 0
	pass := func(batches, size int) (blocksPerScan, asideScans float64) {
		counts := func() (blocks, scans, aside float64) {
			require.NoError(t, s.pool.QueryRow(t.Context(), `
				SELECT sum(heap_blks_hit + heap_blks_read + coalesce(idx_blks_hit + idx_blks_read, 0)) FILTER (WHERE NOT aside)::float8,
					sum(scans) FILTER (WHERE NOT aside)::float8, max(scans) FILTER (WHERE aside)::float8
				FROM pg_statio_user_tables JOIN pg_stat_user_tables USING (relid, relname),
					LATERAL (SELECT relname IN ('backlog', 'leases') AS aside, seq_scan + coalesce(idx_scan, 0) AS scans) AS t`,
			).Scan(&blocks, &scans, &aside))
			return blocks, scans, aside
		}
		blocksBefore, scansBefore, asideBefore := counts()
		own := *s
		own.database = s.through(func(c *pgxpool.Config) { c.ConnConfig.RuntimeParams["application_name"] = "replica" })
		r := own.start(own.consumer("ledger", orders))
		for range batches {
			own.append(orders, size)
			total += size
			// The test's own waiting must read no table.
			s.await(1, `$.effects_n_seq WHERE is_called AND last_value >= $1::int4`, total)
		}
		r.stop()
		own.pool.Close() // A session reports its counts when it ends, at the latest.
		pgtest.Eventually(t, func() bool {
			return s.count(`pg_stat_activity WHERE application_name = 'replica' AND datname = current_database()`) == 0
		})
		blocks, scans, aside := counts()
		return (blocks - blocksBefore) / (scans - scansBefore), aside - asideBefore
	}
	const live = 100
	before, _ := pass(live, 1)
	pass(5, 3000)
	// An hour's worth of the bookmark's saves.
	s.exec(`SELECT waybill.move_bookmark(id, '{[1,)}', NULL, false, '0') FROM waybill.subscriptions, generate_series(1, 3600)`)
	s.pool.Reset()
	pass(1, 1)
	after, asideScans := pass(live, 1)
	t.Logf("blocks for a scan: %.1f before, %.1f after; %.0f scans of what is set aside", before, after, asideScans)
	assert.Less(t, after, 3*before)
	assert.Less(t, asideScans, float64(live))
}
