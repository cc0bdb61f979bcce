package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"syscall"
	"time"

	"github.com/parcelflow/waybill/internal/integration/chaos/check"
	"github.com/parcelflow/waybill/internal/retry"
)

const (
	// maxBehind is how far a consumer may fall behind before the writers slow down. It keeps the time to settle a
	// measure of recovery, and not of the machine's speed.
	maxBehind = 6000
	// slack bounds all that a run does beside injecting faults and settling.
	slack = 10 * time.Minute
)

func run(ctx context.Context, o options) (err error) {
	wanted, err := regexp.Compile(o.faults)
	if err != nil {
		return fmt.Errorf("-faults: %w", err)
	}
	if o.rate < 2 || o.duration <= 0 || o.settle <= 0 {
		return errors.New("-duration and -settle must be positive, and -rate at least 2")
	}
	w := &world{options: o, consumers: map[string]check.Database{}, publishing: make(chan *process)}
	if !slices.ContainsFunc(w.lanes(), func(l lane) bool {
		return slices.ContainsFunc(l.faults, func(f fault) bool { return wanted.MatchString(f.name) })
	}) {
		return fmt.Errorf("-faults %q matches no fault", o.faults)
	}
	if w.executable, err = os.Executable(); err != nil {
		return err
	}
	if w.dir, err = os.MkdirTemp("", "waybill-chaos-"); err != nil {
		return err
	}
	journal, err := os.Create(filepath.Join(w.dir, "journal.log"))
	if err != nil {
		return err
	}
	defer journal.Close()
	w.journal = log.New(journal, "", log.Ltime|log.Lmicroseconds|log.LUTC)

	bounded, cancel := context.WithTimeout(ctx, o.duration+o.settle+slack)
	defer cancel()
	bounded, w.fail = context.WithCancelCause(bounded)
	if err = w.play(bounded, wanted); bounded.Err() != nil {
		err = context.Cause(bounded)
	}
	if err = errors.Join(err, w.close()); err == nil || ctx.Err() != nil {
		return errors.Join(err, os.RemoveAll(w.dir))
	}
	fmt.Printf("the journal of faults and each process's log are in %s\n", w.dir)
	return err
}

func (w *world) play(ctx context.Context, wanted *regexp.Regexp) error {
	fmt.Printf("seed %d: starting PostgreSQL, its standby and Kafka\n", w.seed)
	if err := w.startServers(ctx); err != nil {
		return err
	}
	held := order{source: heldOutbox, tenant: tenants[0], manner: wholeRun, aggregates: []string{"whole-run"}}
	if err := errors.Join(held.run(ctx, w.producer.Pool), w.startProcesses()); err != nil {
		return err
	}
	began := time.Now()
	pacing, stopPacing := context.WithCancel(ctx)
	defer stopPacing()
	go w.pace(pacing)
	if err := w.injectFaults(ctx, wanted); err != nil {
		return err
	}
	stopPacing()
	lastFault := time.Now()
	w.journal.Print("the last fault is over")

	// Nothing is restarted or reconnected from here on: the processes must recover by themselves.
	if err := retire(w.doing(writerJob), syscall.SIGTERM); err != nil {
		return err
	}
	w.producer.Reset()
	if _, err := w.producer.Exec(ctx, `COMMIT PREPARED '`+wholeRun+`'`); err != nil {
		return fmt.Errorf("commit the transaction that was open for the whole run: %w", err)
	}
	w.tally.add("writers: " + wholeRun)
	held.manner = plainCommit
	if err := held.run(ctx, w.producer.Pool); err != nil {
		return err
	}
	stalled := w.awaitRest(ctx, lastFault.Add(w.settle))
	fmt.Printf("%s of faults, and %s from the last one to the end\n", lastFault.Sub(began).Round(time.Second), time.Since(lastFault).Round(100*time.Millisecond))
	stuck := retire(w.processes, syscall.SIGTERM)

	history, err := check.Read(ctx, w.producer, w.consumers, w.log)
	if err != nil {
		return errors.Join(stalled, stuck, err)
	}
	history.Receipts, history.LossyFailovers = w.receipts(), w.lossyFailovers
	return errors.Join(stalled, stuck, w.printCounts(ctx, history), judge(history))
}

