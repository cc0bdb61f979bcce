//go:build linux

// Package limits_test holds relays and consumers to their memory limit. Each runs as a process of its own, whose peak
// is read from /proc. By default, and so in CI, the backlog is 50,000 events, a burst is 30,000, and 10,000 wait
// behind a stuck stream or for a missing topic. The full sizes are five million, 200,000, a million and 100,000:
//
//	go test -C internal/integration ./limits -v -timeout 1h -full
package limits_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/parcelflow/waybill/adapters/kafka"
	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/internal/retry"
	"github.com/parcelflow/waybill/outbox"
)

const (
	jobVariable = "WAYBILL_LIMITS_JOB"
	stuck       = "stuck" // the aggregate whose first event cannot pass
)

var noted = envelope.Define[string]("orders", "Noted", 1)

func TestMain(m *testing.M) {
	if encoded := os.Getenv(jobVariable); encoded != "" {
		if err := work(encoded); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	pgtest.Main(m)
}

// job is what one process does before it exits, on default settings.
type job struct {
	DSN     string
	Brokers []string
	// Consumer makes the process a consumer. Otherwise it is a relay, and passes the whole log.
	Consumer bool
	// Acknowledge is how many messages the consumer acknowledges. It then works off whatever it has set aside.
	Acknowledge int64
	// Stall is how long each handler takes. Such a consumer stops with its last acknowledgement.
	Stall time.Duration
	// Outside makes the handler an external one.
	Outside bool
	// Unpark keeps a relay running until nothing is parked.
	Unpark bool
}

// usage is what a job cost.
type usage struct {
	PeakBytes int64
	Took      time.Duration
}

// self returns a command that runs this binary, and dies with it or at a deadline.
func self(t *testing.T, variable string, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(t.Context(), time.Duration(sized(1, 30))*pgtest.Patience)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, os.Args[0], args...)
	cmd.Env = append(os.Environ(), variable)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

func (j job) run(t *testing.T) (used usage) {
	t.Helper()
	encoded, err := json.Marshal(j)
	require.NoError(t, err)
	cmd := self(t, jobVariable+"="+string(encoded))
	cmd.Stderr = t.Output()
	output, err := cmd.Output()
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(output, &used))
	return used
}

func work(encoded string) error {
	var j job
	if err := json.Unmarshal([]byte(encoded), &j); err != nil {
		return err
	}
	slog.SetLogLoggerLevel(slog.LevelWarn)
	ctx, done := context.WithCancel(context.Background())
	defer done()
	pool, err := pgxpool.New(ctx, j.DSN)
	if err != nil {
		return err
	}
	defer pool.Close()
	broker, err := kafka.New(kafka.Config{Brokers: j.Brokers})
	if err != nil {
		return err
	}
	defer broker.Close()

	began := time.Now()
	if j.Consumer {
		err = j.consume(ctx, pool, broker, done)
	} else {
		err = relay(ctx, pool, broker, j.Unpark, done)
	}
	if err != nil {
		return err
	}
	peak, err := peakResidentBytes()
	return errors.Join(err, json.NewEncoder(os.Stdout).Encode(usage{PeakBytes: peak, Took: time.Since(began)}))
}

func relay(ctx context.Context, pool *pgxpool.Pool, publisher bus.Publisher, unpark bool, done func()) error {
	r, err := outbox.NewRelay(pool, publisher, outbox.RelayConfig{})
	if err != nil {
		return err
	}
	finished := `SELECT waybill.frontier() > (SELECT max(position) FROM waybill.events)`
	if unpark {
		finished += ` AND NOT EXISTS (SELECT FROM waybill.parked_topics())`
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return r.Run(ctx) })
	group.Go(func() error {
		defer done()
		return awaitTrue(ctx, pool, finished)
	})
	return group.Wait()
}

func awaitTrue(ctx context.Context, pool *pgxpool.Pool, sql string) (err error) {
	for holds := false; !holds && err == nil && retry.Sleep(ctx, 50*time.Millisecond); {
		err = pool.QueryRow(ctx, sql).Scan(&holds)
	}
	return err
}

func (j job) consume(ctx context.Context, pool *pgxpool.Pool, broker bus.Subscriber, done func()) error {
	consumer, err := inbox.NewConsumer(pool, inbox.Config{Name: "ledger"})
	if err != nil {
		return err
	}
	const effect = `INSERT INTO effects VALUES ($1::text, $2::int)`
	// A handler that stalls holds on to its event, and gives up when the job is done.
	stall := func(e envelope.DomainEvent[string]) error {
		if j.Stall > 0 && !retry.Sleep(ctx, j.Stall) {
			return inbox.Transient(fmt.Errorf("gave up on %d bytes", len(e.Data)))
		}
		return nil
	}
	if j.Outside {
		inbox.HandleExternal(consumer, noted, func(ctx context.Context, _ string, e envelope.DomainEvent[string]) error {
			if err := stall(e); err != nil {
				return err
			}
			_, err := pool.Exec(ctx, effect, e.EventID, len(e.Data))
			return err
		})
	} else {
		inbox.HandleQueued(consumer, noted, func(_ context.Context, b *pgx.Batch, e envelope.DomainEvent[string]) error {
			if e.AggregateID == stuck {
				return inbox.Permanent(errors.New("this stream is stuck"))
			}
			b.Queue(effect, e.EventID, len(e.Data))
			return stall(e)
		})
	}

	acknowledged, allAcknowledged := context.WithCancel(ctx)
	defer allAcknowledged()
	group, running := errgroup.WithContext(ctx)
	group.Go(func() error {
		defer done()
		return consumer.Run(running, &countdown{Subscriber: broker, messages: j.Acknowledge, done: allAcknowledged})
	})
	group.Go(func() error {
		defer done()
		if j.Acknowledge > 0 {
			<-acknowledged.Done()
		}
		if j.Stall > 0 {
			return nil
		}
		return awaitTrue(running, pool, `
			SELECT NOT EXISTS (SELECT FROM waybill.backlog) AND NOT EXISTS (SELECT FROM waybill.parked WHERE owner = 'ledger' AND due_at IS NOT NULL)`)
	})
	return group.Wait()
}

// countdown calls done once it has acknowledged so many messages.
type countdown struct {
	bus.Subscriber
	messages int64
	done     func()
}

func (c *countdown) Subscribe(ctx context.Context, sub bus.Subscription, handle func(context.Context, []bus.Message) error) error {
	var acknowledged atomic.Int64
	return c.Subscriber.Subscribe(ctx, sub, func(ctx context.Context, messages []bus.Message) error {
		err := handle(ctx, messages)
		if err == nil && acknowledged.Add(int64(len(messages))) >= c.messages {
			c.done()
		}
		return err
	})
}

// peakResidentBytes does not ask getrusage, whose figure starts from the parent's.
func peakResidentBytes() (int64, error) {
	status, err := os.ReadFile("/proc/self/status")
	if err != nil {
		return 0, err
	}
	_, peak, _ := strings.Cut(string(status), "VmHWM:")
	var kilobytes int64
	_, err = fmt.Sscan(peak, &kilobytes)
	return kilobytes << 10, err
}
