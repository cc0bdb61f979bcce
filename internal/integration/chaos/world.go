package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/twmb/franz-go/pkg/kgo"
	"golang.org/x/sync/errgroup"

	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/integration/chaos/check"
	"github.com/parcelflow/waybill/internal/integration/servers"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

// topicLimit is the largest message that the broker takes. The writer's limit is higher.
const topicLimit = 300_000

// world is the servers and processes of one run.
type world struct {
	options
	dir, executable string
	journal         *log.Logger
	tally           tally
	// hasEnough is set once the events that were asked for have committed.
	hasEnough atomic.Bool
	// fail ends the run early.
	fail context.CancelCauseFunc

	// primary is read from anywhere. Only the database's lane of faults changes these three.
	primary        atomic.Pointer[servers.Cluster]
	standby        *servers.Cluster
	lossyFailovers []time.Time
	kafka          *servers.Kafka

	brokerRoute *route
	processes   []*process
	// publishing hears from the active relay as it publishes.
	publishing chan *process

	// The harness's own connections pass no proxy.
	producer  check.Database
	consumers map[string]check.Database
	log       check.Log
}

// receipts is short enough for retention to work during the run.
func (w *world) receipts() time.Duration {
	return min(max(w.duration/3, 2*replayWindow), 90*time.Second)
}

func (w *world) holdFile() string { return filepath.Join(w.dir, "hold") }

func (w *world) startServers(ctx context.Context) error {
	var starts errgroup.Group
	starts.Go(func() error { return w.startPostgres(ctx) })
	starts.Go(func() error { return w.startKafka(ctx) })
	return starts.Wait()
}

func (w *world) startPostgres(ctx context.Context) error {
	primary, err := servers.StartCluster(ctx, map[string]string{
		"wal_level": "replica", "wal_keep_size": "256MB", "max_wal_size": "256MB", "full_page_writes": "off",
		"wal_retrieve_retry_interval": "100ms", "shared_buffers": "256MB", "jit": "off",
	})
	if err != nil {
		return err
	}
	w.primary.Store(primary)
	if w.producer, err = w.createDatabase(ctx, producerDB, check.ProducerTables, outbox.Migrate, outboxes...); err != nil {
		return err
	}
	for _, name := range consumers {
		if w.consumers[name], err = w.createDatabase(ctx, name, check.ConsumerTables, inbox.Migrate, inbox.DefaultSchema); err != nil {
			return err
		}
	}
	w.standby, err = primary.StartStandby(ctx, servers.Synchronous)
	return err
}

func (w *world) createDatabase(ctx context.Context, name, tables string, migrate func(context.Context, *pgxpool.Pool, string) error, schemas ...string) (db check.Database, err error) {
	if err := w.administer(ctx, `CREATE DATABASE `+name); err != nil {
		return db, err
	}
	config, err := pgxpool.ParseConfig(pgtest.WithDatabase(w.primary.Load().DSN(), name))
	if err != nil {
		return db, err
	}
	config.ConnConfig.DialFunc = func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, w.primary.Load().Addr())
	}
	db.Schemas = schemas
	if db.Pool, err = pgxpool.NewWithConfig(ctx, config); err != nil {
		return db, err
	}
	for _, schema := range schemas {
		err, tables = errors.Join(err, migrate(ctx, db.Pool, schema)), tables+check.WatchLetters(schema)
	}
	if err == nil {
		_, err = db.Exec(ctx, tables)
	}
	return db, err
}

// administer runs statements on the primary.
func (w *world) administer(ctx context.Context, statements ...string) error {
	conn, err := pgx.Connect(ctx, w.primary.Load().DSN())
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	for _, sql := range statements {
		if _, err := conn.Exec(ctx, sql); err != nil {
			return fmt.Errorf("%s: %w", sql, err)
		}
	}
	return nil
}

func (w *world) startKafka(ctx context.Context) error {
	addr, port, err := freeAddr()
	if err != nil {
		return err
	}
	if w.brokerRoute, err = newRoute(addr); err != nil {
		return err
	}
	config := servers.KafkaConfig{Port: port, Advertise: w.brokerRoute.addr, Settings: map[string]string{"broker.session.timeout.ms": "3000"}}
	if w.kafka, err = servers.StartKafka(ctx, config); err != nil {
		return err
	}
	client, err := kgo.NewClient(kgo.SeedBrokers(addr), kgo.MetadataMinAge(250*time.Millisecond),
		kgo.Dialer(func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, addr)
		}), kgo.DisableIdempotentWrite())
	if err != nil {
		return err
	}
	w.log = check.Log{Client: client, Topic: topic, Partitions: partitions}
	return w.kafka.CreateTopic(ctx, topic, partitions, map[string]string{"max.message.bytes": strconv.Itoa(topicLimit)})
}

func (w *world) startProcesses() error {
	roles := []role{{Name: operatorJob, Job: operatorJob, Database: producerDB}}
	for _, replica := range []string{"-1", "-2"} {
		for _, job := range []string{writerJob, relayJob} {
			roles = append(roles, role{Name: job + replica, Job: job, Database: producerDB})
		}
		for _, name := range consumers {
			roles = append(roles, role{Name: name + replica, Job: consumerJob, Database: name})
		}
	}
	primary := w.primary.Load()
	for i, r := range roles {
		route, err := newRoute(primary.Addr())
		if err != nil {
			return err
		}
		r.DSN, r.Broker = strings.Replace(primary.DSN(), primary.Addr(), route.addr, 1), w.brokerRoute.addr
		r.Seed, r.Rate, r.Receipts, r.HoldFile = w.seed<<24+uint64(i)<<16, w.rate/2, w.receipts(), w.holdFile()
		p := &process{role: r, route: route, poolFull: make(chan struct{}), done: make(chan struct{})}
		w.processes = append(w.processes, p)
		go w.supervise(p)
	}
	return nil
}

// doing returns the processes that have one of the jobs.
func (w *world) doing(jobs ...string) []*process {
	return slices.DeleteFunc(slices.Clone(w.processes), func(p *process) bool { return !slices.Contains(jobs, p.Job) })
}

// close ends whatever was started.
func (w *world) close() error {
	err := retire(w.processes, syscall.SIGKILL)
	for _, p := range w.processes {
		p.route.proxy.Stop()
	}
	if w.brokerRoute != nil {
		w.brokerRoute.proxy.Stop()
	}
	if w.log.Client != nil {
		w.log.Close()
	}
	if w.kafka != nil {
		err = errors.Join(err, w.kafka.Close())
	}
	for _, cluster := range []*servers.Cluster{w.primary.Load(), w.standby} {
		if cluster != nil {
			err = errors.Join(err, os.WriteFile(filepath.Join(w.dir, "postgres-"+cluster.Addr()+".log"), []byte(cluster.Logs()), 0o600), discard(cluster))
		}
	}
	return err
}

// discard removes a cluster without waiting for a checkpoint or a standby.
func discard(cluster *servers.Cluster) error {
	err := cluster.Crash()
	return errors.Join(err, cluster.Close())
}
