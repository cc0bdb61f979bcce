package recovery_test

import (
	"context"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/integration/rig"
	"github.com/parcelflow/waybill/internal/integration/servers"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/internal/retry"
)

// A commit whose wait for the standby is cut short shows on the primary, and is lost with it. The consumer finds its
// own receipt or letter when it tries again, and must not take that for a reason to acknowledge.
func TestConsumerAcknowledgesNothingThatTheStandbyLacks(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		// interrupt ends a commit's wait: with the session, as the consumer's own timeout does, or with only a warning.
		interrupt   string
		unsequenced bool
		poison      bool
		// hangs keeps the handler from ending until the failover, so that the event is set aside.
		hangs bool
	}{
		"an unsequenced event":            {interrupt: "pg_terminate_backend", unsequenced: true},
		"a stream's last event":           {interrupt: "pg_terminate_backend"},
		"a dead letter":                   {interrupt: "pg_terminate_backend", unsequenced: true, poison: true},
		"a commit that ends in a warning": {interrupt: "pg_cancel_backend", unsequenced: true},
		"an event that is set aside":      {interrupt: "pg_cancel_backend", hangs: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			producer, p, broker := rig.New(t, pgtest.Database(t)), newPairWith(t, servers.Synchronous), membus.New()
			consumer := p.NewConsumer(inbox.Config{})
			inbox.Handle(consumer, rig.Noted, func(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[string]) error {
				if c.poison && e.EventID == "b1" {
					return inbox.Permanent(pgx.ErrNoRows)
				}
				for c.hangs && e.EventID == "b1" && p.serving.Load() == p.primary && ctx.Err() == nil {
					retry.Sleep(ctx, 10*time.Millisecond)
				}
				return rig.Record(ctx, tx, e)
			})
			pgtest.Go(t, func(ctx context.Context) error { return consumer.Run(ctx, broker) })
			producer.RunRelay(broker)
			producer.Append("a1")
			p.AwaitEffects("a1")
			p.AwaitOutcomes(broker)

			require.NoError(t, p.standby.Stop())
			draft := rig.Note("b1", "")
			draft.Unsequenced = c.unsequenced
			require.NoError(t, producer.Store(draft))
			// The outcome comes to show on the primary. The consumer then gets many chances to acknowledge it.
			watcher, chances := pgtest.Connect(t, p.primary.DSN()), 0
			pgtest.Eventually(t, func() bool {
				interrupted := pgtest.Column[bool](t, watcher, `SELECT `+c.interrupt+`(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'`)
				if !pgtest.Value[bool](t, watcher, `
					SELECT EXISTS (
						SELECT FROM effects WHERE event_id = 'b1'
						UNION SELECT FROM waybill.parked WHERE state = 'quarantined'
						UNION SELECT FROM waybill.backlog WHERE $1::bool)`, c.hangs) {
					return false
				}
				require.NotZero(t, broker.Lag(rig.Consumer, rig.Topic), "the event was acknowledged")
				chances += min(len(interrupted), 1)
				return chances > 5
			})

			p.failOver()
			p.AwaitOutcomes(broker)
			if c.poison {
				p.AwaitLetters("b1 PERMANENT_FAILURE")
			} else {
				p.AwaitEffects("a1", "b1")
			}
		})
	}
}

// The broker has let go of such an event, so the backlog's row is its only copy.
func TestFailoverThatUndoesAnEffectBringsItsBacklogRowBack(t *testing.T) {
	t.Parallel()
	producer, p, broker := rig.New(t, pgtest.Database(t)), newPairWith(t, servers.Synchronous), membus.New()
	consumer, proceed := p.NewConsumer(inbox.Config{}), make(chan struct{})
	inbox.Handle(consumer, rig.Noted, func(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[string]) error {
		select {
		case <-proceed:
		case <-ctx.Done():
		}
		return rig.Record(ctx, tx, e)
	})
	pgtest.Go(t, func(ctx context.Context) error { return consumer.Run(ctx, broker) })
	producer.Append("a1", "a2")
	producer.Publish(broker)
	pgtest.Eventually(t, func() bool { return broker.Lag(rig.Consumer, rig.Topic) == 0 })

	require.NoError(t, p.standby.Stop())
	stop := p.cancelCommits()
	close(proceed)
	p.AwaitEffects("a1", "a2")
	p.AwaitOutcomes(broker)
	stop()

	p.failOver()
	p.AwaitOutcomes(broker)
	p.AwaitEffects("a1", "a2")
}
