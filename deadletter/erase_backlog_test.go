package deadletter_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/escaped"
	"github.com/parcelflow/waybill/internal/ident"
	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pgtest"
)

// setAside publishes events, and leaves all that the broker has in billing's
// backlog, as a consumer does that acknowledges them and then stops.
func (s *shop) setAside(drafts ...envelope.Draft) {
	if len(drafts) > 0 {
		s.append(drafts...)
	}
	s.publish()
	for _, topic := range []string{"customers", "payments", "views"} {
		for _, message := range s.producer.Bus.Messages(topic) {
			e := must(envelope.CloudEvents{}.Decode(message))(s.t)
			digest := e.Digest()
			id := ident.Of("billing", string(digest[:]))
			stream := id
			if e.AggregateSequence > 0 {
				stream = parked.Line("billing", e.Stream())
			}
			pgtest.Exec(s.t, s.consumer.Pool, `
				INSERT INTO `+s.consumer.Schema+`.backlog (stream, turn, id, appended_at, size, event_version, closes_stream,
					consumer, tenant_id, source, topic, aggregate_id, event_id, event_type, digest, message, body)
				VALUES ($1, $2, $3, $4, 100, 1, false, 'billing', $5, $6, $7, $8, $9, $10, $11, $12, $13)
				ON CONFLICT DO NOTHING`,
				parked.UUID(stream), e.AggregateSequence, parked.UUID(id), e.AppendedAt, e.TenantID, e.Source, topic, e.AggregateID,
				e.EventID, e.EventType, digest[:], escaped.Message(message), message.Body)
		}
	}
}

// wholeInBacklog returns the IDs of the events that the backlog has any content of.
func (s *shop) wholeInBacklog() []string {
	return pgtest.Column[string](s.t, s.consumer.Pool,
		`SELECT event_id FROM `+s.consumer.Schema+`.backlog WHERE message IS NOT NULL OR body IS NOT NULL ORDER BY 1`)
}

func TestAnEventInTheBacklogHasNotTakenEffect(t *testing.T) {
	s := newShop(t)
	s.setAside(draft(customerChanged, "42", "deleted"), draft(pageViewed, "43", "seen"))
	assert.Equal(t, []string{"event deleted of shop/customers/tn-a/42 is not yet applied by billing"}, s.refusal(deadletter.Erasure{Aggregate: "42"}))
	assert.Equal(t, []string{"event seen of shop/views/tn-a/43 is not yet applied by billing"}, s.refusal(deadletter.Erasure{Aggregate: "43"}))

	// Without the producer, only the backlog knows of them.
	var refused *deadletter.UnappliedError
	for _, aggregate := range []string{"42", "43", ""} {
		erasure := deadletter.Erasure{Tenant: "tn-a", Aggregate: aggregate, Wait: briefly}
		assert.ErrorAs(t, errorOf(s.consumer.Registry.Erase(t.Context(), by(alice), erasure)), &refused)
	}
	assert.Equal(t, []string{"deleted", "seen"}, s.wholeInBacklog())
}

func TestErasureTakesOnlyWhatWasMeantFromTheBacklog(t *testing.T) {
	s, ctx := newShop(t), t.Context()
	s.setAside(draft(customerChanged, "42", "old"), draft(customerChanged, "43", "other"), draft(orderPaid, "42", "paid"))
	her := deadletter.Erasure{Tenant: "tn-a", Aggregate: "42", DropUnapplied: true}
	var ambiguous *deadletter.AmbiguousError
	require.ErrorAs(t, errorOf(s.consumer.Registry.Erase(ctx, by(alice), her)), &ambiguous)

	her.Topic = "customers"
	first := must(s.producer.Registry.Erase(ctx, by(alice), her))(t)
	s.setAside(draft(customerChanged, "42", "back"))
	her.ID, her.Source = first.ID, first.Source
	for _, her.DryRun = range []bool{true, false} {
		assert.Equal(t, counts{Events: 1}, countsOf(must(s.consumer.Registry.Erase(ctx, by(alice), her))(t)))
	}
	assert.Equal(t, []string{"back", "other", "paid"}, s.wholeInBacklog())
	assert.Equal(t, 4, s.consumer.Count("backlog"), "an erased event still takes its turn")
}

func TestACopyInTheBacklogHoldsUpNoErasureAndIsErased(t *testing.T) {
	s := newShop(t)
	s.onEvent = failOn("junk")
	s.flow(draft(customerChanged, "42", "created"), draft(pageViewed, "42", "junk"))
	must(s.consumer.Registry.Waive(t.Context(), by(alice), s.consumer.LetterID("junk")))(t)
	s.setAside()
	erased := must(s.consumer.Registry.Erase(t.Context(), by(alice), deadletter.Erasure{Tenant: "tn-a"}))(t)
	assert.Equal(t, counts{Events: 2, Letters: 1}, countsOf(erased))
	assert.Empty(t, s.wholeInBacklog())
}

func TestErasureEmptiesALongBacklogAndComesBackForALockedRow(t *testing.T) {
	s, ctx := newShop(t), t.Context()
	const events = 12_000
	backlog := s.consumer.Schema + ".backlog"
	s.setAside(draft(customerChanged, "42", "created"))
	pgtest.Exec(t, s.consumer.Pool, `
		INSERT INTO `+backlog+`
		SELECT (jsonb_populate_record(b, jsonb_build_object('turn', n, 'id', gen_random_uuid()))).* FROM `+backlog+` b, generate_series(2, $1::int) n`, events)
	locker := must(s.consumer.Pool.Begin(ctx))(t)
	defer locker.Rollback(ctx)
	pgtest.Exec(t, locker, `SELECT FROM `+backlog+` WHERE turn = 7 FOR UPDATE`)

	done := make(chan error, 1)
	var erased deadletter.Erased
	go func() {
		var err error
		erased, err = s.consumer.Registry.Erase(ctx, by(alice), deadletter.Erasure{Tenant: "tn-a", DropUnapplied: true})
		done <- err
	}()
	s.consumer.AwaitCount(1, "backlog WHERE body IS NOT NULL")
	require.NoError(t, locker.Commit(ctx))
	require.NoError(t, <-done)
	assert.EqualValues(t, events, erased.Events)
	assert.Empty(t, s.wholeInBacklog())
}
