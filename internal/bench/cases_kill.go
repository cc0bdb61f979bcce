package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/inbox"
)

const (
	mailTime, mailRate = 300 * time.Millisecond, 10
	// behind is the wait from which the ledger counts as not caught up.
	behind = time.Second
	// defaultLease is the default of the relay's LeaseDuration.
	defaultLease = 10 * time.Second
)

var killSettings = fmt.Sprintf("one process has the relay, a mailer (%d calls of %v a second) and a ledger (%d events a second)",
	mailRate, mailTime, liveRate)

// afterKill kills a busy process and starts it again at once. It observes how long after it has its partitions the
// ledger last applied an event that was behind.
func afterKill(live time.Duration) func(*scene) {
	return func(s *scene) {
		t, mail := s.t, s.trouble(newOrders(firstOfTrouble)).withTopic(s.topic+"_mail")
		t.exec(s.consuming, "CREATE TABLE mails (n int8 NOT NULL)")
		check(inbox.Migrate(t.ctx, s.consuming, inbox.DefaultSchema))
		config := childConfig{
			Server: t.lab.postgres.DSN(), Producing: s.producing.Config().ConnConfig.Database, Consuming: s.consuming.Config().ConnConfig.Database,
			Route: s.route, Brokers: s.brokers(s.topic, mail.topic), LedgerTopic: s.topic, MailTopic: mail.topic,
		}
		first := t.startChild(config)
		s.warmUp()

		var second *child
		var killed time.Time
		var mailsBefore, mailsSent int
		all := s.watch(liveRate, func() {
			stopMail := s.send(mail, 1, time.Second/mailRate)
			t.until(func() bool { return t.count(s.consuming, "mails") >= mailRate })
			first.kill()
			killed, mailsBefore = time.Now(), t.count(s.producing, fmt.Sprintf("orders WHERE n >= %d AND n < %d", firstOfTrouble, firstOfWarmUp))
			second = t.startChild(config)
			t.within(6*patience, func() bool { return second.fed.Load() != nil })
			t.sleep(live + 2*behind)
			mailsSent = stopMail()
		})
		fed := second.fed.Load()
		if fed == nil {
			check(fmt.Errorf("the restarted process got no events in %v", 6*patience))
		}
		caughtUp := fed.Add(time.Millisecond) // a ratio needs more than nothing
		for _, j := range all {
			if j.wait() > behind && j.end.After(caughtUp) {
				caughtUp = j.end
			}
		}
		t.observed = caughtUp.Sub(*fed).Seconds()
		t.remark += fmt.Sprintf("; it had its partitions %.1f s after the kill", fed.Sub(killed).Seconds())

		// The calls that the kill cut short wait for their leases to end, which is not this case's subject.
		unsent := func() int {
			return mailsSent - mailsBefore - query[int](t, s.consuming, "SELECT count(DISTINCT n) FROM mails WHERE n >= $1", mail.first+mailsBefore)
		}
		t.within(patience, func() bool { return unsent() == 0 })
		t.late += unsent()
	}
}

// childVariable holds a [childConfig] as JSON, and makes this program the process that is killed.
const childVariable = "WAYBILL_BENCH_CHILD"

type childConfig struct {
	Server, Producing, Consuming string
	Route                        route
	Brokers                      []string
	LedgerTopic, MailTopic       string
}

// child is a running process.
type child struct {
	// kill sends SIGKILL, and returns when the process has ended.
	kill func()
	// fed is when its ledger had its partitions.
	fed atomic.Pointer[time.Time]
}

func (t *trial) startChild(config childConfig) *child {
	c, program := new(child), must(os.Executable())
	environment := append(os.Environ(), childVariable+"="+string(must(json.Marshal(config))))
	c.kill = t.background(func(ctx context.Context) error {
		cmd := exec.CommandContext(ctx, program)
		cmd.Env, cmd.Stdout, cmd.Stderr = environment, c, os.Stderr
		if _, err := cmd.StdinPipe(); err != nil { // it closes if this process dies, and that ends the child
			return err
		}
		return cmd.Run()
	})
	return c
}

// Write takes the child's output, which is one line when its ledger has its partitions.
func (c *child) Write(line []byte) (int, error) {
	c.fed.CompareAndSwap(nil, new(time.Now()))
	return len(line), nil
}

// runChild is the child's main function.
func runChild(encoded string) (exitCode int) {
	slog.SetLogLoggerLevel(slog.LevelError)
	t := new(trial)
	t.ctx, t.abort = context.WithCancelCause(context.Background())
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin) // however it ends, the benchmark has gone
		t.abort(io.EOF)
	}()
	err := attempt(func() {
		var config childConfig
		check(json.Unmarshal([]byte(encoded), &config))
		config.serve(t)
		t.await(nil)
	})
	fmt.Fprintln(os.Stderr, "bench: the child process:", err)
	return 1
}

func (c childConfig) serve(t *trial) {
	connect := func(database string) *pgxpool.Pool {
		config := must(pgxpool.ParseConfig(c.Server))
		config.ConnConfig.Database, config.MaxConns = database, smallPool
		return t.pool(config)
	}
	pool := connect(c.Consuming)
	// They are named after their topics, so that no later run waits for a killed member of its group.
	ledger := must(inbox.NewConsumer(pool, inbox.Config{Name: c.LedgerTopic}))
	mailer := must(inbox.NewConsumer(pool, inbox.Config{Name: c.MailTopic}))
	started, announce := time.Now(), sync.OnceFunc(func() { fmt.Println("fed") })
	inbox.Handle(ledger, definedOn(c.LedgerTopic), func(ctx context.Context, tx pgx.Tx, e delivery) error {
		if e.AppendedAt.After(started) {
			announce()
		}
		return insertsRow.onTx(ctx, tx, e)
	})
	inbox.HandleExternal(mailer, definedOn(c.MailTopic), func(ctx context.Context, _ string, e delivery) error {
		time.Sleep(mailTime)
		_, err := pool.Exec(ctx, "INSERT INTO mails VALUES ($1)", e.Data.N)
		return err
	})

	publisher, subscriber := c.Route.open(t, c.Brokers, ledger, mailer)
	forLedger := subscriber
	if c.Route == overKafka {
		forLedger = announcing{subscriber, announce}
	} else {
		// The killed process's lease stands for the partitions. It is ours once a new event comes, or it has run out.
		time.AfterFunc(defaultLease, announce)
	}
	t.background(func(ctx context.Context) error { return ledger.Run(ctx, forLedger) })
	t.background(func(ctx context.Context) error { return mailer.Run(ctx, subscriber) })
	t.background(newRelay(connect(c.Producing), publisher))
}

// announcing is a subscriber that calls announce before each delivery.
type announcing struct {
	bus.Subscriber
	announce func()
}

func (a announcing) Subscribe(ctx context.Context, sub bus.Subscription, deliver func(context.Context, []bus.Message) error) error {
	return a.Subscriber.Subscribe(ctx, sub, func(ctx context.Context, messages []bus.Message) error {
		a.announce()
		return deliver(ctx, messages)
	})
}
