// Package debezium_test runs examples/debezium in Kafka Connect, between PostgreSQL and Apache Kafka, with no relay.
package debezium_test

import (
	"bytes"
	"context"
	"os/exec"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/propagation"

	"github.com/parcelflow/waybill/adapters/kafka"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/integration/servers"
	"github.com/parcelflow/waybill/internal/kafkatest"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

// verbatim is a data codec that lets the test choose every byte.
type verbatim string

func (v verbatim) ContentType() string                                    { return string(v) }
func (verbatim) Marshal(_ envelope.Header, data []byte) ([]byte, error)   { return data, nil }
func (verbatim) Unmarshal(_ envelope.Header, data []byte) ([]byte, error) { return data, nil }

var (
	noted    = envelope.Define[[]byte]("orders", "OrderNoted", 3).WithCodec(verbatim("application/json"))
	scanned  = envelope.Define[[]byte]("orders", "LabelScanned", 1).WithCodec(verbatim("application/octet-stream"))
	operator = deadletter.Config{Authorizer: func(context.Context, string, deadletter.Action, string) bool { return true }}
	decision = deadletter.Decision{Actor: "test", Reason: "test"}
)

type producer struct {
	t    *testing.T
	pool *pgxpool.Pool
	*outbox.Writer
}

func (p producer) commit(drafts ...envelope.Draft) (stored []envelope.Event) {
	p.t.Helper()
	ctx := propagation.TraceContext{}.Extract(p.t.Context(), propagation.MapCarrier{
		"traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01", "tracestate": "a=b",
	})
	require.NoError(p.t, pgx.BeginFunc(ctx, p.pool, func(tx pgx.Tx) (err error) {
		stored, err = p.Append(ctx, tx, drafts...)
		return err
	}))
	return stored
}

func (p producer) erase(tenant string, dropUnapplied bool) int64 {
	p.t.Helper()
	registry, err := deadletter.NewRegistry(p.pool, operator)
	require.NoError(p.t, err)
	erased, err := registry.Erase(p.t.Context(), decision, deadletter.Erasure{Tenant: tenant, DropUnapplied: dropUnapplied})
	require.NoError(p.t, err)
	return erased.Events
}

func (p producer) prune(keep time.Duration) int64 {
	p.t.Helper()
	ctx := p.t.Context()
	admin, err := outbox.NewAdmin(p.pool, operator)
	require.NoError(p.t, err)
	pruned, err := admin.Prune(ctx, decision, outbox.PruneRequest{OlderThan: keep, ByAgeAlone: true})
	require.NoError(p.t, err)
	return pruned.Events
}

func TestFromAnAppendToOneEffect(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	output, err := exec.CommandContext(ctx, root+"/.ci/debezium", "fetch").CombinedOutput()
	require.NoError(t, err, "%s", output)

	postgres, broker := servers.NewCluster(t, nil), servers.NewKafka(t, servers.KafkaConfig{})
	// One partition, so that the test can hold the whole log against what was appended.
	for _, topic := range []string{"orders", "__debezium-heartbeat.order-service"} {
		require.NoError(t, broker.CreateTopic(ctx, topic, 1, nil))
	}
	pool := pgtest.Connect(t, postgres.DSN())
	require.NoError(t, outbox.Migrate(ctx, pool, outbox.DefaultSchema))
	pgtest.Exec(t, pool, shipped(t, "setup.sql"))
	writer, err := outbox.NewWriter(outbox.WriterConfig{Source: "order-service"})
	require.NoError(t, err)
	p := producer{t, pool, writer}

	subscriber := kafkatest.Connect(t, kafka.Config{Brokers: []string{broker.Addr()}})
	journal := kafkatest.Record(t, subscriber, "journal", "orders")
	pgtest.Exec(t, pool, `CREATE DATABASE fulfillment`)
	effects := startConsumer(t, subscriber, pgtest.WithDatabase(postgres.DSN(), "fulfillment"))
	var want []envelope.Event
	requireLog := func() {
		t.Helper()
		pgtest.Eventually(t, func() bool { return len(journal.Messages()) >= len(want) }, "%d messages arrive", len(want))
		messages := journal.Messages()
		require.Len(t, messages, len(want))
		for i, message := range messages {
			got, err := envelope.Debezium{}.Decode(message)
			require.NoError(t, err)
			require.Equal(t, want[i].Header, got.Header, "message %d", i)
			require.Equal(t, want[i].Digest(), got.Digest(), "message %d", i)
			_, err = envelope.CloudEvents{}.Decode(message)
			require.NoError(t, err, "message %d is a CloudEvent", i)
		}
	}
	a, b, c := envelope.Key{Tenant: "tn-ä", Aggregate: "007"}, envelope.Key{Tenant: "tn-b", Aggregate: "007"}, envelope.Key{Tenant: "tn-c", Aggregate: "null"}

	t.Log("the snapshot has an erased row, which lies in the table behind later ones")
	rich := noted.New(a, []byte(`{ "b":1, "a":123456789012345678901234567890, "b":"\u0000" }`))
	rich.OccurredAt = time.Date(1969, 3, 4, 5, 6, 7, 123456789, time.FixedZone("", 14*60*60))
	rich.CorrelationID, rich.CausationID, rich.Metadata = "cart-9", "evt-0", map[string]string{"Actor": "Zoë <\"z\">\n"}
	want = p.commit(noted.New(b, []byte(`"private"`)), rich)
	require.EqualValues(t, 1, p.erase(b.Tenant, true))
	want[0] = want[0].Marker()
	want = append(want, p.commit(noted.New(b, []byte(`"later"`)))...)
	kill := startConnect(t, broker.Addr(), postgres.Addr())
	requireLog()

	t.Log("then it streams what commits")
	tx, err := pool.Begin(ctx)
	require.NoError(t, err)
	_, err = writer.Append(ctx, tx, noted.New(a, []byte(`"rolled back"`)))
	require.NoError(t, err)
	require.NoError(t, tx.Rollback(ctx))
	unsequenced := scanned.New(a, nil)
	unsequenced.Unsequenced = true
	largest := scanned.New(a, bytes.Repeat([]byte{0, 0xff, '"', '\n'}, (envelope.DefaultMaxBytes-300)/4))
	want = append(want, p.commit(rich, unsequenced, largest, noted.New(c, []byte(`"private"`)), envelope.CloseStream("orders", b))...)
	requireLog()
	effects.require(t, want)

	t.Log("an erasure sends nothing, and a connector that lost its offsets sends everything again")
	require.EqualValues(t, 1, p.erase(c.Tenant, false))
	want = append(want, p.commit(noted.New(c, []byte(`"later"`)))...)
	requireLog()
	kill()
	for _, event := range want {
		if event.TenantID == c.Tenant && event.AggregateSequence == 1 {
			event = event.Marker()
		}
		want = append(want, event)
	}
	pgtest.Eventually(t, func() bool { return !pgtest.Value[bool](t, pool, `SELECT active FROM pg_replication_slots`) })
	pgtest.Exec(t, pool, `SELECT pg_drop_replication_slot('waybill')`)
	startConnect(t, broker.Addr(), postgres.Addr())
	requireLog()

	t.Log("retention sends nothing, and loses nothing even if it comes too soon")
	rows := int64(len(want) / 2)
	want = append(want, p.commit(noted.New(a, []byte(`"pruned at once"`)))...)
	require.Equal(t, rows+1, p.prune(time.Microsecond))
	want = append(want, p.commit(noted.New(a, []byte(`"last"`)))...)
	requireLog()
	effects.require(t, want)

	t.Log("the slot follows writes that are not events")
	pgtest.Exec(t, pool, `CREATE TABLE other AS SELECT 1`)
	written := pgtest.Value[string](t, pool, `SELECT pg_current_wal_lsn()::text`)
	pgtest.Eventually(t, func() bool {
		pgtest.Exec(t, pool, `INSERT INTO other VALUES (1)`)
		return pgtest.Value[bool](t, pool, `SELECT confirmed_flush_lsn >= $1::text::pg_lsn FROM pg_replication_slots`, written)
	})
	assert.Len(t, journal.Messages(), len(want))
}
