package outbox_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

func firstError[T any](items func(func(T, error) bool)) error {
	for _, err := range items {
		return err
	}
	return nil
}

func TestAdminDeniesWhatIsNotAuthorized(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	f.append(note("a", "a1"))
	unguarded, err := outbox.NewAdmin(f.pool, deadletter.Config{Schema: f.schema})
	require.NoError(t, err)
	for actor, admin := range map[string]*outbox.Admin{"tn-b": f.admin, "": f.admin, "ops": unguarded} {
		decision := deadletter.Decision{Actor: actor, Reason: "why not"}
		for _, tenant := range []string{"tn-a", "", deadletter.AllTenants} {
			_, statusErr := admin.Status(ctx, actor, tenant)
			_, publicationErr := admin.Publication(ctx, actor, tenant, "a1")
			_, republishErr := admin.Republish(ctx, decision, outbox.RepublishRequest{Tenant: tenant, DryRun: true})
			_, pruneErr := admin.Prune(ctx, decision, outbox.PruneRequest{})
			for i, err := range []error{
				statusErr, publicationErr, republishErr, pruneErr, firstError(admin.Streams(ctx, actor, tenant)),
				firstError(admin.Publications(ctx, actor, envelope.Key{Tenant: "tn-a", Aggregate: "a"})),
			} {
				assert.ErrorIs(t, err, deadletter.ErrDenied, "call %d by %q for %q", i, actor, tenant)
			}
		}
	}
	assert.Equal(t, 18, f.count(`waybill.audit WHERE outcome = 'denied'`))
}

func TestTenantSeesNothingOfAnother(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	f.begin(note("open", ""))
	f.append(note("a", "sent"), note("a", "dead"))
	f.failing(bus.ErrRejected, "dead")
	f.drain()
	stored := f.append(note("a", "pending"), draft(noted, "tn-b", "a", "b1"))
	_, err := f.admin.Republish(ctx, ops, outbox.RepublishRequest{})
	require.NoError(t, err)

	status, err := f.admin.Status(ctx, "tn-b", "tn-b")
	require.NoError(t, err)
	assert.Equal(t, outbox.Status{At: status.At, Backlog: 1, OldestPendingAt: stored[1].AppendedAt, Republishes: []outbox.Republication{}}, status)
	assert.Equal(t, status.At.Sub(stored[1].AppendedAt), status.BacklogAge())
	whole := f.status()
	assert.Equal(t, []int64{2, 1, 1}, []int64{whole.Backlog, whole.Parked, whole.Holes})
	assert.Len(t, whole.Republishes, 1)

	_, err = f.admin.Publication(ctx, "tn-b", "tn-b", "sent")
	assert.ErrorIs(t, err, outbox.ErrNotFound)
	assert.Equal(t, []outbox.StreamCount{{Stream: stored[1].Stream(), LastSequence: 1}}, collect(t, f.admin.Streams(ctx, "tn-b", "tn-b")))
	assert.Len(t, collect(t, f.admin.Publications(ctx, "tn-b", envelope.Key{Tenant: "tn-b", Aggregate: "a"})), 1)
	var states []outbox.State
	for _, p := range collect(t, f.admin.Publications(ctx, "tn-a", envelope.Key{Tenant: "tn-a", Aggregate: "a"})) {
		states = append(states, p.State)
	}
	assert.Equal(t, []outbox.State{outbox.Published, outbox.Parked, outbox.Pending}, states)
}

func TestLargeReadsArePagedOrEstimated(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	f.append(series(noted, "s", 5100, 5100)...)
	f.append(series(billed, "hot", 2100, 1)...)
	f.append(draft(noted, "tn-b", "a", "b1"))
	assert.Len(t, collect(t, f.admin.Streams(ctx, "ops", "")), 5102)
	assert.Len(t, collect(t, f.admin.Streams(ctx, "tn-b", "tn-b")), 1)
	assert.NoError(t, firstError(f.admin.Streams(ctx, "ops", "")), "a caller may stop early")
	f.drain()
	evidence := collect(t, f.admin.Publications(ctx, "ops", envelope.Key{Tenant: "tn-a", Aggregate: "hot0"}))
	require.Len(t, evidence, 2100)
	for i, p := range evidence {
		require.Equal(t, fmt.Sprint("bills/", i), p.BrokerMessageID)
	}

	f.exec(`
		INSERT INTO waybill.events (occurred_at, stream, event_version, closes_stream, event_id, event_type, source, topic, tenant_id,
			aggregate_id, content_type, trace_id, trace_parent, trace_state, correlation_id, causation_id, metadata, data)
		SELECT now(), '00000000000000000000000000000000', 1, false, n, 'T', 's', 't', 'tn-a', 'a', '', '', '', '', '', '', '', ''
		FROM generate_series(1, 51000) n`)
	status := f.status()
	assert.True(t, status.Approximate)
	assert.EqualValues(t, 51_000, status.Backlog)
}

