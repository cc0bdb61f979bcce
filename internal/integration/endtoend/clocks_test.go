package endtoend_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/integration/rig"
	"github.com/parcelflow/waybill/internal/pgtest"
)

var (
	errLater = inbox.RetryAfter(errors.New("not yet"), 5*time.Minute)
	// Shorter than the clocks and the zones are apart.
	briefRetention = inbox.Retention{Receipts: 5 * time.Minute, ReplayWindow: time.Minute, ClosedLetters: 5 * time.Minute}
)

// TestMain puts the process at UTC−8.
func TestF58_ConsumerKeepsTimeWithADatabaseAtUTCPlus14(t *testing.T) {
	t.Parallel()
	s := rig.New(t, pgtest.Database(t), func(c *pgxpool.Config) { c.ConnConfig.RuntimeParams["timezone"] = "Pacific/Kiritimati" })
	broker, first := membus.New(), rig.Note("a1", "")
	first.OccurredAt = time.Date(2024, 2, 29, 23, 30, 0, 0, time.Local)
	require.NoError(t, s.Store(first, rig.Note("b1", ""), rig.Note("c1", "")))
	s.Publish(broker)

	var failed atomic.Bool
	consumer := s.NewConsumer(inbox.Config{Retention: briefRetention})
	inbox.Handle(consumer, rig.Noted, func(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[string]) error {
		switch {
		case e.EventID == "b1" && !failed.Swap(true):
			return inbox.RetryAfter(errors.New("soon"), 50*time.Millisecond)
		case e.EventID == "c1":
			return errLater
		}
		return rig.Record(ctx, tx, e)
	})
	pgtest.Go(t, func(ctx context.Context) error { return consumer.Run(ctx, broker) })
	s.AwaitEffects("a1", "b1")
	s.AwaitLetters("c1 HANDLER_FAILED")
	assert.True(t, pgtest.Value[bool](t, s.Pool, `SELECT occurred_at = '2024-03-01 07:30Z' FROM effects WHERE event_id = 'a1'`))
	assert.True(t, pgtest.Value[bool](t, s.Pool, `
		SELECT attempts = 1 AND due_at - parked_at BETWEEN '4 minutes' AND '6 minutes' FROM waybill.parked WHERE event_id = 'c1'`))

	pgtest.Exec(t, s.Pool, `
		UPDATE waybill.receipts SET applied_at = applied_at - interval '6 minutes', appended_at = appended_at - interval '6 minutes'
		WHERE event_id = 'a1'`)
	_, err := s.Inbox.Prune(t.Context(), rig.Operator, inbox.PruneRequest{})
	require.NoError(t, err)
	assert.Equal(t, []string{"b1"}, pgtest.Column[string](t, s.Pool, `SELECT event_id FROM waybill.receipts`))
}

func TestF60_ReplicaWhoseClockIsAheadDoesNothingEarly(t *testing.T) {
	t.Parallel()
	dsn, broker := pgtest.Database(t), membus.New()
	s := rig.New(t, dsn)
	s.Append("a1", "b1", "c1", "d1")
	s.Publish(broker)
	config := inbox.Config{Retention: briefRetention, HandlerTimeout: 2 * time.Minute}

	// A replica with a true clock leaves a receipt, a retry, and the lease of a running handler.
	honest, release := s.NewConsumer(config), make(chan struct{})
	inbox.HandleExternal(honest, rig.Noted, func(_ context.Context, _ string, e envelope.DomainEvent[string]) error {
		switch e.EventID {
		case "b1":
			return errLater
		case "c1":
			<-release
		}
		return nil
	})
	messages := broker.Messages(rig.Topic)
	_, err := honest.Apply(t.Context(), messages[:2]...)
	require.NoError(t, err)
	pgtest.Go(t, func(ctx context.Context) error {
		_, err := honest.Apply(context.WithoutCancel(ctx), messages[2])
		return err
	})
	defer close(release)
	const running = `SELECT (holder, expires_at)::text FROM waybill.runs`
	pgtest.Eventually(t, func() bool { return len(pgtest.Column[string](t, s.Pool, running)) == 1 })
	lease := pgtest.Column[string](t, s.Pool, running)

	// In a bubble, time.Now is the bubble's own, and the database's is not.
	ahead := time.Now().Add(10 * time.Minute)
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(time.Until(ahead))
		hasty := rig.Open(t, dsn).NewConsumer(config)
		inbox.Handle(hasty, rig.Noted, rig.Record)
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second) // several polls, and a pass of retention
		defer cancel()
		require.NoError(t, hasty.Run(ctx, nil))
		_, err := hasty.Apply(t.Context(), messages...)
		require.NoError(t, err)
	})
	s.AwaitEffects("d1")
	s.AwaitLetters("b1 HANDLER_FAILED")
	assert.Equal(t, lease, pgtest.Column[string](t, s.Pool, running))
	assert.Equal(t, []string{"a1", "d1"}, pgtest.Column[string](t, s.Pool, `SELECT event_id FROM waybill.receipts ORDER BY 1`))
}
