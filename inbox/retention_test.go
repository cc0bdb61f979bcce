package inbox_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
)

var longAgo = time.Now().AddDate(-1, 0, 0)

func appendedAt(at time.Time) func(*envelope.Event) {
	return func(e *envelope.Event) { e.AppendedAt = at }
}
func closing(e *envelope.Event) { e.ClosesStream = true }

// prune lets the default windows pass for all that is stored, and prunes.
func (w *world) prune() inbox.Pruned {
	w.t.Helper()
	w.exec(`
		UPDATE $.receipts SET applied_at = applied_at - interval '40 days';
		UPDATE $.positions SET closed_at = closed_at - interval '40 days';
		UPDATE $.parked SET closed_at = closed_at - interval '40 days', parked_at = parked_at - interval '40 days'`)
	pruned, err := w.admin.Prune(w.ctx, operator, inbox.PruneRequest{})
	require.NoError(w.t, err)
	return pruned
}

func TestF51_PrunedReceiptsCauseNoSecondEffect(t *testing.T) {
	w, old := newWorld(t), appendedAt(longAgo)
	c := w.consumer(inbox.Config{})
	timeless := msg("tn-a/timeless#0", appendedAt(time.Time{}))
	future := msg("tn-a/future#0", appendedAt(time.Now().AddDate(1, 0, 0)))
	w.apply(c, msg("tn-a/o#1", old), msg("tn-a/u#0", old), timeless, future)
	assert.Equal(t, inbox.Pruned{Receipts: 2}, w.prune())

	assert.Equal(t, []string{"duplicate", "quarantined EXPIRED", "duplicate", "duplicate", "applied", "applied"},
		w.apply(c, msg("tn-a/o#1", old), msg("tn-a/u#0", old), timeless, future, msg("tn-a/o#2", old), msg("tn-a/fresh#0")))
	assert.Len(t, w.effects(""), 6)
	w.replay("tn-a/u#0")
	w.drain(c)
	assert.Len(t, w.effects("tn-a/u"), 2, "a replay overrules the doubt")
}

func TestAClosedStreamIsForgottenButNeverAppliedAgain(t *testing.T) {
	w, old := newWorld(t), appendedAt(longAgo)
	c := w.consumer(inbox.Config{})
	w.apply(c, msg("tn-a/o#1", old), msg("tn-a/o#2", old, closing), msg("tn-a/open#1", old), msg("tn-a/marked#1", old, closing, asMarker))
	dry, err := w.admin.Prune(w.ctx, operator, inbox.PruneRequest{DryRun: true})
	require.NoError(t, err)
	assert.Zero(t, dry, "nothing is old yet")
	assert.Equal(t, inbox.Pruned{Receipts: 4, Positions: 2}, w.prune())

	w.expect(c, msg("tn-a/o#1", old), "quarantined EXPIRED")
	w.waive("tn-a/o#1")
	w.drain(c)
	w.expect(c, msg("tn-a/o#2", old, closing), "quarantined EXPIRED")
	w.requireOrder(3)
}

func TestOnlyClosedLettersExpire(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{}, func(_ context.Context, _ pgx.Tx, e orderEvent) error {
		if e.AggregateID == "resolved" {
			return nil
		}
		return inbox.Permanent(errBoom)
	})
	w.apply(c, msg("tn-a/open#1"), msg("tn-a/waived#0"), msg("tn-a/resolved#2"))
	w.apply(c, msg("tn-a/resolved#1"))
	w.waive("tn-a/waived#0")
	w.drain(c)
	assert.EqualValues(t, 2, w.prune().Letters)
	assert.Equal(t, []string{"open t t", "waived f f"},
		w.texts(`SELECT concat_ws(' ', aggregate_id, body IS NOT NULL, history::text LIKE '%boom%') FROM $.parked ORDER BY 1`))
	assert.Equal(t, 2, w.count(`$.audit WHERE letter_id IS NOT NULL`))
	w.expect(c, msg("tn-a/waived#0"), "duplicate")
}

func TestTablesLevelOffUnderSteadyLoad(t *testing.T) {
	w := newWorld(t)
	const window = 200 * time.Millisecond
	c := w.consumer(inbox.Config{Retention: inbox.Retention{Receipts: window, ReplayWindow: window / 2, ClosedLetters: window}})
	w.run(c, nil)
	const rows = `(SELECT FROM $.receipts UNION ALL SELECT FROM $.positions UNION ALL SELECT FROM $.parked) t`
	// The load goes on until far more rows were made than are left.
	deadline := time.Now().Add(time.Minute)
	for made := 0; made < 200 || w.count(rows) > made/4; made += 4 {
		require.True(t, time.Now().Before(deadline), "the tables keep growing")
		now := appendedAt(time.Now())
		w.apply(c, msg(fmt.Sprintf("tn-a/o%d#2", made), now, closing))
		w.apply(c, msg(fmt.Sprintf("tn-a/o%d#1", made), now))
	}
	w.await(0, rows+` WHERE NOT EXISTS (SELECT FROM $.parked WHERE cause = 'EXPIRED')`)
}

