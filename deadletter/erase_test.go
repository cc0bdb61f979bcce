package deadletter_test

import (
	"maps"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/lettertest"
	"github.com/parcelflow/waybill/internal/pgtest"
)

const secret = "12 Privet Lane"

// holders returns the tables, of all in the schema, in which text appears as text or as bytes.
func holders(t *testing.T, s *lettertest.Service, text string) (tables []string) {
	for _, table := range pgtest.Column[string](t, s.Pool, `SELECT tablename::text FROM pg_tables WHERE schemaname = $1::text ORDER BY 1`, s.Schema) {
		if s.Count(table+` r WHERE r::text LIKE '%`+text+`%' OR r::text LIKE '%' || encode('`+text+`', 'hex') || '%'`) > 0 {
			tables = append(tables, table)
		}
	}
	return tables
}

type counts struct{ Letters, Events int64 }

func countsOf(e deadletter.Erased) counts { return counts{e.Letters, e.Events} }

func TestEraseSurvivesLateRedelivery(t *testing.T) {
	t.Parallel()
	s, ctx := lettertest.New(t), t.Context()
	stopRelay, stopConsumer := s.RunRelay(), s.RunConsumer()
	s.Append("tn-a", "ord-701", order{Problem: secret})
	s.LetterID(s.Append("tn-a", "ord-701", order{Note: secret}))
	s.LetterID(s.Append("tn-b", "ord-901", order{Problem: "kept"}))
	stopConsumer()
	s.Append("tn-a", "ord-701", order{Note: secret}) // still at the broker
	pgtest.Eventually(t, func() bool { return len(s.Bus.Messages("orders")) == 4 })
	stopRelay()
	s.Append("tn-a", "ord-701", order{Note: secret}) // not yet published

	erasure := deadletter.Erasure{Tenant: "tn-a", DropUnapplied: true, DryRun: true}
	want := counts{Letters: 2, Events: 4}
	assert.Equal(t, want, countsOf(must(s.Registry.Erase(ctx, by(alice), erasure))(t)))
	assert.Equal(t, []string{"events", "parked"}, holders(t, s, secret))
	erasure.DryRun = false
	assert.Equal(t, want, countsOf(must(s.Registry.Erase(ctx, by(alice), erasure))(t)))
	assert.Empty(t, holders(t, s, secret))
	assert.Zero(t, countsOf(must(s.Registry.Erase(ctx, by(alice), erasure))(t)))

	s.Fixed.Store(true)
	s.Bus.Rewind(lettertest.Consumer)
	s.RunRelay()
	s.RunConsumer()
	later := s.Append("tn-a", "ord-701", order{})
	s.AwaitCount(1, "effects WHERE event_id = '"+later+"'")
	s.AwaitCount(0, "parked WHERE tenant_id = 'tn-a' AND closed_at IS NULL")
	assert.Equal(t, []string{later}, s.Effects())
	assert.Empty(t, holders(t, s, secret))
	assert.Equal(t, []string{"events", "parked"}, holders(t, s, "kept"))
	assert.Equal(t, 2, s.Count("audit WHERE actor = 'alice' AND action = 'erase' AND outcome = 'done'"))
}

func TestEraseOneAggregate(t *testing.T) {
	t.Parallel()
	s, ctx := lettertest.New(t), t.Context()
	skewed := s.Event("tn-a", "ord-701", 1, order{Problem: secret})
	skewed.AppendedAt = time.Now().Add(time.Hour)
	s.Deliver(skewed)
	id, neighbour := s.LetterID(skewed.EventID), s.Quarantine("tn-a", "ord-702")
	must(s.Registry.Repair(ctx, by(alice), id, deadletter.Repair{Body: []byte(secret)}))(t)

	for _, erasure := range []deadletter.Erasure{{}, {Tenant: deadletter.AllTenants}, {Tenant: "tn-a", Aggregate: strings.Repeat("x", 256)}} {
		assert.ErrorIs(t, errorOf(s.Registry.Erase(ctx, by(operator), erasure)), deadletter.ErrInvalid)
	}
	erasure := deadletter.Erasure{Tenant: "tn-a", Aggregate: "ord-701", DropUnapplied: true}
	assert.ErrorIs(t, errorOf(s.Registry.Erase(ctx, deadletter.Decision{Actor: alice}, erasure)), deadletter.ErrInvalid)
	assert.Equal(t, counts{Letters: 1}, countsOf(must(s.Registry.Erase(ctx, by(alice), erasure))(t)))
	assert.Empty(t, holders(t, s, secret))
	assert.Nil(t, evidence(t, s, id).Message)
	assert.NotNil(t, evidence(t, s, neighbour).Message)
	assert.Error(t, errorOf(s.Registry.Repair(ctx, by(alice), id, deadletter.Repair{Body: []byte(secret)})))
}

