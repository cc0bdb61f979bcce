package recovery_test

import (
	"context"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/integration/rig"
	"github.com/parcelflow/waybill/internal/integration/servers"
	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/internal/retry"
	"github.com/parcelflow/waybill/outbox"
)

// unconfirmedLog notes when a relay logs that it found the standby behind.
type unconfirmedLog struct{ seen atomic.Bool }

func (l *unconfirmedLog) Write(line []byte) (int, error) {
	if strings.Contains(string(line), pg.ErrUnconfirmed.Error()) {
		l.seen.Store(true)
	}
	return len(line), nil
}

func (p *pair) runRelay(publisher bus.Publisher, log *unconfirmedLog) {
	relay, err := outbox.NewRelay(p.Pool, publisher, outbox.RelayConfig{Logger: slog.New(slog.NewTextHandler(log, nil))})
	require.NoError(p.t, err)
	pgtest.Go(p.t, relay.Run)
}

// cancelCommits ends every wait for the standby, as a timeout does. Each such
// commit reports success, and is visible.
func (p *pair) cancelCommits() (stop func()) {
	return pgtest.Go(p.t, func(ctx context.Context) (err error) {
		for err == nil && retry.Sleep(ctx, 10*time.Millisecond) {
			_, err = p.Pool.Exec(context.WithoutCancel(ctx), `SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'`)
		}
		return err
	})
}

func TestRelayPublishesNoCommitThatTheStandbyLacks(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		then func(*pair)
		want []string
	}{
		"the standby comes back": {func(p *pair) { require.NoError(p.t, p.standby.Start(p.t.Context())) }, []string{"a1", "a2", "a3"}},
		"it is promoted":         {(*pair).failOver, []string{"a1", "a3"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			producer, consumer, broker := newPairWith(t, servers.Synchronous), rig.New(t, pgtest.Database(t)), membus.New()
			consumer.RunConsumer(broker, inbox.Config{})
			log := &unconfirmedLog{}
			producer.runRelay(broker, log)
			producer.Append("a1")
			consumer.AwaitEffects("a1")

			require.NoError(t, producer.standby.Stop())
			stop := producer.cancelCommits()
			producer.Append("a2")
			pgtest.Eventually(t, func() bool { return log.seen.Load() || len(broker.Messages(rig.Topic)) > 1 })
			stop()
			assert.Len(t, broker.Messages(rig.Topic), 1)

			c.then(producer)
			producer.Append("a3")
			consumer.AwaitEffects(c.want...)
			consumer.AwaitLetters()
		})
	}
}

func TestRelayWaitsForAStandbyThatHasOnlyJustBecomeSynchronous(t *testing.T) {
	t.Parallel()
	producer, broker, log := newPair(t), membus.New(), &unconfirmedLog{}
	producer.cancelCommits()
	producer.runRelay(broker, log)
	producer.Append("a1")
	pgtest.Eventually(t, func() bool { return len(broker.Messages(rig.Topic)) == 1 })

	pgtest.Exec(t, producer.Pool, `ALTER SYSTEM SET synchronous_standby_names = 'absent'`)
	pgtest.Exec(t, producer.Pool, `SELECT pg_reload_conf()`)
	pgtest.Eventually(t, func() bool {
		return pg.CommitOnStandby(t.Context(), producer.Pool, `SELECT waybill.touch_wal()`) != nil
	})
	producer.Append("a2")
	pgtest.Eventually(t, func() bool { return log.seen.Load() || len(broker.Messages(rig.Topic)) > 1 })
	assert.Len(t, broker.Messages(rig.Topic), 1)
}

func TestWithNoBrokerAConsumerGetsNoCommitThatTheStandbyLacks(t *testing.T) {
	t.Parallel()
	producer, service, log := newPairWith(t, servers.Synchronous), rig.New(t, pgtest.Database(t)), &unconfirmedLog{}
	consumer := service.NewConsumer(inbox.Config{})
	inbox.Handle(consumer, rig.Noted, rig.Record)
	direct := inbox.NewDirect(consumer)
	producer.runRelay(direct, log)
	pgtest.Go(t, func(ctx context.Context) error { return consumer.Run(ctx, direct) })
	producer.Append("a1")
	service.AwaitEffects("a1")

	require.NoError(t, producer.standby.Stop())
	stop := producer.cancelCommits()
	producer.Append("a2")
	pgtest.Eventually(t, func() bool {
		return log.seen.Load() || pgtest.Value[int](t, service.Pool, `SELECT count(*) FROM effects`) > 1
	})
	stop()
	producer.failOver()
	producer.Append("a3")
	service.AwaitEffects("a1", "a3")
	service.AwaitLetters()
}
