package cloudevents_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/cloudevents/sdk-go/v2/binding"
	"github.com/cloudevents/sdk-go/v2/event"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/trace"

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

func TestAConsumerReadsAnotherProducersEventRightlyOrQuarantinesIt(t *testing.T) {
	t.Parallel()
	type payment struct {
		Payer string
		Cents int
	}
	const (
		traceID     = "4bf92f3577b34da6a3ce929d0e0e4736"
		traceParent = "00-" + traceID + "-00f067aa0ba902b7-01"
		clean       = `{"payer":"Müller","cents":1250}`
		applied     = "Müller paid 1250 at 09:30 UTC"
		traced      = applied + " in " + traceID + " as " + traceID
	)
	pool := pgtest.Connect(t, pgtest.Database(t))
	require.NoError(t, inbox.Migrate(t.Context(), pool, inbox.DefaultSchema))
	pgtest.Exec(t, pool, `CREATE TABLE effects (event_id text, what text)`)
	consumer, err := inbox.NewConsumer(pool, inbox.Config{Name: "billing", DefaultTenant: "tn-default"})
	require.NoError(t, err)
	inbox.Handle(consumer, envelope.Define[payment]("orders", "Paid", 1), func(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[payment]) error {
		what := fmt.Sprintf("%s paid %d at %s", e.Data.Payer, e.Data.Cents, e.OccurredAt.Format("15:04 MST"))
		if span := trace.SpanContextFromContext(ctx); span.IsValid() {
			what += fmt.Sprintf(" in %s as %s", span.TraceID(), e.TraceID)
		}
		_, err := tx.Exec(ctx, `INSERT INTO effects VALUES ($1, $2)`, e.EventID, what)
		return err
	})

	for name, c := range map[string]struct{ data, header, value, want string }{
		"clean":                {data: clean, want: applied},
		"null data":            {data: "null", want: "MALFORMED [tn-default]"},
		"data in Latin-1":      {data: "{\"payer\":\"M\xfcller\",\"cents\":1250}", want: "MALFORMED [tn-default]"},
		"two tenants":          {clean, "ce_tenantid", bus.JoinHeader("a", "b"), "MALFORMED []"},
		"decimals for an int":  {data: `{"payer":"Müller","cents":1250.00}`, want: applied},
		"a time with its zone": {clean, "ce_time", "2026-11-03T10:30:00+01:00[Europe/Paris]", applied},
		"a plain traceparent":  {clean, "traceparent", traceParent, traced},
		"Dapr's traceid":       {clean, "ce_traceid", traceParent, traced},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			message := bus.Message{Topic: "orders", Body: []byte(c.data), Headers: map[string]string{
				"ce_specversion": "1.0", "ce_id": name, "ce_type": "Paid", "ce_source": "/shop",
				"ce_time": "2026-11-03T09:30:00Z", "ce_appendedat": time.Now().Format(time.RFC3339), "content-type": "application/json",
			}}
			if c.header != "" {
				message.Headers[c.header] = c.value
			}
			_, err := consumer.Apply(t.Context(), message)
			require.NoError(t, err)
			assert.Equal(t, []string{c.want}, pgtest.Column[string](t, pool, `
				SELECT what FROM effects WHERE event_id = $1
				UNION ALL
				SELECT format('%s [%s]', cause, tenant_id) FROM waybill.parked WHERE event_id = $1`, name))
		})
	}
}
