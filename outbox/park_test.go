package outbox_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

func TestF18_RejectedEventHoldsOnlyItsStreamUntilWaived(t *testing.T) {
	f, notices := setUp(t), make(chan deadletter.Notice, 10)
	f.bus.SetFaults(membus.Faults{MaxMessageBytes: 2000})
	big := blob.New(envelope.Key{Tenant: "tn-a", Aggregate: "a"}, make([]byte, 3000))
	big.EventID = "big"
	loose := note("a", "loose")
	loose.Unsequenced = true
	f.append(note("a", "a1"), big, note("a", "a3"), draft(noted, "tn-b", "a", "b1"), loose)
	log := &logbook{}
	f.run(outbox.RelayConfig{Logger: log.logger(), OnQuarantine: func(_ context.Context, n deadletter.Notice) {
		notices <- n
		panic("a hook's bug does not stop the relay")
	}})
	notice := await(t, notices)
	f.awaitPublished("a1 b1 loose")
	f.append(note("a", "a4"))
	pgtest.Eventually(t, func() bool { return f.status().Backlog == 0 && len(f.letters()) == 3 })
	assert.Equal(t, []string{"big quarantined PUBLISH_REJECTED", "a3 waiting BEHIND", "a4 waiting BEHIND"}, f.letters())
	p := f.publication("big")
	assert.Equal(t, outbox.Parked, p.State)
	assert.Equal(t, deadletter.Notice{
		LetterID: p.LetterID, Owner: deadletter.RelayOwner, Cause: deadletter.PublishRejected,
		Stream: p.Event.Stream(), Sequence: 2, EventID: "big", EventType: "Blob",
	}, notice)
	assert.Equal(t, 1, log.count(`level=WARN msg="event quarantined"`))
	assert.Equal(t, 1, log.count(fmt.Sprintf("cause=PUBLISH_REJECTED letter=%s stream=%s sequence=2 event=big error=", p.LetterID, notice.Stream)))

	f.waive("big")
	f.awaitPublished("a1 b1 loose big! a3 a4")
	f.settled()
	f.requireInOrder("orders")
	assert.Equal(t, []string{"big waived PUBLISH_REJECTED"}, f.letters())
	assert.Equal(t, []string{"big waived"}, f.outcomes())
	assert.Equal(t, outbox.Waived, f.publication("big").State)
	assert.Equal(t, "orders/4", f.publication("a3").BrokerMessageID)
	assert.Empty(t, notices)
}

func TestBatchReadAheadOfAFailureIsHeldBack(t *testing.T) {
	f, sent := setUp(t), &tally{}
	f.append(series(noted, "s", 600, 1)...)
	f.failing(bus.ErrRejected, "s-0")
	paused := f.gate()
	pool := pgtest.Pool(t, func(c *pgxpool.Config) { c.ConnConfig.Tracer = sent })
	pgtest.Go(t, f.relayOn(pool, paused, outbox.RelayConfig{}).Run)
	await(t, paused.reached)
	pgtest.Eventually(t, func() bool { return sent.reads.Load() >= 2 }, "the next read overlaps the publish")
	paused.open()
	pgtest.Eventually(t, func() bool { return f.status().Parked == 600 })
	assert.Empty(t, f.published())
}

