package outbox_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

func TestF13_PlansMadeOnEmptyTablesScanNoLargeTable(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"auto", "force_generic_plan"} {
		t.Run(mode, func(t *testing.T) {
			f, ctx := setUpDatabase(t, `plan_cache_mode = `+mode), t.Context()
			const large = 30_000
			tables := []string{"events", "streams", "parked", "publications"}
			for _, table := range tables {
				f.exec(`ALTER TABLE waybill.` + table + ` SET (autovacuum_enabled = off); ANALYZE waybill.` + table)
			}
			warm := open(t, pgtest.Connect(t, f.pool.Config().ConnString(), func(c *pgxpool.Config) { c.MaxConns = 1 }), f.schema)
			exercise := func(id string) {
				require.NoError(t, warm.begin(note(id, "")).Rollback(ctx))
				warm.append(note(id, id))
				warm.append(note(id, ""), note(id, ""))
				_, err := warm.try(note(id, id))
				require.ErrorIs(t, err, outbox.ErrDuplicateEvent)
				warm.failing(errNoTopic, id)
				warm.drain()
				warm.append(note(id, ""))
				warm.heal()
				warm.drain()
				key := envelope.Key{Tenant: "tn-a", Aggregate: id}
				require.Equal(t, outbox.Published, warm.publication(id).State)
				require.Len(t, collect(t, warm.admin.Publications(ctx, "ops", key)), 4)
				_, err = warm.registry.Erase(ctx, ops, deadletter.Erasure{Tenant: "tn-a", Aggregate: id})
				require.NoError(t, err)
				_, err = warm.admin.Prune(ctx, ops, outbox.PruneRequest{})
				require.NoError(t, err)
			}
			for i := range 7 {
				exercise(fmt.Sprint("warm", i))
			}

			// History, and a consumer's dead letters. These statements read none of the four tables.
			f.exec(fmt.Sprintf(`
				INSERT INTO waybill.events (occurred_at, stream, event_version, closes_stream, event_id, event_type, source, topic, tenant_id,
					aggregate_id, content_type, trace_id, trace_parent, trace_state, correlation_id, causation_id, metadata, data)
				SELECT now(), gen_random_uuid(), 1, false, n, 'T', 's', 't', 'tn-a', n, '', '', '', '', '', '', '', '' FROM generate_series(1, %[1]d) n;
				INSERT INTO waybill.streams SELECT gen_random_uuid(), 1, false, 's', 't', 'tn-a', n FROM generate_series(1, %[1]d) n;
				INSERT INTO waybill.publications SELECT 1024 * n, 0, now(), '{0}', '{0}', '{""}' FROM generate_series(1000, 1000 + %[1]d) n;
				INSERT INTO waybill.parked (id, owner, state, cause, due_at, line, turn, source, topic, tenant_id, aggregate_id, sequence, closes_stream,
					event_id, event_type, event_version, trace_id, digest, expected_sequence, attempts, deferrals, crashes, history)
				SELECT gen_random_uuid(), 'consumer', 'retrying', 'HANDLER_FAILED', now(), gen_random_uuid(), 1, 's', 'orders', 'tn-a', n, 1, false,
					n, 'T', 1, '', '', 0, 0, 0, 0, '[]' FROM generate_series(1, %[1]d) n;
				UPDATE waybill.checkpoint SET frontier = currval('waybill.events_position_seq') + 1,
					pending = int8multirange(int8range(currval('waybill.events_position_seq') + 1, NULL))`, large))
			exercise("large")
			// And with all of it pending, a read stops at its limit.
			warm.exec(`SELECT count(*) FROM waybill.read_log('{[1,)}', NULL, 2000, 1000000, '')`)

			// A session reports its counts together, at the latest when it ends.
			warm.exec(`INSERT INTO waybill.erasures VALUES ('the end', '', now())`)
			warm.pool.Close()
			pgtest.Eventually(t, func() bool { return f.count(`pg_stat_user_tables WHERE relname = 'erasures' AND n_tup_ins = 2`) == 1 })
			for _, table := range tables {
				read := pgtest.Value[int](t, f.pool, `
					SELECT (seq_tup_read + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes i WHERE i.relid = t.relid))::int8
					FROM pg_stat_user_tables t WHERE relname = $1::text`, table)
				assert.Less(t, read, large/2, table)
			}
		})
	}
}

func TestAppendFindsTheCheckpointThroughAnIndex(t *testing.T) {
	f, batch := setUp(t), &pgx.Batch{}
	f.exec(`ANALYZE waybill.checkpoint`)
	require.NoError(t, f.writer.Queue(t.Context(), batch, note("a", "a1")))
	statement := batch.QueuedQueries[0]
	plan := strings.Join(pgtest.Column[string](t, f.pool, "EXPLAIN "+statement.SQL, statement.Arguments...), "\n")
	assert.Contains(t, plan, "Index Scan Backward using checkpoint_newest")
	assert.NotContains(t, plan, "by_index")
}