func TestRepublishSelectsPublishedEventsAndKeepsTheirIDs(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	f.append(note("a", "a1"))
	middle := f.append(note("b", "b1"))[0].AppendedAt
	f.append(draft(billed, "tn-a", "a", "bill"), draft(noted, "tn-b", "a", "other"), note("w", "waived"), note("a", "dead"))
	f.failing(bus.ErrRejected, "dead", "waived")
	f.drain()
	f.waive("waived")
	f.drain()
	first := f.bus.Messages("orders")[0]

	for want, selection := range map[string]outbox.Selection{
		"a1 b1 other waived!": {Topic: "orders"},
		"other":               {Tenant: "tn-b"},
		"a1 other":            {Source: "shop", Topic: "orders", Aggregate: "a"},
		"b1 waived!":          {Tenant: "tn-a", Topic: "orders", Since: middle},
		"a1":                  {Until: middle},
		"":                    {Source: "nobody"},
	} {
		f.bus = membus.New()
		dry, err := f.admin.Republish(ctx, ops, outbox.RepublishRequest{Selection: selection, DryRun: true})
		require.NoError(t, err)
		assert.EqualValues(t, len(strings.Fields(want)), dry.Events)
		f.drain()
		require.Empty(t, f.published())

		request, err := f.admin.Republish(ctx, ops, outbox.RepublishRequest{Selection: selection})
		require.NoError(t, err)
		f.drain()
		assert.Equal(t, want, f.published())
		done := f.status().Republishes[0]
		assert.Equal(t, request.ID, done.ID)
		assert.Equal(t, dry.Events, done.Published)
		assert.NotZero(t, done.FinishedAt)
		if want == "a1" {
			again := f.bus.Messages("orders")[0]
			assert.NotEqual(t, first.ID, again.ID)
			assert.Equal(t, first.Headers, again.Headers)
		}
	}
	assert.Equal(t, 6, f.count(`waybill.audit WHERE action = 'republish' AND outcome = 'requested' AND actor = 'ops'`))
	assert.Len(t, f.outcomes(), 1+6, "the waive's, and each request's")
	_, err := f.admin.Republish(ctx, ops, outbox.RepublishRequest{Since: middle, Until: middle})
	assert.ErrorContains(t, err, "before its Until")
}

func TestRepublishOutlastsFailuresAndRestartsBesideLiveEvents(t *testing.T) {
	f := setUp(t)
	f.append(series(billed, "s", 4500, 3)...)
	f.drain()
	f.bus = membus.New()
	f.failing(errNoTopic, "s-2500")
	stop := f.run(outbox.RelayConfig{})
	_, err := f.admin.Republish(t.Context(), ops, outbox.RepublishRequest{})
	require.NoError(t, err)
	pgtest.Eventually(t, func() bool { return f.status().Republishes[0].Failures > 0 })
	f.append(note("a", "live"))
	f.awaitPublished("live")
	stop()

	f.failing(bus.ErrRejected, "s-4499")
	f.run(outbox.RelayConfig{})
	pgtest.Eventually(t, func() bool { return !f.status().Republishes[0].FinishedAt.IsZero() })
	done := f.status().Republishes[0]
	assert.Equal(t, []int64{4500, 4499, 1}, []int64{done.Events, done.Published, done.Rejected})
	f.exec(`DELETE FROM waybill.events WHERE event_id = 's-4499'`)
	f.requireInOrder("bills")
}

func TestTenantsParkedCountIgnoresAnothersFlood(t *testing.T) {
	f := setUp(t)
	f.append(draft(billed, "tn-a", "a", "flood"), draft(noted, "tn-b", "a", "b1"), draft(noted, "tn-b", "a", "b2"))
	f.failing(bus.ErrRejected, "flood", "b1")
	f.drain()
	f.exec(`
		INSERT INTO waybill.parked SELECT copy.*
		FROM waybill.parked AS p, generate_series(1, 50000) AS n,
			jsonb_populate_record(p, jsonb_build_object('id', md5(n::text), 'line', NULL, 'message', NULL)) AS copy
		WHERE p.event_id = 'flood'`)
	status, err := f.admin.Status(t.Context(), "tn-b", "tn-b")
	require.NoError(t, err)
	assert.EqualValues(t, 2, status.Parked)
	assert.False(t, status.Approximate)
	assert.True(t, f.status().Approximate)
}

func TestBadRequestsAreInvalid(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	_, statusErr := f.admin.Status(ctx, "ops", "tn\x00")
	_, publicationErr := f.admin.Publication(ctx, "ops", "", "")
	_, republishErr := f.admin.Republish(ctx, ops, outbox.RepublishRequest{Topic: "\n"})
	_, windowErr := f.admin.Prune(ctx, ops, outbox.PruneRequest{OlderThan: -1})
	_, reasonErr := f.admin.Prune(ctx, deadletter.Decision{Actor: "ops"}, outbox.PruneRequest{})
	for i, err := range []error{statusErr, publicationErr, republishErr, windowErr, reasonErr, firstError(f.admin.Publications(ctx, "ops", envelope.Key{}))} {
		assert.ErrorIs(t, err, deadletter.ErrInvalid, "call %d", i)
	}
}
