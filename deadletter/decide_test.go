package deadletter_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"time"
	"uuid"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/lettertest"
	"github.com/parcelflow/waybill/internal/pgtest"
)

func TestA9_ReplayUnderAuthority(t *testing.T) {
	t.Parallel()
	s, ctx := lettertest.New(t), t.Context()
	s.RunRelay()
	s.RunConsumer()
	failed := s.Append("tn-a", "ord-701", order{Problem: "no depot"})
	behind := s.Append("tn-a", "ord-701", order{})
	control := s.Append("tn-b", "ord-901", order{})
	id := s.LetterID(failed)
	s.LetterID(behind)
	s.AwaitCount(1, "effects")

	require.ErrorIs(t, errorOf(s.Registry.Replay(ctx, by(bob), id)), deadletter.ErrDenied)
	assert.Zero(t, s.Count("parked WHERE request IS NOT NULL"))

	first := must(s.Registry.Replay(ctx, by(alice), id))(t)
	assert.Equal(t, "quarantined", await(t, s, first).Outcome, "a replay is one more attempt")
	s.Fixed.Store(true)
	second := must(s.Registry.Replay(ctx, by(alice), id))(t)
	assert.Equal(t, "applied", await(t, s, second).Outcome)
	assert.NotEqual(t, first.ReplayID, second.ReplayID)

	s.AwaitCount(3, "effects")
	assert.Equal(t, []string{control, failed, behind}, s.Effects())
	e := evidence(t, s, id)
	assert.Equal(t, []string{
		"bob replay denied",
		"alice replay requested", "fulfillment-v1 outcome quarantined",
		"alice replay requested", "fulfillment-v1 outcome applied",
	}, story(e.Trail))
	request := e.Trail[3]
	assert.Equal(t, []string{"reason of alice", "tn-a", failed, second.ReplayID, e.Digest},
		[]string{request.Reason, request.Tenant, request.Subject, request.ReplayID, request.Digest})
}

func TestRefusalsRevealNothing(t *testing.T) {
	t.Parallel()
	s, ctx := lettertest.New(t), t.Context()
	theirs := s.Quarantine("tn-a", "ord-701")
	s.DeliverMessages(bus.Message{Topic: "orders", Body: []byte("junk")})
	ownerless := s.LetterID("")

	for _, id := range []string{theirs, ownerless, uuid.New().String(), "no\x00uuid"} {
		for _, err := range []error{
			errorOf(s.Registry.Evidence(ctx, bob, id)),
			errorOf(s.Registry.Replay(ctx, by(bob), id)),
			errorOf(s.Registry.Waive(ctx, deadletter.Decision{Actor: bob}, id)),
			errorOf(s.Registry.Repair(ctx, by(bob), id, deadletter.Repair{})),
			errorOf(s.Registry.Await(ctx, bob, deadletter.Ticket{LetterID: id, ReplayID: id})),
		} {
			assert.Same(t, deadletter.ErrDenied, err, id)
		}
	}
	assert.Equal(t, 12, s.Count("audit WHERE actor = 'bob' AND outcome = 'denied'"))
	assert.Empty(t, must(s.Registry.Trail(ctx, bob, "tn-b", deadletter.Page{}))(t).Entries)

	// Nor does Alice learn who looks after another tenant, or what they wrote.
	entries := must(s.Registry.Trail(ctx, alice, "tn-a", deadletter.Page{}))(t).Entries
	entries = append(entries, must(s.Registry.Evidence(ctx, alice, theirs))(t).Trail...)
	require.Len(t, entries, 6)
	for _, entry := range entries {
		assert.Equal(t, "(withheld)", entry.Actor+entry.Reason+entry.Subject+entry.DatabaseRole)
	}

	assert.ErrorIs(t, errorOf(s.Registry.Evidence(ctx, operator, uuid.New().String())), deadletter.ErrNotFound)
	assert.ErrorIs(t, errorOf(s.Registry.Replay(ctx, by(operator), "nonsense")), deadletter.ErrNotFound)
	assert.Equal(t, deadletter.Malformed, evidence(t, s, strings.ToUpper(ownerless)).Cause)
}

