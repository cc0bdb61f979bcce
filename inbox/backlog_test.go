package inbox_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
)

var mail = envelope.Define[order]("orders", "Mail", 1)

func mails(tenant string, streams, length int, changes ...func(*envelope.Event)) (messages []bus.Message) {
	for _, name := range eventNames(tenant, streams, length) {
		messages = append(messages, msg(name, append(changes, withType("Mail"))...))
	}
	return messages
}

func TestAHandlerWhoseCallsHangHoldsUpNoOtherHandlerOfItsTenant(t *testing.T) {
	w, provider := newWorld(t), newHold()
	c := w.consumer(patient)
	inbox.HandleExternal(c, mail, func(ctx context.Context, _ string, _ orderEvent) error { return provider.wait(ctx) })
	direct := inbox.NewDirect(c)
	w.start(c, direct)
	// More than one search looks at. The streams' second events are for the free lane, but must wait.
	w.publish(direct, append(mails("tn-a", 3000, 1), grid("tn-a", 3000, 2)[3000:]...)...)
	provider.awaitWaiting(t, 64)
	w.publish(direct, msg("tn-a/ledger#1"))
	w.await(1, `$.effects`)
	assert.Less(t, w.count(`$.leases`), 200)
}

func TestAReplayDoesNotWaitBehindRetries(t *testing.T) {
	w, provider := newWorld(t), newHold()
	var mended atomic.Bool
	c := w.caller(w.bare(patient), func(ctx context.Context, e orderEvent) error {
		switch isReplayed := e.AggregateID == "replayed"; {
		case !mended.Load() && isReplayed:
			return inbox.Permanent(errBoom)
		case !mended.Load():
			return errBoom
		case isReplayed:
			return nil
		}
		return provider.wait(ctx)
	})
	w.apply(c, append(grid("tn-a", 1000, 1), msg("tn-a/replayed#1"))...)
	mended.Store(true)
	w.exec(`UPDATE $.parked SET due_at = now() WHERE state = 'retrying'`)
	w.start(c, nil)
	provider.awaitWaiting(t, 32)
	w.replay("tn-a/replayed#1")
	w.await(1, `$.effects`)
}

func TestWhatIsLoadedBehindSlowEventsKeepsNothingElseFromLoading(t *testing.T) {
	w, provider := newWorld(t), newHold()
	c := w.consumer(patient)
	inbox.HandleExternal(c, mail, func(ctx context.Context, _ string, _ orderEvent) error { return provider.wait(ctx) })
	direct := inbox.NewDirect(c)
	for tenant := range 8 {
		w.publish(direct, mails(fmt.Sprint("slow-", tenant), 1, 5, withData(`{"note":"`+strings.Repeat("x", 800_000)+`"}`))...)
	}
	w.start(c, direct)
	provider.awaitWaiting(t, 8)
	w.publish(direct, msg("tn-b/ledger#1"))
	w.await(1, `$.effects`)
	close(provider.opened)
	w.await(41, `$.receipts`)
	assert.EqualValues(t, 40, provider.entered.Load())
}

func TestAStreamIsFoundBehindALongOneThatAnotherReplicaHas(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{})
	direct := inbox.NewDirect(c)
	w.publish(direct, grid("tn-a", 1, 12_000)...)
	w.exec(`INSERT INTO $.leases SELECT stream, gen_random_uuid(), now() + '1 hour', consumer FROM $.backlog LIMIT 1`)
	w.start(c, direct)
	for i := range 2 {
		w.publish(inbox.NewDirect(w.consumer(inbox.Config{})), msg(fmt.Sprintf("tn-a/other%d#1", i)))
		w.await(i+1, `$.effects`)
	}
	w.exec(`DELETE FROM $.leases`)
	w.await(1, `$.effects WHERE event_id = 'tn-a/o0#1'`)
}

func TestAnErasureReachesALoadedEventThatTellsNoTime(t *testing.T) {
	w, first, timeless := newWorld(t), newHold(), appendedAt(time.Time{})
	c := w.consumer(patient)
	inbox.HandleExternal(c, mail, func(ctx context.Context, _ string, _ orderEvent) error { return first.wait(ctx) })
	direct := inbox.NewDirect(c)
	// They are loaded together. The last comes early, so it would be parked with its content.
	w.publish(direct, msg("tn-a/o#1", timeless, withType("Mail")), msg("tn-a/o#2", timeless), msg("tn-a/o#4", timeless))
	w.start(c, direct)
	first.awaitWaiting(t, 1)
	_, err := w.registry.Erase(w.ctx, operator, deadletter.Erasure{Tenant: "tn-a", Aggregate: "o", DropUnapplied: true})
	require.NoError(t, err)
	close(first.opened)
	w.await(0, `$.backlog`)
	assert.Equal(t, 2, w.position("tn-a/o"))
	assert.Empty(t, w.effects(""))
	assert.Zero(t, w.count(`$.parked WHERE body IS NOT NULL OR message IS NOT NULL`))
}

func TestAReplicaIgnoresNothingStoredOfATopicThatItDoesNotRead(t *testing.T) {
	w, config := newWorld(t), inbox.Config{IgnoreOtherTypes: true}
	older, newer := w.consumer(config), w.consumer(config)
	inbox.Handle(newer, envelope.Define[order]("invoices", "OrderAccepted", 1), w.write)
	w.publish(inbox.NewDirect(newer), msg("tn-a/i#1", func(e *envelope.Event) { e.Topic = "invoices" }))
	w.drain(older)
	w.drain(older)
	assert.Zero(t, w.count(`$.receipts`))
	w.drain(newer)
	w.requireOrder(1)
}

func TestAnOlderReplicaLeavesANewTopicsBacklogToTheNewerOnes(t *testing.T) {
	w := newWorld(t)
	older, newer := w.consumer(inbox.Config{}), w.consumer(inbox.Config{})
	inbox.Handle(newer, envelope.Define[order]("invoices", "OrderAccepted", 1), w.write)
	w.publish(inbox.NewDirect(newer), msg("tn-a/i#1", func(e *envelope.Event) { e.Topic = "invoices" }))
	w.publish(inbox.NewDirect(newer), msg("tn-a/o#1"))
	w.start(older, nil)
	w.await(1, `$.effects`)
	w.await(1, `$.backlog`)
	assert.Empty(t, w.open())

	// If the newer ones do not come back, the event becomes a letter, which an operator can decide on.
	w.exec(`UPDATE $.backlog SET stored_at = now() - interval '2 hours'`)
	w.start(w.consumer(inbox.Config{}), nil)
	w.await(1, `$.parked WHERE cause = 'UNHANDLED_TYPE'`)
}
