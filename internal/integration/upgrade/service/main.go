// Service is one replica of a small service, for the upgrade test. The test builds this file against the released
// Waybill and against today's, so it may use only what both have.
//
// It takes a command on each line of its input, answers each with a line, and stops cleanly when its input ends.
//
//	append ID...   appends these events in one transaction
//	relay          starts its relay
//	stop-relay     stops it, and so gives up its lease
//	consume        starts its consumer, and answers when that is ready
//	leave          leaves the broker's group while the consumer goes on, as when a rebalance takes its partitions
package main

import (
	"bufio"
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/adapters/nats"
	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/outbox"
)

var (
	build     = flag.String("build", "", "the name that its handlers record")
	topic     = flag.String("topic", "", "the topic of all events")
	natsURL   = flag.String("nats", "", "the broker, or nothing to have none")
	firstSeen = flag.Bool("first-seen", false, "sets StartAtFirstSeen")
	ownGroup  = flag.Bool("own-group", false, "reads the whole topic by itself, as after a rebalance that gives it what another member still works on")
	name      = flag.String("name", "ledger", "the consumer's name")
	noEffects = flag.Bool("no-effects", false, "makes the handlers do nothing")
	newest    = flag.Bool("newest-wins", false, "sets NewestWins")

	producerDSN = flag.String("producer", "", "the producer's database, as the role that appends")
	relayDSN    = flag.String("relay", "", "the producer's database, as the relay's role")
	consumerDSN = flag.String("consumer", "", "the consumer's database, as its role")
	outsideDSN  = flag.String("outside", "", "the database that stands for the outside world")
)

type note = envelope.DomainEvent[string]

type service struct {
	producer, outside *pgxpool.Pool
	// booked has a transactional handler, and mailed an external one.
	booked, mailed envelope.Definition[string]

	writer     *outbox.Writer
	relay      *outbox.Relay
	consumer   *inbox.Consumer
	subscriber bus.Subscriber

	stopRelay, stopConsumer, leave func()
	// stopping ends the handlers that hang.
	stopping chan struct{}
}

func main() {
	flag.Parse()
	ctx := context.Background()
	s := open(ctx)
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		switch err := s.obey(ctx, strings.Fields(lines.Text())); {
		case err == nil:
			fmt.Println("ok")
		case errors.Is(err, outbox.ErrDuplicateEvent):
			fmt.Println("duplicate")
		default:
			fmt.Printf("%q\n", err)
		}
	}
	close(s.stopping)
	s.stopConsumer()
	s.stopRelay()
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func open(ctx context.Context) *service {
	s := &service{
		producer: must(pgxpool.New(ctx, *producerDSN)), outside: must(pgxpool.New(ctx, *outsideDSN)),
		booked: envelope.Define[string](*topic, "Booked", 1), mailed: envelope.Define[string](*topic, "Mailed", 1),
		writer:    must(outbox.NewWriter(outbox.WriterConfig{Source: "shop"})),
		stopRelay: func() {}, stopConsumer: func() {}, stopping: make(chan struct{}),
	}
	s.consumer = must(inbox.NewConsumer(must(pgxpool.New(ctx, *consumerDSN)), inbox.Config{
		Name: *name, StartAtFirstSeen: *firstSeen, NewestWins: *newest, HandlerTimeout: 10 * time.Minute,
		Retry: inbox.RetryPolicy{MaxAttempts: 10_000, FirstDelay: 200 * time.Millisecond, MaxDelay: 400 * time.Millisecond},
	}))
	inbox.Handle(s.consumer, s.booked, func(ctx context.Context, tx pgx.Tx, e note) error {
		return s.handle(ctx, "", e, func(sql string, args ...any) error { _, err := tx.Exec(ctx, sql, args...); return err })
	})
	inbox.HandleExternal(s.consumer, s.mailed, func(ctx context.Context, key string, e note) error {
		return s.handle(ctx, key, e, func(sql string, args ...any) error { _, err := s.outside.Exec(ctx, sql, args...); return err })
	})

	var publisher bus.Publisher
	if *natsURL == "" {
		direct := inbox.NewDirect(s.consumer)
		publisher, s.subscriber = direct, direct
	} else {
		broker := must(nats.Connect(*natsURL, nats.Config{AckWait: 3 * time.Second}))
		member := &member{Subscriber: broker}
		publisher, s.subscriber, s.leave = broker, member, member.leave
	}
	s.relay = must(outbox.NewRelay(must(pgxpool.New(ctx, *relayDSN)), publisher, outbox.RelayConfig{LeaseDuration: 3 * time.Second}))
	return s
}