func TestEveryCallNeedsAuthority(t *testing.T) {
	t.Parallel()
	s, ctx := lettertest.New(t), t.Context()
	id := s.Quarantine("tn-a", "ord-701")
	unguarded := must(deadletter.NewRegistry(s.Pool, deadletter.Config{Schema: s.Schema}))(t)
	reads := func(r *deadletter.Registry, actor, tenant string) []error {
		return []error{
			errorOf(r.List(ctx, actor, deadletter.Filter{Tenant: tenant}, deadletter.Page{})),
			errorOf(r.Summary(ctx, actor, tenant)),
			errorOf(r.Trail(ctx, actor, tenant, deadletter.Page{})),
		}
	}
	decisions := func(r *deadletter.Registry, actor string) []error {
		filter := deadletter.Filter{Tenant: "tn-a"}
		return []error{
			errorOf(r.Replay(ctx, by(actor), id)),
			errorOf(r.Waive(ctx, by(actor), id)),
			errorOf(r.Repair(ctx, by(actor), id, deadletter.Repair{Version: 2})),
			errorOf(r.ReplayAll(ctx, by(actor), filter, deadletter.BulkOptions{DryRun: true})),
			errorOf(r.WaiveAll(ctx, by(actor), filter, deadletter.BulkOptions{})),
			errorOf(r.Erase(ctx, by(actor), deadletter.Erasure{Tenant: "tn-a"})),
		}
	}
	for name, errs := range map[string][]error{
		"no authorizer":  append(reads(unguarded, operator, "tn-a"), decisions(unguarded, operator)...),
		"no actor":       append(reads(s.Registry, "", "tn-a"), decisions(s.Registry, "")...),
		"another tenant": append(reads(s.Registry, bob, "tn-a"), decisions(s.Registry, bob)...),
		"all tenants":    append(reads(s.Registry, alice, ""), reads(s.Registry, alice, deadletter.AllTenants)...),
		"only a reader":  decisions(s.Registry, lettertest.Reader),
	} {
		for i, err := range errs {
			assert.ErrorIs(t, err, deadletter.ErrDenied, "%s, call %d", name, i)
		}
	}
	assert.Equal(t, 24, s.Count("audit WHERE outcome = 'denied'"))
	assert.Equal(t, 1, s.Count("parked WHERE revision = 1"))
}

func TestRespondersAtOnceCauseOneOutcome(t *testing.T) {
	t.Parallel()
	s := lettertest.New(t)
	id := s.Quarantine("tn-a", "ord-701")
	s.Fixed.Store(true)
	s.RunConsumer()

	errs := make([]error, 8)
	var responders sync.WaitGroup
	for i := range errs {
		decide := s.Registry.Replay
		if i%2 == 1 {
			decide = s.Registry.Waive
		}
		responders.Go(func() { _, errs[i] = decide(t.Context(), by(alice), id) })
	}
	responders.Wait()
	conflicts := 0
	for _, err := range errs {
		if _, conflict := errors.AsType[*deadletter.ConflictError](err); conflict {
			conflicts++
		} else {
			assert.NoError(t, err)
		}
	}
	assert.Equal(t, 7, conflicts)
	s.AwaitCount(1, "audit WHERE action = 'outcome'")
	assert.Equal(t, 7, s.Count("audit WHERE outcome = 'conflict'"))
	assert.Equal(t, s.Count("audit WHERE action = 'replay' AND outcome = 'requested'"), s.Count("effects"))
}

func TestRunningLetterTakesNoDecisionUntilItsTimeIsUp(t *testing.T) {
	t.Parallel()
	s, ctx := lettertest.New(t), t.Context()
	id := s.Quarantine("tn-a", "ord-701")
	runUntil := func(offset string) {
		pgtest.Exec(t, s.Pool, `UPDATE `+s.Schema+`.parked SET state = 'retrying', cause = 'RUNNING', due_at = now() + $1::interval`, offset)
	}
	runUntil("1 hour")
	assert.ErrorContains(t, errorOf(s.Registry.Waive(ctx, by(alice), id)), "being handled right now")
	runUntil("-1 hour")
	ticket := must(s.Registry.Waive(ctx, by(alice), id))(t)

	impatient, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
	defer cancel()
	assert.ErrorIs(t, errorOf(s.Registry.Await(impatient, alice, ticket)), context.DeadlineExceeded, "no owner runs")
}

func TestWaiveFreesTheStreamAndIsRemembered(t *testing.T) {
	t.Parallel()
	s, ctx := lettertest.New(t), t.Context()
	first := s.Event("tn-a", "ord-701", 1, order{Problem: "no depot"})
	s.Deliver(first, s.Event("tn-a", "ord-701", 2, order{}))
	id := s.LetterID(first.EventID)
	s.RunConsumer()

	assert.ErrorIs(t, errorOf(s.Registry.Waive(ctx, deadletter.Decision{Actor: alice, Reason: " "}, id)), deadletter.ErrInvalid)
	assert.Equal(t, "waived", await(t, s, must(s.Registry.Waive(ctx, by(alice), id))(t)).Outcome)
	s.AwaitCount(1, "effects")
	s.Fixed.Store(true)
	s.Deliver(first)
	assert.Equal(t, []string{"ord-701.2"}, s.Effects())
	assert.ErrorContains(t, errorOf(s.Registry.Replay(ctx, by(alice), id)), "already waived")
}

