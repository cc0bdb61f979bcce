package grants_test

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/grants"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

// refusals fails the test on a missing privilege, which a background loop would only log.
type refusals struct{ t *testing.T }

func (r refusals) Write(line []byte) (int, error) {
	assert.NotContains(r.t, string(line), "permission denied")
	return len(line), nil
}

type rejecting struct {
	bus.Publisher
	on *atomic.Bool
}

func (r rejecting) Publish(ctx context.Context, messages []bus.Message) []bus.Result {
	if !r.on.Load() {
		return r.Publisher.Publish(ctx, messages)
	}
	results := make([]bus.Result, len(messages))
	for i := range results {
		results[i].Err = bus.ErrRejected
	}
	return results
}

func TestEverythingRunsOnTheseGrants(t *testing.T) {
	const out, in = `Their "out.box"`, `their in'box`
	ctx, prefix, shared := t.Context(), pgtest.Schema(t), pgtest.Pool(t)
	ok := func(_ any, err error) { t.Helper(); require.NoError(t, err) }
	for _, role := range grants.Roles {
		pgtest.Exec(t, shared, `CREATE ROLE `+prefix+role.Name+` LOGIN PASSWORD 'secret'`)
		t.Cleanup(func() { ok(shared.Exec(context.Background(), `DROP ROLE `+prefix+role.Name)) })
	}
	dsn := pgtest.Database(t)
	owner := pgtest.Connect(t, dsn)
	require.NoError(t, errors.Join(outbox.Migrate(ctx, owner, out), inbox.Migrate(ctx, owner, in)))
	as := func(role grants.Role, schema string) *pgxpool.Pool {
		pgtest.Exec(t, owner, role.SQL(schema, prefix+role.Name))
		return pgtest.Connect(t, dsn, func(c *pgxpool.Config) { c.ConnConfig.User, c.ConnConfig.Password = prefix+role.Name, "secret" })
	}
	names := strings.NewReplacer("out.", pgx.Identifier{out}.Sanitize()+".", "in.", pgx.Identifier{in}.Sanitize()+".")
	await := func(want int, rows string) {
		t.Helper()
		pgtest.Eventually(t, func() bool {
			return t.Failed() || pgtest.Value[int](t, owner, `SELECT count(*) FROM `+names.Replace(rows)) == want
		}, rows)
	}
	logger := slog.New(slog.NewTextHandler(refusals{t}, nil))
	producer, relayPool, consumerPool := as(grants.Producer, out), as(grants.Relay, out), as(grants.Consumer, in)
	require.NoError(t, errors.Join(outbox.Migrate(ctx, producer, out), outbox.Migrate(ctx, relayPool, out), inbox.Migrate(ctx, consumerPool, in)))

	var failing, rejected atomic.Bool
	counted := envelope.Define[int]("counts", "Counted", 1)
	consumer, err := inbox.NewConsumer(consumerPool, inbox.Config{Name: "c", Schema: in, Logger: logger})
	require.NoError(t, err)
	inbox.Handle(consumer, counted, func(context.Context, pgx.Tx, envelope.DomainEvent[int]) error {
		if failing.Load() {
			return inbox.Permanent(errors.New("no"))
		}
		return nil
	})
	relay, err := outbox.NewRelay(relayPool, rejecting{inbox.NewDirect(consumer), &rejected}, outbox.RelayConfig{Schema: out, Logger: logger})
	require.NoError(t, err)
	writer, err := outbox.NewWriter(outbox.WriterConfig{Source: "s", Schema: out})
	require.NoError(t, err)
	key := envelope.Key{Tenant: "a", Aggregate: "x"}
	flow := func(drafts ...envelope.Draft) {
		t.Helper()
		require.NoError(t, pgx.BeginFunc(ctx, producer, func(tx pgx.Tx) error { _, err := writer.Append(ctx, tx, drafts...); return err }))
		require.NoError(t, relay.Drain(ctx))
		require.NoError(t, consumer.Drain(ctx))
	}

	allow := func(context.Context, string, deadletter.Action, string) bool { return true }
	decision := deadletter.Decision{Actor: "alice", Reason: "a test"}
	outPool, outConfig := as(grants.OutboxOperator, out), deadletter.Config{Schema: out, Authorizer: allow}
	inPool, inConfig := as(grants.InboxOperator, in), deadletter.Config{Schema: in, Authorizer: allow}
	outAdmin, err1 := outbox.NewAdmin(outPool, outConfig)
	inAdmin, err2 := inbox.NewAdmin(inPool, inConfig)
	outLetters, err3 := deadletter.NewRegistry(outPool, outConfig)
	inLetters, err4 := deadletter.NewRegistry(inPool, inConfig)
	require.NoError(t, errors.Join(err1, err2, err3, err4))

	flow(counted.New(key, 1), counted.New(key, 2))
	for fault, registry := range map[*atomic.Bool]*deadletter.Registry{&rejected: outLetters, &failing: inLetters} {
		for _, decide := range []func(context.Context, deadletter.Decision, string) (deadletter.Ticket, error){registry.Replay, registry.Waive} {
			fault.Store(true)
			flow(counted.New(key, 3))
			fault.Store(false)
			listing, err := registry.List(ctx, "alice", deadletter.Filter{Tenant: "a", States: []deadletter.State{deadletter.Quarantined}}, deadletter.Page{})
			require.NoError(t, err)
			require.Len(t, listing.Letters, 1)
			ok(registry.Evidence(ctx, "alice", listing.Letters[0].ID))
			ok(decide(ctx, decision, listing.Letters[0].ID))
			flow()
		}
		ok(registry.Summary(ctx, "alice", "a"))
		ok(registry.Trail(ctx, "alice", "a", deadletter.Page{}))
	}
	await(4, `in.receipts WHERE result = 'applied'`)

	require.NoError(t, inAdmin.Pause(ctx, decision, "c", "a"))
	flow(counted.New(key, 7))
	require.NoError(t, inAdmin.Resume(ctx, decision, "c", "a"))
	ok(outAdmin.Republish(ctx, decision, outbox.RepublishRequest{Tenant: "a"}))
	flow(envelope.CloseStream("counts", key))
	await(1, `in.positions WHERE last_sequence = 8`)
	await(1, `out.republishes WHERE finished_at IS NOT NULL`)
	require.NoError(t, inAdmin.Move(ctx, decision, "c", envelope.Stream{Source: "s", Topic: "counts", Tenant: "b", Aggregate: "y"}, 5))
	ok(outAdmin.Status(ctx, "alice", ""))
	ok(inAdmin.Status(ctx, "alice", ""))
	for _, err := range outAdmin.Streams(ctx, "alice", "") {
		require.NoError(t, err)
	}
	ok(outLetters.Erase(ctx, decision, deadletter.Erasure{Tenant: "a"}))
	ok(inLetters.Erase(ctx, decision, deadletter.Erasure{Tenant: "a"}))
	await(0, `out.events WHERE NOT erased`)

	age := func() {
		pgtest.Exec(t, owner, names.Replace(`
			UPDATE out.publications SET recorded_at = '2001-01-01'; UPDATE out.republishes SET finished_at = '2001-01-01';
			UPDATE out.parked SET closed_at = '2001-01-01'; UPDATE in.parked SET closed_at = '2001-01-01';
			UPDATE in.receipts SET applied_at = '2001-01-01', appended_at = '2001-01-01';
			UPDATE in.positions SET closed_at = '2001-01-01' WHERE closed_at IS NOT NULL`))
	}
	age()
	ok(outAdmin.Prune(ctx, decision, outbox.PruneRequest{OlderThan: time.Hour}))
	ok(inAdmin.Prune(ctx, decision, inbox.PruneRequest{}))
	await(0, `out.events`)
	await(0, `in.receipts`)

	// Running processes prune by themselves.
	flow(counted.New(envelope.Key{Tenant: "c", Aggregate: "z"}, 1))
	age()
	stopRelay := pgtest.Go(t, relay.Run)
	stopConsumer := pgtest.Go(t, func(ctx context.Context) error { return consumer.Run(ctx, nil) })
	await(0, `out.events`)
	await(0, `in.receipts`)
	stopRelay()
	stopConsumer()
	require.NoError(t, inAdmin.Drop(ctx, decision, "c"))
	await(0, `in.consumers`)
}