func TestReplayAndRepairTakeTheNormalPath(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	f.append(note("a", "a1"), note("a", "a2"))
	f.failing(bus.ErrRejected, "a1")
	f.drain()
	f.drain()
	require.Equal(t, 1, f.count(`waybill.parked WHERE attempts = 1`), "a dead letter is not tried by itself")
	f.replay("a1")
	f.drain()
	require.Equal(t, 1, f.count(`waybill.parked WHERE attempts = 2 AND state = 'quarantined'`))

	f.heal()
	repair := func(r deadletter.Repair) {
		_, err := f.registry.Repair(ctx, ops, f.publication("a1").LetterID, r)
		require.NoError(t, err)
		f.drain()
	}
	repair(deadletter.Repair{Headers: map[string]string{"ce_subject": "another"}})
	require.Empty(t, f.published(), "a repair cannot make it another event")
	repair(deadletter.Repair{Body: []byte(`"mended"`), Version: 2})
	assert.Equal(t, "a1 a2", f.published())
	mended := f.events("orders")[0]
	assert.Equal(t, `"mended" 2`, fmt.Sprint(string(mended.Data), " ", mended.EventVersion))
	assert.Equal(t, []string{"a1 quarantined", "a1 quarantined", "a1 published"}, f.outcomes())
	assert.Equal(t, []string{mended.Digest().String()}, f.texts(`SELECT encode(repaired_digest, 'hex') FROM waybill.audit WHERE outcome = 'published'`))

	_, err := f.admin.Republish(ctx, ops, outbox.RepublishRequest{})
	require.NoError(t, err)
	f.drain()
	assert.Equal(t, mended, f.events("orders")[2], "a republish sends what consumers saw")
}

func TestWaiveWaitsForItsTurnAndSurvivesFailures(t *testing.T) {
	f := setUp(t)
	f.append(note("a", "a1"), note("a", "a2"), note("a", "a3"))
	f.failing(bus.ErrRejected, "a1")
	f.drain()
	f.waive("a2")
	f.drain()
	require.Empty(t, f.published())
	require.Zero(t, f.count(`waybill.parked WHERE due_at IS NOT NULL`))

	f.failing(errNoTopic, "orders")
	f.waive("a1")
	f.drain()
	require.Empty(t, f.outcomes())
	require.Equal(t, []string{"a1 retrying waive PUBLISH_FAILED"}, f.texts(`
		SELECT concat_ws(' ', event_id, state, request, history -> -1 ->> 'cause') FROM waybill.parked
		WHERE strpos(history -> -1 ->> 'error', $1::text) > 0`, errNoTopic.Error()), "the marker's failure is recorded")
	f.heal()
	f.drain()
	assert.Equal(t, "a1! a2! a3", f.published())
	assert.Equal(t, []string{"a1 waived", "a2 waived"}, f.outcomes())
}

func TestWaiveClosesARowWhoseMarkerIsRejectedToo(t *testing.T) {
	f := setUp(t)
	f.append(note("a", "a1"))
	f.failing(bus.ErrRejected, "orders")
	f.drain()
	f.waive("a1")
	f.drain()
	assert.Equal(t, []string{"a1 waived without a marker"}, f.outcomes())
	assert.Zero(t, f.status().Parked)
}

func TestRequestMadeDuringARetryIsNeitherLostNorFalselyReported(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ retry, published, outcome string }{{"passes", "a1 a2", "a1 published"}, {"fails", "a1! a2", "a1 waived"}} {
		t.Run("the retry "+c.retry, func(t *testing.T) {
			f := setUp(t)
			f.append(note("a", "a1"), note("a", "a2"))
			f.failing(errNoTopic, "a1")
			f.drain()
			if c.retry == "passes" {
				f.heal()
			}
			paused := f.gate()
			pgtest.Go(t, f.relayOn(f.pool, paused, outbox.RelayConfig{}).Run)
			await(t, paused.reached)
			f.waive("a1")
			paused.open()
			f.settled()
			assert.Equal(t, c.published, f.published())
			assert.Equal(t, []string{c.outcome}, f.outcomes())
		})
	}
}

type pickyCodec struct{ envelope.CloudEvents }

func (c pickyCodec) Encode(event envelope.Event) (bus.Message, error) {
	if event.EventID == "a1" {
		return bus.Message{}, errors.New("not to my taste")
	}
	return c.CloudEvents.Encode(event)
}