func TestErasureWedgesNothingAndOutlastsRedelivery(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{})
	w.apply(c, msg("tn-a/o#2"), msg("tn-a/other#2"))
	_, err := w.registry.Erase(w.ctx, operator, deadletter.Erasure{Tenant: "tn-a", Aggregate: "o", DropUnapplied: true})
	require.NoError(t, err)

	// Events 1 and 4 were still with the broker, and 5 is appended after the erasure.
	w.apply(c, msg("tn-a/o#4"), msg("tn-a/o#2"), msg("tn-a/o#0"), withHeader(msg("tn-a/o#3"), "ce_time", "never"))
	assert.Zero(t, w.count(`$.parked WHERE aggregate_id = 'o' AND (body IS NOT NULL OR message IS NOT NULL)`))
	w.apply(c, msg("tn-a/o#1"), msg("tn-a/o#5", appendedAt(time.Now().Add(time.Minute))), msg("tn-a/other#1"))
	w.drain(c)
	assert.Equal(t, []string{"tn-a/o#5"}, w.effects("tn-a/o#"))
	assert.Len(t, w.effects("tn-a/other"), 2)
	assert.Empty(t, w.open())
}

func TestErasureSparesALaterMalformedEventThatHasOnlyABusinessTime(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{})
	w.apply(c, msg("tn-a/earlier#1"))
	_, err := w.registry.Erase(w.ctx, operator, deadletter.Erasure{Tenant: "tn-a", DropUnapplied: true})
	require.NoError(t, err)

	foreign := func(e *envelope.Event) { e.AppendedAt, e.OccurredAt = time.Time{}, time.Now().Add(time.Minute) }
	w.apply(c, withHeader(msg("tn-a/o#1", foreign), "ce_eventversion", "first"))
	w.drain(c)
	assert.Equal(t, []string{"tn-a/o#1 quarantined MALFORMED"}, w.open())
	assert.Equal(t, 1, w.count(`$.parked WHERE body IS NOT NULL`))
}

func TestStartAtFirstSeenStartsAtAReplayedExpiredEvent(t *testing.T) {
	w, old := newWorld(t), appendedAt(longAgo)
	c := w.consumer(inbox.Config{StartAtFirstSeen: true})
	w.apply(c, msg("tn-a/other#1", old))
	w.prune()
	w.expect(c, msg("tn-a/o#5", old), "quarantined EXPIRED")
	w.expect(c, msg("tn-a/o#6"), "waiting BEHIND")
	w.replay("tn-a/o#5")
	w.drain(c)
	assert.Empty(t, w.open())
	assert.Equal(t, []string{"tn-a/o#5", "tn-a/o#6"}, w.effects("tn-a/o#"))
}

func TestErasureTellsTimelessRedeliveriesFromLaterEvents(t *testing.T) {
	w, timeless := newWorld(t), appendedAt(time.Time{})
	c := w.consumer(inbox.Config{}, failing("tn-a/parked#0", func() error { return inbox.Permanent(errBoom) }))
	applied, parked := msg("tn-a/applied#0", timeless), msg("tn-a/parked#0", timeless)
	w.apply(c, applied, parked)
	_, err := w.registry.Erase(w.ctx, operator, deadletter.Erasure{Tenant: "tn-a", DropUnapplied: true})
	require.NoError(t, err)
	w.drain(c)

	assert.Equal(t, []string{"duplicate", "duplicate", "applied", "applied"},
		w.apply(c, applied, parked, msg("tn-a/new#0", timeless), msg("tn-a/new#1", timeless)))
	assert.ElementsMatch(t, []string{"tn-a/applied#0", "tn-a/new#0", "tn-a/new#1"}, w.effects(""))
	assert.Zero(t, w.count(`$.parked WHERE body IS NOT NULL`))
}

func TestATopicThatIsAddedLaterHasNoExpiredHistory(t *testing.T) {
	w := newWorld(t)
	old := appendedAt(time.Now().Add(-45 * 24 * time.Hour))
	invoice := func(name string) bus.Message {
		return msg(name, old, withID("invoice "+name), func(e *envelope.Event) { e.Topic = "invoices" })
	}
	deploy := func() *inbox.Consumer {
		c := w.consumer(inbox.Config{})
		inbox.Handle(c, envelope.Define[order]("invoices", "OrderAccepted", 1), w.write)
		return c
	}
	w.expect(w.consumer(inbox.Config{}), msg("tn-a/o#1", appendedAt(time.Now().Add(-41*24*time.Hour))), "applied")
	require.EqualValues(t, 1, w.prune().Receipts)

	assert.Equal(t, []string{"applied", "applied", "quarantined EXPIRED"},
		w.apply(deploy(), invoice("tn-a/i#1"), invoice("tn-a/j#0"), msg("tn-a/p#0", old)))

	// Once its own receipts can have been pruned, a rollback and a new deploy do not make it new again.
	w.exec(`UPDATE $.consumers SET topics_added = topics_added || jsonb_build_object('invoices', now() - interval '31 days')`)
	w.drain(w.consumer(inbox.Config{}))
	w.expect(deploy(), invoice("tn-a/k#0"), "quarantined EXPIRED")
}

func TestAnEventThatIsErasedInTheBacklogStillTakesItsTurn(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{})
	direct := inbox.NewDirect(c)
	w.publish(direct, msg("tn-a/o#1"), msg("tn-a/o#3"))
	_, err := w.registry.Erase(w.ctx, operator, deadletter.Erasure{Tenant: "tn-a", Aggregate: "o", DropUnapplied: true})
	require.NoError(t, err)
	w.publish(direct, msg("tn-a/o#4"), msg("tn-a/o#5", appendedAt(time.Now().Add(time.Minute))))
	assert.Equal(t, []string{"tn-a/o#5"}, w.texts(`SELECT event_id FROM $.backlog WHERE message IS NOT NULL OR body IS NOT NULL`))

	w.drain(c)
	w.apply(c, msg("tn-a/o#2"))
	w.drain(c)
	assert.Equal(t, []string{"tn-a/o#5"}, w.effects(""))
	assert.Empty(t, w.open())
	assert.Zero(t, w.count(`$.backlog`))
}
