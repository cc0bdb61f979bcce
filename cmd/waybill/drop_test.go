package main

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/lettertest"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

func TestStatusNamesAConsumerThatTheOutboxWaitsForAndDropReleasesIt(t *testing.T) {
	s, elsewhere := lettertest.New(t), lettertest.New(t)
	waybill := shell(t, s.Schema)
	consumer := func(on *lettertest.Service, name string) *inbox.Consumer {
		c, err := inbox.NewConsumer(on.Pool, inbox.Config{Name: name, Schema: on.Schema})
		require.NoError(t, err)
		inbox.Ignore(c, "orders", "OrderAccepted")
		return c
	}
	relay := func(consumers ...*inbox.Consumer) *outbox.Relay {
		r, err := outbox.NewRelay(s.Pool, inbox.NewDirect(consumers...), outbox.RelayConfig{Schema: s.Schema})
		require.NoError(t, err)
		return r
	}
	ledger := consumer(s, "ledger")
	require.NoError(t, relay(ledger, consumer(s, "near"), consumer(elsewhere, "far"), consumer(elsewhere, "ledger")).Drain(t.Context()))
	s.Append("tn-a", "ord-1", lettertest.Order{})
	pgtest.Exec(t, s.Pool, `UPDATE `+s.Schema+`.events SET appended_at = now() - interval '1 hour'`)
	require.NoError(t, relay(ledger).Drain(t.Context()))
	pgtest.Go(t, relay(ledger).Run)
	s.AwaitCount(1, "bookmarks WHERE expires_at > now()")

	status := waybill(3, "status")
	assert.Regexp(t, `Consumer far is \S+ behind in the outbox.*\n.*waybill drop far\n`, status)
	assert.Contains(t, status, "waybill drop ledger --outbox-only")
	assert.NotContains(t, status, "broker")

	assert.Contains(t, waybill(1, "drop mistyped -y -r x"), `["far" "ledger" "near"]`)
	assert.Contains(t, waybill(0, "drop near --dry-run"), "keeps for near, and drop near with its positions")
	assert.Equal(t, 4, s.Count("subscriptions"))
	waybill(0, "drop near -y -r x")
	waybill(0, "drop far -y -r x")
	assert.Zero(t, s.Count("publications"))
	waybill(0, "drop ledger --outbox-only -y -r x")
	s.AwaitCount(1, "publications")
	assert.Equal(t, 1, s.Count("consumers WHERE name = 'ledger'"))
	assert.Equal(t, 1, s.Count("consumers"))
	assert.Contains(t, waybill(1, "drop ledger --outbox-only -y -r x"), "still reading")
}
