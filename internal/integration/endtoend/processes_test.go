// Package endtoend_test has the fault scenarios that take a producer, a broker and a consumer, or several processes.
package endtoend_test

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/parcelflow/waybill/adapters/kafka"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/devserver/devkafka"
	"github.com/parcelflow/waybill/internal/integration/rig"
	"github.com/parcelflow/waybill/internal/kafkatest"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/internal/retry"
	"github.com/parcelflow/waybill/outbox"
)

const roleVariable = "WAYBILL_ENDTOEND_ROLE"

func TestMain(m *testing.M) {
	time.Local = time.FixedZone("UTC-8", -8*60*60)
	if role := os.Getenv(roleVariable); role != "" {
		if err := play(role, os.Args[1], os.Args[2:]); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	pgtest.Main(m)
}

// play is the whole of a child process. The end of its input starts a migrator, and stops a consumer.
func play(role, dsn string, brokers []string) error {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, dsn)
	if err != nil {
		return err
	}
	defer pool.Close()
	if err := pool.Ping(ctx); err != nil {
		return err
	}
	inputEnded, end := context.WithCancel(ctx)
	defer end()
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		end()
	}()
	switch role {
	case "outbox":
		<-inputEnded.Done()
		return outbox.Migrate(ctx, pool, outbox.DefaultSchema)
	case "inbox":
		<-inputEnded.Done()
		return inbox.Migrate(ctx, pool, inbox.DefaultSchema)
	}
	slog.SetLogLoggerLevel(slog.LevelError)
	broker, err := kafka.New(kafka.Config{Brokers: brokers, SessionTimeout: 2 * time.Second})
	if err != nil {
		return err
	}
	defer broker.Close()
	consumer, err := inbox.NewConsumer(pool, inbox.Config{Name: rig.Consumer})
	if err != nil {
		return err
	}
	inbox.Handle(consumer, rig.Noted, rig.Record)
	return consumer.Run(inputEnded, broker)
}

type process struct {
	*exec.Cmd
	input io.Closer
}

func start(t *testing.T, role string, args ...string) process {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), os.Args[0], args...)
	cmd.Env, cmd.Stderr = append(os.Environ(), roleVariable+"="+role), t.Output()
	input, err := cmd.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // the test's context has killed it, or the test has waited
	return process{cmd, input}
}

func TestF54_OutboxesAndInboxesMigrateFromSixteenProcessesAtOnce(t *testing.T) {
	t.Parallel()
	dsn := pgtest.Database(t)
	pool := pgtest.Connect(t, dsn, func(c *pgxpool.Config) { c.MaxConns = 1 })
	var processes []process
	for range 8 {
		processes = append(processes, start(t, "outbox", dsn), start(t, "inbox", dsn))
	}
	pgtest.Eventually(t, func() bool {
		return pgtest.Value[int](t, pool, `
			SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND backend_type = 'client backend'`) > len(processes)
	})
	for _, p := range processes {
		require.NoError(t, p.input.Close())
	}
	for _, p := range processes {
		assert.NoError(t, p.Wait())
	}
	const steps = `SELECT component || ' ' || version FROM waybill.migrations ORDER BY 1`
	assert.Equal(t, pgtest.Column[string](t, rig.New(t, pgtest.Database(t)).Pool, steps), pgtest.Column[string](t, pool, steps))
}

func TestF39_MembersAreKilledUnderLoadAndEffectsHappenOnceInOrder(t *testing.T) {
	t.Parallel()
	cluster, err := devkafka.Start(devkafka.Config{Topics: []string{rig.Topic}}, kfake.GroupMinSessionTimeout(time.Second))
	require.NoError(t, err)
	t.Cleanup(cluster.Close)
	dsn, brokers := pgtest.Database(t), cluster.ListenAddrs()
	producer, consumer := rig.New(t, pgtest.Database(t)), rig.New(t, dsn)
	stopRelay := producer.RunRelay(kafkatest.Connect(t, kafka.Config{Brokers: brokers}))
	stopWriting := pgtest.Go(t, func(ctx context.Context) (err error) {
		for n := 0; err == nil && retry.Sleep(ctx, 5*time.Millisecond); n++ {
			err = producer.Store(rig.Note(fmt.Sprintf("%c%d", 'a'+n%26, n), ""))
		}
		return err
	})

	join := func() process { return start(t, "consumer", append([]string{dsn}, brokers...)...) }
	effects := func() int { return pgtest.Value[int](t, consumer.Pool, `SELECT count(*) FROM effects`) }
	members := []process{join(), join()}
	for range 3 {
		// Past all that was produced at the last kill, so the group has been whole again.
		target := len(producer.Events()) + 50
		pgtest.Eventually(t, func() bool { return effects() >= target })
		require.NoError(t, members[0].Process.Kill())
		members = append(members[1:], join())
	}
	stopWriting()
	consumer.AwaitEffects(producer.Events()...)
	consumer.AwaitLetters()
	stopRelay()

	peer := kafkatest.Peer(t, brokers)
	pgtest.Eventually(t, func() bool {
		request := kmsg.OffsetFetchRequest{Group: rig.Consumer}
		response, err := request.RequestWith(t.Context(), peer)
		require.NoError(t, err)
		var lag int64
		for _, partition := range cluster.PartitionInfos(rig.Topic) {
			lag += partition.HighWatermark
		}
		for _, topic := range response.Topics {
			for _, partition := range topic.Partitions {
				lag -= max(partition.Offset, 0)
			}
		}
		return lag == 0
	})
	consumer.AwaitEffects(producer.Events()...)
}