func TestCodecFailureQuarantinesAndAnyCodecCanReplay(t *testing.T) {
	f := setUp(t)
	f.append(note("a", "a1"), note("a", "a2"), note("b", "b1"))
	require.NoError(t, f.relay(outbox.RelayConfig{Codec: pickyCodec{}}).Drain(t.Context()))
	assert.Equal(t, []string{"a1 quarantined PUBLISH_REJECTED", "a2 waiting BEHIND"}, f.letters())
	f.replay("a1")
	require.NoError(t, f.relay(outbox.RelayConfig{Codec: envelope.CloudEvents{Structured: true}}).Drain(t.Context()))
	assert.Equal(t, "b1 a1 a2", f.published())
	assert.Equal(t, "application/cloudevents+json", f.bus.Messages("orders")[1].Headers["content-type"])
}

func TestStreamThatOnlySharesAKeyWithAFailedOneGoesOn(t *testing.T) {
	f := setUp(t)
	f.append(draft(noted, "t/x", "y", "first"), draft(noted, "t", "x/y", "second"), draft(noted, "t", "x/y", "third"))
	f.failing(bus.ErrRejected, "first")
	f.drain()
	assert.Equal(t, "second third", f.published())
	assert.Equal(t, []string{"first quarantined PUBLISH_REJECTED"}, f.letters())
}

func TestF16_HostileErrorTextIsStoredCleanAndClipped(t *testing.T) {
	f := setUp(t)
	hostile := "\x00\xff" + strings.Repeat("é", 2_500_000)
	f.append(note("a", "a1"))
	for _, err := range []error{errors.New(hostile), fmt.Errorf("%w: %s", bus.ErrRejected, hostile)} {
		f.failing(err, "a1")
		f.drain()
	}
	assert.Equal(t, 1, f.count(`waybill.parked WHERE state = 'quarantined' AND jsonb_array_length(history) >= 2 AND length(history::text) < 20000`))

	f.replay("a1")
	odd := publisherFunc(func(context.Context, []bus.Message) []bus.Result { return []bus.Result{{BrokerMessageID: "\x00\xff"}} })
	require.NoError(t, f.relayOn(f.pool, odd, outbox.RelayConfig{}).Drain(t.Context()))
	assert.Equal(t, "\uFFFD\uFFFD", f.publication("a1").BrokerMessageID)
}

func TestF35_FrozenBrokerKeepsFirstCopiesInOrder(t *testing.T) {
	f := setUp(t)
	var timeouts atomic.Int64
	// Each timed-out call stores a first part of its messages all the same.
	frozen := publisherFunc(func(ctx context.Context, messages []bus.Message) []bus.Result {
		if timeouts.Load() >= 4 {
			return f.bus.Publish(context.WithoutCancel(ctx), messages)
		}
		<-ctx.Done()
		timeouts.Add(1)
		f.bus.Publish(context.WithoutCancel(ctx), messages[:len(messages)/2])
		return f.bus.Publish(ctx, messages)
	})
	f.append(series(noted, "s", 400, 5)...)
	pgtest.Go(t, f.relayOn(f.pool, frozen, outbox.RelayConfig{PublishTimeout: 20 * time.Millisecond}).Run)
	f.settled()
	f.requireInOrder("orders")
	assert.Zero(t, f.count(`waybill.parked WHERE attempts > 0`), "unavailability spends no attempts")
}

func TestF44_HungTopicDelaysTheOthersOnce(t *testing.T) {
	f := setUp(t)
	var hangs atomic.Int64
	retrying, thawed := make(chan struct{}), make(chan struct{})
	thaw := sync.OnceFunc(func() { close(thawed) })
	defer thaw()
	hanging := publisherFunc(func(ctx context.Context, messages []bus.Message) []bus.Result {
		if messages[0].Topic == "bills" {
			switch hangs.Add(1) {
			case 1:
				<-ctx.Done()
				return f.bus.Publish(ctx, messages)
			case 2:
				close(retrying)
			}
			<-thawed // so orders arrive only if they wait for none of these calls
		}
		return f.bus.Publish(context.WithoutCancel(ctx), messages)
	})
	f.append(draft(billed, "tn-a", "a", "bill-1"), note("a", "a1"))
	pgtest.Go(t, f.relayOn(f.pool, hanging, outbox.RelayConfig{PublishTimeout: 100 * time.Millisecond}).Run)
	await(t, retrying)
	f.append(draft(billed, "tn-a", "new-stream", "bill-2"), note("a", "a2"))
	f.awaitPublished("a1 a2")
	f.append(note("a", "a3"))
	f.awaitPublished("a1 a2 a3")
	thaw()
	f.settled()
	f.requireInOrder("bills")
}