func TestEraseWaitsOutATransactionThatSawNoTombstone(t *testing.T) {
	t.Parallel()
	s, ctx := lettertest.New(t), t.Context()
	s.Quarantine("tn-b", "ord-701")
	s.Quarantine("tn-a", "ord-702")
	owner := must(s.Pool.Begin(ctx))(t)
	defer owner.Rollback(ctx)
	require.False(t, pgtest.Value[bool](t, owner, `SELECT `+s.Schema+`.is_erased('tn-a', 'ord-701', 'order-service', 'orders', now())`))
	pgtest.Exec(t, owner, `UPDATE `+s.Schema+`.parked SET tenant_id = 'tn-a', body = '`+secret+`' WHERE tenant_id = 'tn-b'`)

	done := make(chan error, 1)
	go func() {
		done <- errorOf(s.Registry.Erase(ctx, by(alice), deadletter.Erasure{Tenant: "tn-a", DropUnapplied: true}))
	}()
	s.AwaitCount(1, "tombstones")
	s.Deliver(s.Event("tn-b", "ord-901", 1, order{}))
	assert.Len(t, s.Effects(), 1, "other tenants go on meanwhile")
	assert.Empty(t, done)

	require.NoError(t, owner.Commit(ctx))
	require.NoError(t, <-done)
	assert.Empty(t, holders(t, s, secret))
}

func TestABackupDoesNotHoldUpAnErasure(t *testing.T) {
	t.Parallel()
	s, ctx := lettertest.New(t), t.Context()
	s.Deliver(s.Event("tn-a", "ord-701", 1, order{Problem: secret}))
	backup := must(s.Pool.Begin(ctx))(t)
	defer backup.Rollback(ctx)
	pgtest.Exec(t, backup, `SET LOCAL application_name = 'pg_dump'; LOCK TABLE `+s.Schema+`.erasures, `+s.Schema+`.parked IN ACCESS SHARE MODE`)
	must(s.Registry.Erase(ctx, by(alice), deadletter.Erasure{Tenant: "tn-a", DropUnapplied: true}))(t)
	assert.Empty(t, holders(t, s, secret))
}

func TestErasureCountsTheLettersThatDoNotSayWhoseTheyAre(t *testing.T) {
	t.Parallel()
	s := lettertest.New(t)
	s.Deliver(s.Event("tn-a", "ord-701", 1, order{}))
	for i, lacking := range []struct{ tenant, value string }{{"tn-a", "ord-701"}, {"tn-b", "ord-701"}, {"tn-b", "tn-b"}} {
		message := s.Message(s.Event(lacking.tenant, "ord-701", int64(2+i), order{}))
		maps.DeleteFunc(message.Headers, func(_, value string) bool { return value == lacking.value })
		s.DeliverMessages(message)
	}
	require.Equal(t, 3, s.Count("parked WHERE cause = 'MALFORMED'"))
	left := func(actor, aggregate string) int64 {
		erasure := deadletter.Erasure{Tenant: "tn-a", Aggregate: aggregate, DropUnapplied: true}
		return must(s.Registry.Erase(t.Context(), by(actor), erasure))(t).Unattributed
	}
	assert.EqualValues(t, 1, left(alice, "ord-701"))
	assert.EqualValues(t, 2, left(operator, "ord-701"))
	assert.Zero(t, left(alice, ""))
	assert.EqualValues(t, 1, left(operator, ""))
	assert.Equal(t, 2, s.Count("parked WHERE body IS NOT NULL"))
}

// A trace ID leads to the request of the person whose data it was.
func TestEraseRemovesTraceIDs(t *testing.T) {
	t.Parallel()
	s := lettertest.New(t)
	trace := evidence(t, s, s.Quarantine("tn-a", "ord-701")).TraceID
	expired := s.Quarantine("tn-a", "ord-702")
	pgtest.Exec(t, s.Pool, `UPDATE `+s.Schema+`.parked SET state = 'waived', closed_at = now(), message = NULL, body = NULL, history = '[]'
		WHERE id = $1::text::uuid`, expired)
	require.Equal(t, []string{"parked"}, holders(t, s, trace))

	must(s.Registry.Erase(t.Context(), by(alice), deadletter.Erasure{Tenant: "tn-a", DropUnapplied: true}))(t)
	s.Deliver(s.Event("tn-a", "ord-701", 1, order{}), s.Event("tn-a", "ord-701", 3, order{}))
	s.RunConsumer()
	s.AwaitCount(0, "parked WHERE aggregate_id = 'ord-701' AND sequence = 1 AND closed_at IS NULL")
	assert.Empty(t, holders(t, s, trace))
}
