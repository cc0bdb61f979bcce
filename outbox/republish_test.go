package outbox_test

import (
	"strings"
	"testing"
	"time"
	"uuid"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

// republishing publishes some orders with bills between them, loses the broker's
// copies and the topic of the bills, and asks for everything again.
func (f *fixture) republishing(orders int) outbox.Republication {
	f.append(series(noted, "early", orders/2, 3)...)
	f.append(series(billed, "bill", 4, 1)...)
	f.append(series(noted, "late", orders/2, 3)...)
	f.append(series(billed, "last", 1, 1)...)
	f.drain()
	f.bus = membus.New()
	f.failing(errNoTopic, "bills")
	request, err := f.admin.Republish(f.t.Context(), ops, outbox.RepublishRequest{Tenant: "tn-a"})
	require.NoError(f.t, err)
	return request
}

func (f *fixture) trail() string {
	return strings.Join(f.texts(`SELECT concat_ws(' ', actor, action, outcome) FROM waybill.audit ORDER BY id`), ", ")
}

func TestRepublishGoesOnPastADeletedTopic(t *testing.T) {
	f := setUp(t)
	f.republishing(2500)
	f.drain()
	assert.Len(t, f.bus.Messages("orders"), 2500)
	f.requireInOrder("orders")
	requests := f.status().Republishes
	require.Len(t, requests, 1)
	assert.Equal(t, []string{"bills"}, requests[0].WaitingFor)
	assert.Zero(t, requests[0].FinishedAt)
	assert.Equal(t, "ops republish requested", f.trail())

	f.heal()
	f.run(outbox.RelayConfig{})
	pgtest.Eventually(t, func() bool { return !f.status().Republishes[0].FinishedAt.IsZero() })
	done := f.status().Republishes[0]
	assert.Equal(t, []int64{2505, 2505}, []int64{done.Events, done.Published})
	assert.Empty(t, done.WaitingFor)
	assert.Len(t, f.bus.Messages("bills"), 5)
	f.requireInOrder("bills")
	assert.Equal(t, "ops republish requested, relay outcome done", f.trail())
}

func TestRetentionKeepsARepublishUntilItsLastTopicIsDone(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	waiting := f.republishing(2)
	_, err := f.admin.Republish(ctx, ops, outbox.RepublishRequest{Topic: "orders"})
	require.NoError(t, err)
	f.drain()
	f.exec(`UPDATE waybill.republishes SET finished_at = finished_at - $1::interval`, 30*24*time.Hour)
	f.run(outbox.RelayConfig{})
	pgtest.Eventually(t, func() bool { return len(f.status().Republishes) < 2 })
	require.Len(t, f.status().Republishes, 1)
	assert.Equal(t, waiting.ID, f.status().Republishes[0].ID)
}

func TestCancelledRepublishSendsNothingMore(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	request := f.republishing(2)
	f.drain()

	_, err := f.admin.CancelRepublish(ctx, deadletter.Decision{Actor: "tn-b"}, request.ID)
	require.ErrorIs(t, err, deadletter.ErrDenied)
	_, err = f.admin.CancelRepublish(ctx, ops, uuid.New().String())
	require.ErrorIs(t, err, deadletter.ErrDenied)
	_, err = f.admin.CancelRepublish(ctx, ops, "latest")
	require.ErrorIs(t, err, deadletter.ErrInvalid)
	require.Zero(t, f.status().Republishes[0].FinishedAt)

	for range 2 {
		cancelled, err := f.admin.CancelRepublish(ctx, deadletter.Decision{Actor: "tn-a"}, request.ID)
		require.NoError(t, err)
		assert.True(t, cancelled.Cancelled)
		assert.NotZero(t, cancelled.FinishedAt)
		assert.EqualValues(t, 2, cancelled.Published)
		assert.Equal(t, []outbox.Republication{cancelled}, f.status().Republishes)
	}
	assert.Zero(t, f.count(`waybill.republishes WHERE due_at IS NOT NULL`))
	assert.Equal(t, "ops republish requested, tn-b republish denied, tn-a republish cancelled", f.trail())
}

func TestPieceInFlightDoesNotReviveACancelledRepublish(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	request := f.republishing(2500)
	gate, drained := f.gate(), make(chan error, 1)
	relay := f.relayOn(f.pool, gate, outbox.RelayConfig{})
	go func() { drained <- relay.Drain(ctx) }()
	await(t, gate.reached)
	_, err := f.admin.CancelRepublish(ctx, ops, request.ID)
	require.NoError(t, err)
	gate.open()
	require.NoError(t, await(t, drained))

	sent, ended := len(f.bus.Messages("orders")), f.status().Republishes[0]
	assert.Less(t, sent, 2500)
	assert.EqualValues(t, sent, ended.Published)
	assert.Zero(t, f.count(`waybill.republishes WHERE due_at IS NOT NULL`))
	assert.Equal(t, "ops republish requested, ops republish cancelled", f.trail())
}

func TestRepublishKeepsTheUUIDThatWatermillServicesGoBy(t *testing.T) {
	f := setUp(t)
	relay := f.relay(outbox.RelayConfig{Codec: envelope.Watermill{ThroughAdapter: true}})
	f.append(note("a", "a1"))
	require.NoError(t, relay.Drain(t.Context()))
	_, err := f.admin.Republish(t.Context(), ops, outbox.RepublishRequest{})
	require.NoError(t, err)
	require.NoError(t, relay.Drain(t.Context()))
	messages := f.bus.Messages("orders")
	require.Len(t, messages, 2)
	assert.Equal(t, []string{"a1", "a1"}, []string{messages[0].ID, messages[1].ID})
}
