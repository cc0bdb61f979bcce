package main

import (
	"context"
	"database/sql"
	"fmt"
	"log/slog"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverdatabasesql"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/rivermigrate"
)

// riverWorkers is the fastest that the case peer-batches found. It also bounds how many jobs one fetch takes.
const riverWorkers = 2_000

// riverEvent is an event as a job. The job's ID serves as the event's.
type riverEvent struct {
	Metadata map[string]string `json:"metadata"`
	Data     order             `json:"data"`
}

func (riverEvent) Kind() string { return "event" }

var (
	riverInsert = producer{
		name: "River", settings: "InsertTx, or InsertManyTx for several, on riverpgxv5", table: "river_job", migrate: migrateRiver,
		open: func(_ *trial, pool *pgxpool.Pool) commitFunc {
			return inPgxTx(pool, riverStore(must(river.NewClient(riverpgxv5.New(pool), &river.Config{}))))
		},
	}
	riverInsertSQL = producer{
		name: "River", settings: "InsertTx on riverdatabasesql", table: "river_job", migrate: migrateRiver,
		open: func(t *trial, pool *pgxpool.Pool) commitFunc {
			db := t.sqlDB(pool)
			return inSQLTx(db, riverStore[*sql.Tx](must(river.NewClient(riverdatabasesql.New(db), &river.Config{}))))
		},
	}
)

func migrateRiver(t *trial, pool *pgxpool.Pool) {
	migrator := must(rivermigrate.New(riverpgxv5.New(pool), &rivermigrate.Config{Logger: slog.New(slog.DiscardHandler)}))
	must(migrator.Migrate(t.ctx, rivermigrate.DirectionUp, nil))
}

func riverStore[Tx any](client *river.Client[Tx]) func(context.Context, Tx, []event) error {
	return func(ctx context.Context, tx Tx, events []event) (err error) {
		jobs := convert(events, func(e event) river.InsertManyParams {
			return river.InsertManyParams{Args: riverEvent{e.metadata(), e.data}}
		})
		if len(jobs) == 1 {
			_, err = client.InsertTx(ctx, tx, jobs[0].Args, nil)
		} else {
			_, err = client.InsertManyTx(ctx, tx, jobs)
		}
		return err
	}
}

func riverRelay(maxWorkers int) relay {
	return relay{
		name: "River", settings: riverSettings(maxWorkers), producer: riverInsert,
		open:    func(_ *trial, pool *pgxpool.Pool, to *sink) service { return riverWorking(pool, maxWorkers, to.take) },
		settled: "SELECT NOT EXISTS (SELECT FROM river_job WHERE state IN ('available', 'running', 'retryable'))",
	}
}

func riverSettings(maxWorkers int) string {
	return fmt.Sprintf("%d workers, fetch cooldown and poll interval of %v, no job timeout; it keeps no order", maxWorkers, river.FetchCooldownMin)
}

// riverWorking calls work with the number of each job's event.
func riverWorking(pool *pgxpool.Pool, maxWorkers int, work func(n int)) service {
	workers := river.NewWorkers()
	river.AddWorker(workers, river.WorkFunc(func(_ context.Context, job *river.Job[riverEvent]) error {
		work(job.Args.Data.N)
		return nil
	}))
	client := must(river.NewClient(riverpgxv5.New(pool), &river.Config{
		Queues:        map[string]river.QueueConfig{river.QueueDefault: {MaxWorkers: maxWorkers}},
		FetchCooldown: river.FetchCooldownMin, FetchPollInterval: river.FetchPollIntervalMin, JobTimeout: -1,
		Workers: workers, Logger: slog.Default(),
	}))
	return func(ctx context.Context) error {
		if err := client.Start(ctx); err != nil {
			return err
		}
		<-client.Stopped()
		return nil
	}
}
