package cloudevents_test

import (
	"context"
	"testing"

	"github.com/cloudevents/sdk-go/v2/binding"
	"github.com/cloudevents/sdk-go/v2/event"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func TestOnlyAnEventThatNamesNoTenantGetsTheDefault(t *testing.T) {
	t.Parallel()
	ctx, pool := t.Context(), pgtest.Connect(t, pgtest.Database(t))
	require.NoError(t, inbox.Migrate(ctx, pool, inbox.DefaultSchema))
	pgtest.Exec(t, pool, `CREATE TABLE effects (what text)`)
	consumer, err := inbox.NewConsumer(pool, inbox.Config{Name: "billing", DefaultTenant: "tn-default"})
	require.NoError(t, err)
	inbox.Handle(consumer, envelope.Define[struct{}]("orders", "Ping", 1), func(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[struct{}]) error {
		_, err := tx.Exec(ctx, `INSERT INTO effects VALUES ($1)`, e.EventID+" "+e.TenantID)
		return err
	})
	ping := func(id string, mode func(context.Context) context.Context) bus.Message {
		e := event.New()
		e.SetID(id)
		e.SetType("Ping")
		e.SetSource("/shop")
		return writeKafka(t, mode(ctx), &e)
	}
	torn := ping("torn", binding.WithForceBinary)
	torn.Headers["ce_tenantid"], torn.Headers["CE_TENANTID"] = "tn-a", "tn-b"

	_, err = consumer.Apply(ctx, torn, ping("plain", binding.WithForceBinary), ping("plain", binding.WithForceStructured))
	require.NoError(t, err)
	assert.Equal(t, []string{"plain tn-default"}, pgtest.Column[string](t, pool, `SELECT what FROM effects`))
	assert.Equal(t, []string{"torn MALFORMED []"}, pgtest.Column[string](t, pool,
		`SELECT format('%s %s [%s]', event_id, cause, tenant_id) FROM waybill.parked WHERE history::text LIKE '%tenantid%'`))
}
