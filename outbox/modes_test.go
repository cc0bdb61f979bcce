package outbox_test

import (
	"errors"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

type rawBytes struct{}

func (rawBytes) ContentType() string                                       { return "application/octet-stream" }
func (rawBytes) Marshal(_ envelope.Header, data []byte) ([]byte, error)    { return data, nil }
func (rawBytes) Unmarshal(_ envelope.Header, bytes []byte) ([]byte, error) { return bytes, nil }

var blob = envelope.Define[[]byte]("orders", "Blob", 3).WithCodec(rawBytes{})

func TestF30_EveryQueryModeGivesTheSameBytes(t *testing.T) {
	t.Parallel()
	for _, mode := range pgtest.QueryModes(t) {
		t.Run(mode.String(), func(t *testing.T) {
			requireSameBytes(t, setUp(t, func(c *pgxpool.Config) { c.ConnConfig.DefaultQueryExecMode = mode }))
		})
	}
}

func TestHowTheDatabaseSpellsBytesAndTimesChangesNothing(t *testing.T) {
	t.Parallel()
	for _, mode := range []pgx.QueryExecMode{pgx.QueryExecModeExec, pgx.QueryExecModeSimpleProtocol} {
		t.Run(mode.String(), func(t *testing.T) {
			f := setUpDatabase(t, `bytea_output = escape`, `DateStyle = 'German, DMY'`, `IntervalStyle = iso_8601`, `TimeZone = 'Asia/Kathmandu'`)
			pool := pgtest.Connect(t, f.pool.Config().ConnString(), func(c *pgxpool.Config) { c.ConnConfig.DefaultQueryExecMode = mode })
			requireSameBytes(t, open(t, pool, f.schema))
		})
	}
}

func requireSameBytes(t *testing.T, f *fixture) {
	t.Helper()
	ctx := t.Context()
	key := envelope.Key{Tenant: `t"n{a},\`, Aggregate: "NULL"}
	odd := blob.New(key, []byte("\x00\xff'\\x{\"}"))
	odd.Metadata, odd.CorrelationID, odd.CausationID, odd.TraceID = map[string]string{"k'": "é\n$1"}, " c ", "''", "t"
	empty, loose := blob.New(key, nil), blob.New(key, []byte(`{"b": 1,  "a":2, "a":3}`))
	loose.Unsequenced = true

	want := append(f.append(odd), f.append(loose)...)
	require.NoError(t, f.begin(odd).Rollback(ctx)) // a hole, for the multirange
	want = append(want, f.append(odd, empty, loose)...)
	db := stdlib.OpenDBFromPool(f.pool)
	defer db.Close()
	for _, drafts := range [][]envelope.Draft{{odd}, {empty}, {loose}, {odd, loose, empty}} {
		tx, err := db.BeginTx(ctx, nil)
		require.NoError(t, err)
		events, err := f.writer.AppendSQL(ctx, tx, drafts...)
		require.NoError(t, errors.Join(err, tx.Commit()))
		want = append(want, events...)
	}

	// Once straight from the log, once through the parked table, once republished.
	f.drain()
	f.failing(errors.New("no such topic"), "orders")
	want = append(want, f.append(odd, empty)...)
	batch := &pgx.Batch{}
	require.NoError(t, f.writer.Queue(ctx, batch, note("a", "a1"), note("a", "a2")))
	require.NoError(t, f.pool.SendBatch(ctx, batch).Close())
	f.drain()
	require.EqualValues(t, 4, f.status().Parked)
	f.heal()
	f.drain()
	_, err := f.admin.Republish(ctx, ops, outbox.RepublishRequest{Tenant: key.Tenant})
	require.NoError(t, err)
	f.drain()

	var got []envelope.Event
	for _, event := range f.events("orders") {
		if len(event.Data) == 0 {
			event.Data = nil
		}
		if event.TenantID == key.Tenant {
			got = append(got, event)
		}
	}
	assert.Equal(t, append(want, want...), got)
	f.requireInOrder("orders")

	evidence := collect(t, f.admin.Publications(ctx, "ops", key))
	require.Len(t, evidence, len(want))
	for i, p := range evidence {
		assert.Equal(t, want[i].Header, p.Event)
		assert.Equal(t, want[i].Digest().String(), p.Digest)
		assert.Equal(t, outbox.Published, p.State)
	}
	assert.Len(t, collect(t, f.admin.Streams(ctx, "ops", "")), 2)
	pruned, err := f.admin.Prune(ctx, ops, outbox.PruneRequest{OlderThan: time.Microsecond})
	require.NoError(t, err)
	assert.EqualValues(t, len(want)+2, pruned.Events)
}