func (w *world) lag(ctx context.Context) (most int64, err error) {
	ctx, cancel := context.WithTimeout(ctx, strikePatience)
	defer cancel()
	for _, name := range consumers {
		lag, lagErr := w.log.Lag(ctx, name)
		most, err = max(most, lag), errors.Join(err, lagErr)
	}
	return most, err
}

func (w *world) backlog(ctx context.Context) (most int64, err error) {
	ctx, cancel := context.WithTimeout(ctx, strikePatience)
	defer cancel()
	for _, db := range w.consumers {
		events, countErr := db.Backlog(ctx)
		most, err = max(most, events), errors.Join(err, countErr)
	}
	return most, err
}

// behind counts the committed events that the slowest consumer lacks, wherever they wait.
func (w *world) behind(ctx context.Context) (most int64, err error) {
	ctx, cancel := context.WithTimeout(ctx, strikePatience)
	defer cancel()
	var committed int64
	err = w.producer.QueryRow(ctx, `SELECT count(*) FROM changes`).Scan(&committed)
	if w.events > 0 && committed >= w.events {
		w.hasEnough.Store(true)
	}
	for _, db := range w.consumers {
		var applied int64
		err = errors.Join(err, db.QueryRow(ctx, `SELECT count(*) FROM effects`).Scan(&applied))
		most = max(most, committed-applied)
	}
	return most, err
}

// pace slows the writers down while a consumer is far behind.
func (w *world) pace(ctx context.Context) {
	var counting time.Duration // it grows with the tables, and must not take the run's processors
	for progress := time.Tick(30 * time.Second); retry.Sleep(ctx, min(500*time.Millisecond+5*counting, 3*time.Second)); {
		began := time.Now()
		behind, err := w.behind(ctx)
		counting = time.Since(began)
		if err != nil {
			continue // while the database cannot answer, the writers cannot write either
		}
		if behind > maxBehind {
			err = os.WriteFile(w.holdFile(), nil, 0o600)
		} else {
			err = os.RemoveAll(w.holdFile())
		}
		backlog, countErr := w.backlog(ctx)
		w.tally.noteBacklog(backlog)
		w.journal.Printf("%d behind, %d in a backlog, error: %v", behind, backlog, errors.Join(err, countErr))
		select {
		case <-progress:
			fmt.Printf("%s: %d faults so far, and consumers at most %d behind\n", time.Now().UTC().Format(time.TimeOnly), w.tally.faultCount(), behind)
		default:
		}
	}
}

// awaitRest returns nil once nothing seems left to do. The checker has the last word on that.
func (w *world) awaitRest(ctx context.Context, deadline time.Time) error {
	for {
		err := w.unfinished(ctx)
		if err == nil {
			return nil
		}
		w.journal.Printf("not at rest: %v", err)
		if time.Now().After(deadline) || !retry.Sleep(ctx, time.Second) {
			return fmt.Errorf("not at rest %s after the last fault: %w", w.settle, err)
		}
	}
}

func (w *world) unfinished(ctx context.Context) error {
	var undecided int
	if err := w.producer.QueryRow(ctx, `SELECT (SELECT count(*) FROM pg_prepared_xacts) + count(*)
		FROM pg_stat_activity WHERE application_name LIKE 'chaos-writer%'`).Scan(&undecided); err != nil || undecided > 0 {
		return errors.Join(fmt.Errorf("%d of the writers' transactions are undecided", undecided), err)
	}
	if lag, err := w.lag(ctx); err != nil || lag > 0 {
		return errors.Join(fmt.Errorf("a consumer is %d records behind", lag), err)
	}
	if backlog, err := w.backlog(ctx); err != nil || backlog > 0 {
		return errors.Join(fmt.Errorf("a consumer has %d events in its backlog", backlog), err)
	}
	databases := []check.Database{w.producer}
	for name, db := range w.consumers {
		databases = append(databases, db)
		var due, applied int
		if err := errors.Join(
			w.producer.QueryRow(ctx, `SELECT count(*) FROM changes WHERE poison = '' OR victim NOT IN ('', $1) OR mendable`, name).Scan(&due),
			db.QueryRow(ctx, `SELECT count(*) FROM effects`).Scan(&applied),
		); err != nil || applied < due {
			return errors.Join(fmt.Errorf("%s has %d of %d effects", name, applied, due), err)
		}
	}
	for _, db := range databases {
		if open, err := db.OpenLetters(ctx); err != nil || len(open) > 0 {
			return errors.Join(fmt.Errorf("%d events are parked", len(open)), err)
		}
	}
	return nil
}