func (s *service) obey(ctx context.Context, words []string) error {
	switch words[0] {
	case "append":
		return s.append(ctx, words[1:])
	case "relay":
		s.stopRelay = start(ctx, s.relay.Run)
	case "stop-relay":
		s.stopRelay()
	case "consume":
		s.stopConsumer = start(ctx, func(ctx context.Context) error { return s.consumer.Run(ctx, s.subscriber) })
		for s.consumer.Ready(ctx) != nil {
			time.Sleep(20 * time.Millisecond)
		}
	case "leave":
		s.leave()
	default:
		return errors.New("no such command")
	}
	return nil
}

// start calls run in the background. Its failure ends the process.
func start(ctx context.Context, run func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() { must(0, run(ctx)) })
	return func() { cancel(); running.Wait() }
}

// append takes IDs such as "mail-a1": the kind of handler, the rest of the aggregate, and a number. A "loose" one has no sequence.
func (s *service) append(ctx context.Context, ids []string) error {
	drafts := make([]envelope.Draft, len(ids))
	for i, id := range ids {
		definition := s.booked
		if strings.HasPrefix(id, "mail-") {
			definition = s.mailed
		}
		drafts[i] = definition.New(envelope.Key{Tenant: "tn-a", Aggregate: strings.TrimRight(id, "0123456789")}, id+` é%"\`)
		drafts[i].EventID, drafts[i].Metadata = id, map[string]string{"note": "ü%20" + id}
		drafts[i].Unsequenced = strings.Contains(id, "-loose")
	}
	return pgx.BeginFunc(ctx, s.producer, func(tx pgx.Tx) error {
		_, err := s.writer.Append(ctx, tx, drafts...)
		return err
	})
}

// handle records that it was called, does what the table of troubles says, and then writes its effect.
func (s *service) handle(ctx context.Context, key string, e note, write func(sql string, args ...any) error) error {
	if *noEffects {
		return nil
	}
	if _, err := s.outside.Exec(ctx, `INSERT INTO calls VALUES ($1, $2, $3)`, e.EventID, *build, key); err != nil {
		return err
	}
	for {
		var trouble string
		if err := s.outside.QueryRow(ctx, `SELECT coalesce(min(trouble), '') FROM troubles WHERE event_id = $1`, e.EventID).Scan(&trouble); err != nil {
			return err
		}
		switch trouble {
		case "":
			return write(`INSERT INTO effects (event_id, aggregate, build, data, note) VALUES ($1, $2, $3, $4, $5)`,
				e.EventID, e.AggregateID, *build, e.Data, e.Metadata["note"])
		case "fails":
			return errors.New("it fails for now")
		case "is poison":
			return inbox.Permanent(errors.New("it is poison"))
		}
		select {
		case <-s.stopping:
			return inbox.Transient(errors.New("the replica is stopping"))
		case <-time.After(50 * time.Millisecond):
		}
	}
}

// member is a subscriber that can leave its group.
type member struct {
	bus.Subscriber
	mu   sync.Mutex
	stop func()
}

func (m *member) Subscribe(ctx context.Context, sub bus.Subscription, handle func(context.Context, []bus.Message) error) error {
	if *ownGroup {
		sub.Group += fmt.Sprint(os.Getpid())
	}
	m.mu.Lock()
	m.stop = start(ctx, func(ctx context.Context) error { return m.Subscriber.Subscribe(ctx, sub, handle) })
	m.mu.Unlock()
	<-ctx.Done()
	m.leave()
	return nil
}

func (m *member) leave() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.stop()
}