func TestF46_MissingTopicIsProbedThenDrainsInOrder(t *testing.T) {
	f := setUp(t)
	const streams = 1000
	f.append(series(billed, "wide", streams, streams)...)
	f.append(series(billed, "hot", 1500, 1)...)
	f.failing(errNoTopic, "bills")
	f.run(outbox.RelayConfig{})
	f.append(note("a", "a1"))
	f.awaitPublished("a1")
	pgtest.Eventually(t, func() bool { return f.count(`waybill.parked WHERE deferrals > 1`) > 0 })
	pgtest.Eventually(t, func() bool { return f.status().Parked == streams+1500 })
	assert.Less(t, f.count(`waybill.parked WHERE deferrals > 1`), streams/2, "a few rows probe for all")

	f.heal()
	for i := range 20 {
		f.append(draft(billed, "tn-a", "hot0", fmt.Sprint("meanwhile-", i)))
	}
	f.settled()
	f.requireInOrder("bills")
	assert.Len(t, f.bus.Messages("bills"), streams+1500+20)
}

func TestErasureSendsMarkersAndKeepsCounters(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	secret := func(aggregate, id string) envelope.Draft {
		d := noted.New(envelope.Key{Tenant: "tn-a", Aggregate: aggregate}, "secret")
		d.EventID, d.Metadata, d.CorrelationID = id, map[string]string{"name": "secret"}, "secret"
		return d
	}
	f.append(secret("é", "sent"), secret("é", "dead"), secret("é", "behind"), note("b", "b1"), draft(noted, "tn-b", "é", "other"))
	f.failing(bus.ErrRejected, "dead")
	f.drain()
	f.append(secret("é", "pending"))
	erased, err := f.registry.Erase(ctx, ops, deadletter.Erasure{Tenant: "tn-a", Aggregate: "é", DropUnapplied: true})
	require.NoError(t, err)
	assert.EqualValues(t, 2, erased.Letters)
	assert.EqualValues(t, 4, erased.Events)
	f.append(note("é", "after"))
	f.drain()
	assert.Equal(t, "sent b1 other dead! behind! pending! after", f.published())
	f.requireInOrder("orders")
	for _, table := range []string{"events", "parked"} {
		assert.Zero(t, f.count(`waybill.`+table+` AS t WHERE t::text ~ ('secret|' || encode('secret', 'hex'))`), table)
	}
	assert.True(t, f.publication("sent").Erased)

	f.bus = membus.New()
	_, err = f.admin.Republish(ctx, ops, outbox.RepublishRequest{})
	require.NoError(t, err)
	f.drain()
	assert.Equal(t, "sent! dead! behind! b1 other pending! after", f.published())
}

func TestErasureOfManyEventsGoesInPieces(t *testing.T) {
	f := setUp(t)
	f.append(series(noted, "s", 10200, 2)...)
	f.append(draft(noted, "tn-b", "s0", "other"))
	for _, aggregate := range []string{"s0", ""} {
		erased, err := f.registry.Erase(t.Context(), ops, deadletter.Erasure{Tenant: "tn-a", Aggregate: aggregate, DropUnapplied: true})
		require.NoError(t, err)
		assert.EqualValues(t, 5100, erased.Events)
	}
	assert.Equal(t, []string{"other"}, f.texts(`SELECT event_id FROM waybill.events WHERE data <> ''`))
}
