package inbox_test

import (
	"context"
	"fmt"
	"slices"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/pgtest"
)

func TestF13_PlansMadeOnEmptyTablesReadNoWholeTable(t *testing.T) {
	w := newWorld(t)
	pool := pgtest.Pool(t, poolOf(1))
	tables := []string{"parked", "receipts", "positions", "erasures", "backlog", "leases", "runs"}
	for _, table := range tables {
		w.exec(`ALTER TABLE $.` + table + ` SET (autovacuum_enabled = off); ANALYZE $.` + table)
	}
	c := w.consumerOn(pool, inbox.Config{Retry: never}, func(_ context.Context, _ pgx.Tx, e orderEvent) error {
		if e.AggregateID == "o1" && e.AggregateSequence == 2 {
			return inbox.Reject(errBoom)
		}
		return nil
	})
	inbox.HandleExternal(c, envelope.Define[order]("orders", "OrderAccepted", 2), func(context.Context, string, orderEvent) error { return nil })
	direct := inbox.NewDirect(c)
	stop := w.start(c, direct)
	exercise := func(round int) {
		tenant := fmt.Sprint("tn-", round)
		w.publish(direct, msg(tenant+"/stored#1", withVersion(2)), msg(tenant+"/stored#2"))
		messages := grid(tenant, 3, 3)
		w.apply(c, slices.Concat(messages[3:], grid(tenant, 1, 1))...)
		w.apply(c, messages...)
		w.apply(c, msg(tenant+"/fast#1"))
		w.drain(c)
		w.await(10, `$.effects WHERE starts_with(event_id, $1::text)`, tenant+"/")
	}
	for round := range 8 { // the server settles on a generic plan after five runs
		exercise(round)
	}

	const rows = 20_000
	w.exec(fmt.Sprintf(`
		INSERT INTO $.positions (line, last_sequence, consumer, source, topic, tenant_id, aggregate_id)
		SELECT gen_random_uuid(), 1, 'fulfillment', 's', 't', 'filler', n FROM generate_series(1, %[1]d) n;
		INSERT INTO $.receipts (line, sequence, appended_at, event_id, consumer, tenant_id, source, digest, result)
		SELECT gen_random_uuid(), 1, now(), n, 'fulfillment', 'filler', 's', '', 'applied' FROM generate_series(1, %[1]d) n;
		INSERT INTO $.backlog (stream, turn, id, size, event_version, closes_stream, consumer, tenant_id, source, topic, aggregate_id, event_id, event_type, digest)
		SELECT gen_random_uuid(), 1, gen_random_uuid(), 1, 1, false, 'other', 'filler', 's', 't', n, n, 'T', '' FROM generate_series(1, %[1]d) n;
		INSERT INTO $.leases SELECT gen_random_uuid(), gen_random_uuid(), now() + interval '1 hour', 'other' FROM generate_series(1, %[1]d);
		INSERT INTO $.runs SELECT gen_random_uuid(), gen_random_uuid(), gen_random_uuid(), now(), 1, 'other', 'filler' FROM generate_series(1, %[1]d);
		INSERT INTO $.erasures SELECT 'filler', n, now() FROM generate_series(1, %[1]d) n`, rows))
	// The lock keeps the consumer's polling from stepping over rows that have not committed.
	w.exec(fmt.Sprintf(`
		LOCK $.parked;
		INSERT INTO $.parked (id, owner, state, cause, due_at, line, turn, source, topic, tenant_id, aggregate_id, sequence, closes_stream,
			event_id, event_type, event_version, trace_id, digest, expected_sequence, attempts, deferrals, crashes, history)
		SELECT gen_random_uuid(), 'fulfillment', 'quarantined', 'UNHANDLED_TYPE', now() + interval '1 day', gen_random_uuid(), 1,
			's', 't', 'filler', n, 1, false, n, 'Unknown', 1, '', '', 1, 0, 0, 0, '[]' FROM generate_series(1, %[1]d) n`, rows))

	// Only a survey finds what another replica has stored.
	w.publish(inbox.NewDirect(w.consumer(inbox.Config{})), msg("tn-other/o#1"))
	w.await(1, `$.effects WHERE event_id = 'tn-other/o#1'`)
	exercise(100)
	// A backend reports its counts when it ends, at the latest.
	before := w.count(`$.effects`)
	require.Equal(t, 9*10+1, before)
	stop()
	pool.Close()
	w.await(1, `pg_stat_user_tables WHERE schemaname = $1::text AND relname = 'backlog' AND n_tup_del >= 2 * 9`, w.schema)
	const inSchema = ` WHERE schemaname = $1::text AND relname = ANY ($2::text[])`
	w.await(1, `pg_stat_user_tables WHERE schemaname = $1::text AND relname = 'effects' AND n_tup_ins >= $2::int`, w.schema, before)
	assert.Empty(t, w.texts(`
		SELECT relname || ' ' || seq_tup_read FROM pg_stat_user_tables`+inSchema+` AND seq_tup_read >= $3::int
		UNION ALL SELECT indexrelname || ' ' || idx_tup_read FROM pg_stat_user_indexes`+inSchema+` AND idx_tup_read >= $3::int`,
		w.schema, tables, rows))
}

func TestAHealthyEventReadsNoneOfItsTenantsOldErasures(t *testing.T) {
	w := newWorld(t)
	pool := pgtest.Pool(t, poolOf(1))
	w.exec(`ALTER TABLE $.erasures SET (autovacuum_enabled = off); ANALYZE $.erasures`)
	c := w.consumerOn(pool, inbox.Config{})
	w.apply(c, grid("tn-first", 10, 2)...)
	const erasures = 5000
	w.exec(`INSERT INTO $.erasures SELECT 'tn-a', n, now() - interval '1 day' FROM generate_series(1, $1::int) n`, erasures)
	w.apply(c, grid("tn-a", 10, 2)...)

	pool.Close()
	w.await(1, `pg_stat_user_tables WHERE schemaname = $1::text AND relname = 'effects' AND n_tup_ins = 40`, w.schema)
	assert.Empty(t, w.texts(`
		SELECT indexrelname::text FROM pg_stat_user_indexes WHERE schemaname = $1::text AND relname = 'erasures' AND idx_tup_read >= $2::int`,
		w.schema, erasures))
}
