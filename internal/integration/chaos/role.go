package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"os"
	"os/signal"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/parcelflow/waybill/adapters/kafka"
	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

const (
	roleVariable = "WAYBILL_CHAOS_ROLE"

	topic      = "changes"
	partitions = 6
	producerDB = "producer"

	// The producer has two outboxes, each a schema and a source. A transaction stays open in the second for the whole
	// run. That keeps its holes from retiring, so the first is where they do.
	busyOutbox, heldOutbox = "busy", "held"

	// The timeouts are short so that a run gets through many faults.
	leaseDuration = 1500 * time.Millisecond
	replayWindow  = 10 * time.Second

	writerJob, relayJob, consumerJob, operatorJob = "writer", "relay", "consumer", "operator"

	// What a process tells the harness, a line each. It counts any other line.
	noteReady, notePublishing, notePoolFull = "ready", "publishing", "pool full"
)

var (
	outboxes  = []string{busyOutbox, heldOutbox}
	consumers = []string{"billing", "shipping"}
	tenants   = []string{"tn-a", "tn-b", "tn-c"}
)

// role is what a child process is told.
type role struct {
	Name, Job string
	// Database is also the name of a consumer.
	Database    string
	DSN, Broker string
	// HoldFile exists while writers must wait for the consumers.
	HoldFile string
	Seed     uint64
	Rate     int
	Receipts time.Duration
}

func note(line string) { fmt.Println(line) }

func playRole(spec string) error {
	var r role
	if err := json.Unmarshal([]byte(spec), &r); err != nil {
		return err
	}
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin) // it ends with the harness
		os.Exit(1)
	}()
	slog.SetDefault(slog.New(slog.NewTextHandler(os.Stderr, nil)))
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	pool, err := r.connect(ctx, r.Database)
	if err != nil {
		return err
	}
	broker, err := kafka.New(kafka.Config{Brokers: []string{r.Broker}, Timeout: 3 * time.Second, SessionTimeout: 3 * time.Second})
	if err != nil {
		return err
	}
	defer broker.Close()
	fill := make(chan os.Signal, 1)
	signal.Notify(fill, syscall.SIGUSR1)
	go func() {
		for range fill {
			fillPool(ctx, pool)
		}
	}()
	note(noteReady)

	switch r.Job {
	case writerJob:
		return r.write(ctx, pool)
	case relayJob:
		return relay(ctx, pool, broker)
	case consumerJob:
		return r.consume(ctx, pool, broker)
	}
	return r.operate(ctx, pool)
}

func (r role) connect(ctx context.Context, database string) (*pgxpool.Pool, error) {
	conns := 6
	if r.Job == consumerJob {
		conns = 12 // each event's commit waits for the standby, so it takes more workers to keep up
	}
	return pgxpool.New(ctx, fmt.Sprintf("%s&pool_max_conns=%d&application_name=chaos-%s", pgtest.WithDatabase(r.DSN, database), conns, r.Name))
}

func (r role) random(stream int) *rand.Rand { return rand.New(rand.NewPCG(r.Seed, uint64(stream))) }

// fillPool takes every connection for a while, as the rest of a service might.
func fillPool(ctx context.Context, pool *pgxpool.Pool) {
	ctx, cancel := context.WithTimeout(ctx, 1500*time.Millisecond)
	defer cancel()
	for range pool.Stat().MaxConns() {
		conn, err := pool.Acquire(ctx)
		if err != nil {
			return
		}
		defer conn.Release()
	}
	note(notePoolFull)
	<-ctx.Done()
}

func relay(ctx context.Context, pool *pgxpool.Pool, broker bus.Publisher) error {
	group, ctx := errgroup.WithContext(ctx)
	for schema, publisher := range map[string]bus.Publisher{busyOutbox: &tellingPublisher{Publisher: broker}, heldOutbox: broker} {
		relay, err := outbox.NewRelay(pool, publisher, outbox.RelayConfig{
			Schema: schema, LeaseDuration: leaseDuration, PublishTimeout: 4 * time.Second, ShutdownTimeout: 3 * time.Second, ReplayWindow: replayWindow,
		})
		if err != nil {
			return err
		}
		group.Go(func() error { return relay.Run(ctx) })
	}
	return group.Wait()
}

// tellingPublisher lets the harness know which relay is active, and when it is about to publish.
type tellingPublisher struct {
	bus.Publisher
	told atomic.Int64
}

func (p *tellingPublisher) Publish(ctx context.Context, messages []bus.Message) []bus.Result {
	if now := time.Now().UnixMilli() / 100; p.told.Swap(now) != now {
		note(notePublishing)
	}
	return p.Publisher.Publish(ctx, messages)
}
