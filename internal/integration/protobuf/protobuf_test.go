package protobuf_test

import (
	"context"
	"errors"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
	"github.com/parcelflow/waybill/waybilltest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

type Protobuf[T proto.Message] struct{}

func (Protobuf[T]) ContentType() string { return "application/protobuf" }

func (Protobuf[T]) Marshal(_ envelope.Header, data T) ([]byte, error) { return proto.Marshal(data) }

func (Protobuf[T]) Unmarshal(_ envelope.Header, encoded []byte) (data T, err error) {
	data = data.ProtoReflect().New().Interface().(T)
	return data, proto.Unmarshal(encoded, data)
}

var Weighed = envelope.Define[*wrapperspb.Int64Value]("parcels", "Weighed", 1).WithCodec(Protobuf[*wrapperspb.Int64Value]{})

func TestProtobuf(t *testing.T) {
	ctx, pool := t.Context(), pgtest.Connect(t, pgtest.Database(t))
	require.NoError(t, errors.Join(outbox.Migrate(ctx, pool, ""), inbox.Migrate(ctx, pool, "")))
	pgtest.Exec(t, pool, `CREATE TABLE weights (grams int8)`)
	writer, err := outbox.NewWriter(outbox.WriterConfig{Source: "scales"})
	require.NoError(t, err)
	consumer, err := inbox.NewConsumer(pool, inbox.Config{Name: "billing"})
	require.NoError(t, err)
	inbox.HandleQueued(consumer, Weighed, func(_ context.Context, b *pgx.Batch, e envelope.DomainEvent[*wrapperspb.Int64Value]) error {
		b.Queue(`INSERT INTO weights VALUES ($1)`, e.Data.GetValue())
		return nil
	})
	key, batch := envelope.Key{Tenant: "acme", Aggregate: "parcel-1"}, &pgx.Batch{}
	require.NoError(t, writer.Queue(ctx, batch, Weighed.New(key, wrapperspb.Int64(150)), Weighed.New(key, wrapperspb.Int64(0))))
	require.NoError(t, pool.SendBatch(ctx, batch).Close())
	waybilltest.Drain(t, pool, "", consumer)
	assert.Equal(t, []string{"089601", ""}, pgtest.Column[string](t, pool, `SELECT encode(data, 'hex') FROM waybill.events ORDER BY position`))
	assert.Equal(t, []int64{0, 150}, pgtest.Column[int64](t, pool, `SELECT grams FROM weights ORDER BY 1`))
}