func TestRepair(t *testing.T) {
	t.Parallel()
	s, ctx := lettertest.New(t), t.Context()
	broken := s.Event("tn-a", "ord-701", 1, order{})
	broken.Data, broken.EventVersion = []byte(`{"note":`), 7
	s.Deliver(broken)
	id := s.LetterID(broken.EventID)
	s.RunConsumer()

	for _, repair := range []deadletter.Repair{
		{}, {Version: -1}, {Body: []byte{}}, {Headers: map[string]string{"": "x"}}, {Body: make([]byte, envelope.DefaultMaxBytes+1)},
	} {
		assert.ErrorIs(t, errorOf(s.Registry.Repair(ctx, by(alice), id, repair)), deadletter.ErrInvalid)
	}

	repair := deadletter.Repair{Body: []byte(`{"note":"mended"}`), Version: 1, Headers: map[string]string{"ce_tenantid": "tn-b"}}
	assert.Equal(t, "quarantined", await(t, s, must(s.Registry.Repair(ctx, by(alice), id, repair))(t)).Outcome)
	assert.Empty(t, s.Effects(), "a repair cannot move an event to another tenant")

	repair.Headers = nil
	outcome := await(t, s, must(s.Registry.Repair(ctx, by(alice), id, repair))(t))
	mended := s.Event("tn-a", "ord-701", 1, order{Note: "mended"})
	assert.Equal(t, []string{"applied", broken.Digest().String(), mended.Digest().String()},
		[]string{outcome.Outcome, outcome.Digest, outcome.RepairedDigest})
	e := evidence(t, s, id)
	assert.Equal(t, broken.Data, e.Message.Body)
	assert.Equal(t, repair.Body, e.Repair.Body)

	s.Deliver(broken)
	assert.Equal(t, 1, s.Count("effects WHERE note = 'mended'"))
	assert.Zero(t, s.Count("parked WHERE closed_at IS NULL"), "the original is a duplicate")
}

func TestRelayLetterIsReplayed(t *testing.T) {
	t.Parallel()
	s := lettertest.New(t)
	s.Bus.SetFaults(membus.Faults{MaxMessageBytes: 2000})
	large := s.Append("tn-a", "ord-701", order{Note: strings.Repeat("x", 3000)})
	behind := s.Append("tn-a", "ord-701", order{})
	s.RunRelay()
	s.RunConsumer()
	s.LetterID(behind)
	e := evidence(t, s, s.LetterID(large))
	assert.Equal(t, deadletter.RelayOwner, e.Owner)
	assert.Equal(t, deadletter.PublishRejected, e.Cause)
	assert.Equal(t, []string{behind}, eventIDs(e.Behind))

	s.Bus.SetFaults(membus.Faults{})
	assert.Equal(t, "published", await(t, s, must(s.Registry.Replay(t.Context(), by(alice), e.ID))(t)).Outcome)
	s.AwaitCount(2, "effects")
	assert.Equal(t, []string{large, behind}, s.Effects())
}

func TestF30_RegistryInEveryQueryMode(t *testing.T) {
	t.Parallel()
	for _, mode := range pgtest.QueryModes(t) {
		t.Run(mode.String(), func(t *testing.T) {
			t.Parallel()
			s, ctx := lettertest.New(t, func(c *pgxpool.Config) { c.ConnConfig.DefaultQueryExecMode = mode }), t.Context()
			const tenant = `t'"{a},\ @id $1`
			id := s.Quarantine(tenant, "ord-1")
			s.Quarantine(tenant, "ord-2")
			s.Append(tenant, "ord-3", order{})
			filter := deadletter.Filter{Tenant: tenant, States: deadletter.OpenStates(), Since: time.Now().Add(-time.Hour)}

			first := must(s.Registry.List(ctx, operator, filter, deadletter.Page{Limit: 1}))(t)
			second := must(s.Registry.List(ctx, operator, filter, deadletter.Page{After: first.Next}))(t)
			assert.Equal(t, []string{"ord-2.1", "ord-1.1"}, eventIDs(append(first.Letters, second.Letters...)))
			assert.EqualValues(t, 2, must(s.Registry.Summary(ctx, operator, tenant))(t).Quarantined)

			repair := deadletter.Repair{Body: []byte("\x00\xff'\\"), Version: 2, Headers: map[string]string{"a\x00": "\xff"}}
			ticket := must(s.Registry.Repair(ctx, by(operator), id, repair))(t)
			e := evidence(t, s, id)
			assert.Equal(t, &repair, e.Repair)
			assert.Len(t, e.History, 1)
			assert.EqualValues(t, 1, must(s.Registry.ReplayAll(ctx, by(operator), filter, deadletter.BulkOptions{}))(t).Requested)
			for _, dryRun := range []bool{true, false} {
				erased := must(s.Registry.Erase(ctx, by(operator), deadletter.Erasure{Tenant: tenant, DropUnapplied: true, DryRun: dryRun}))(t)
				assert.Equal(t, counts{Letters: 2, Events: 1}, countsOf(erased))
			}
			s.RunConsumer()
			assert.Equal(t, "waived", await(t, s, ticket).Outcome)
			assert.NotEmpty(t, must(s.Registry.Trail(ctx, operator, tenant, deadletter.Page{After: "100"}))(t).Entries)
		})
	}
}

func TestRefusalIsAuditedThoughTheCallerHasGone(t *testing.T) {
	t.Parallel()
	s := lettertest.New(t)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := s.Registry.WaiveAll(ctx, by(bob), deadletter.Filter{Tenant: "tn-a"}, deadletter.BulkOptions{})
	require.ErrorIs(t, err, deadletter.ErrDenied)
	assert.Equal(t, 1, s.Count("audit WHERE actor = 'bob' AND outcome = 'denied'"))
}
