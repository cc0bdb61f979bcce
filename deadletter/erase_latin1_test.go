package deadletter_test

import (
	"context"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/lettertest"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

// latin1Database makes one in which the first version put its tables, and migrates it.
func latin1Database(t *testing.T) (connect func(clientEncoding string) *pgxpool.Pool) {
	name, server := pgtest.Schema(t), pgtest.Pool(t)
	pgtest.Exec(t, server, `CREATE DATABASE `+name+` TEMPLATE template0 ENCODING 'LATIN1' LOCALE 'C'`)
	t.Cleanup(func() {
		assert.NoError(t, errorOf(server.Exec(context.Background(), `DROP DATABASE `+name+` WITH (FORCE)`)))
	})
	connect = func(clientEncoding string) *pgxpool.Pool {
		return pgtest.Connect(t, pgtest.WithDatabase(pgtest.DSN(), name), func(c *pgxpool.Config) {
			c.ConnConfig.RuntimeParams["client_encoding"] = clientEncoding
		})
	}
	pool, files := connect("LATIN1"), must(outbox.Migrations(""))(t)
	pgtest.Exec(t, pool, files["0001_waybill_deadletter.up.sql"]+files["0002_waybill_outbox.up.sql"])
	require.NoError(t, outbox.Migrate(t.Context(), pool, ""))
	return connect
}

func TestErasureFindsANameOutsideASCIIInLatin1(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	connect := latin1Database(t)
	for written, other := range map[string]string{"LATIN1": "UTF8", "UTF8": "LATIN1"} {
		pool := connect(written)
		writer := must(outbox.NewWriter(outbox.WriterConfig{Source: "shop"}))(t)
		aggregate := "müller of " + written
		require.NoError(t, pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
			return errorOf(writer.Append(ctx, tx, draft(customerChanged, aggregate, written)))
		}))
		erase := func(pool *pgxpool.Pool) (deadletter.Erased, error) {
			registry := must(deadletter.NewRegistry(pool, deadletter.Config{Authorizer: lettertest.Authorize}))(t)
			return registry.Erase(ctx, by(alice), deadletter.Erasure{Tenant: "tn-a", Aggregate: aggregate, DropUnapplied: true})
		}
		assert.ErrorContains(t, errorOf(erase(connect(other))), "client_encoding="+written)
		assert.EqualValues(t, 1, must(erase(pool))(t).Events)
		assert.Zero(t, pgtest.Value[int](t, pool, `SELECT count(*) FROM waybill.events WHERE data <> ''`))
	}
}
