package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/adapters/kafka"
	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/inbox"
)

const (
	// smallPool is the consumer's pool in the isolation cases. It gives 6 workers.
	smallPool = 12
	// patience is how long a run waits for work that should be done already, before it gives up.
	patience = 10 * time.Second
)

// The events of a scene are told apart by their numbers. The bystanders' start at 0.
const (
	firstOfTrouble = 100_000_000
	firstOfWarmUp  = 200_000_000
)

var (
	bystanderEffects = fmt.Sprintf("effects WHERE n < %d", firstOfTrouble)
	troubleEffects   = fmt.Sprintf("effects WHERE n >= %d AND n < %d", firstOfTrouble, firstOfWarmUp)
)

func isTrouble(e delivery) bool { return e.Data.N >= firstOfTrouble && e.Data.N < firstOfWarmUp }

// route is the way from the relay to the consumers.
type route string

const (
	overKafka route = "kafka"
	noBroker  route = "direct"
	inMemory  route = "memory"
)

// open returns the route's two ends. Only Kafka needs the brokers.
func (r route) open(t *trial, brokers []string, consumers ...*inbox.Consumer) (bus.Publisher, bus.Subscriber) {
	switch r {
	case overKafka:
		b := must(kafka.New(kafka.Config{Brokers: brokers}))
		t.cleanup(func() { check(b.Close()) })
		return b, b
	case noBroker:
		b := inbox.NewDirect(consumers...)
		return b, b
	default:
		b := membus.New()
		return b, b
	}
}

// scene is a producer and a consumer with a database each, where bystanders' events share a topic with some that
// make trouble.
type scene struct {
	t     *trial
	route route
	topic string
	// These pools are the benchmark's. The consumer has one of its own.
	producing, consuming *pgxpool.Pool
	commit               commitFunc
}

func (t *trial) newScene(r route) *scene {
	s := &scene{t: t, route: r, topic: t.lab.newName(), producing: t.database(), consuming: t.database()}
	s.commit = waybillAppend.install(t, s.producing)
	t.exec(s.consuming, insertsRow.tables)
	return s
}

// brokers creates topics, if the route has a broker that needs that, and returns its addresses.
func (s *scene) brokers(topics ...string) []string {
	if s.route != overKafka {
		return nil
	}
	for _, topic := range topics {
		s.t.createKafkaTopic(topic)
	}
	return s.t.kafkaBrokers()
}

// start runs a relay, and a consumer with the handler that register gives it. It returns once they are warm.
func (s *scene) start(register func(*inbox.Consumer)) {
	config := s.consuming.Config()
	config.MaxConns = smallPool
	c := s.t.newConsumer(s.t.warmPool(config), inbox.Config{})
	register(c)
	publisher, subscriber := s.route.open(s.t, s.brokers(s.topic), c)
	s.t.background(func(ctx context.Context) error { return c.Run(ctx, subscriber) })
	s.t.background(newRelay(s.producing, publisher))
	s.warmUp()
}

// startHandling is start with a transactional handler that stores an effect. For an event of the trouble, it then
// calls misbehave.
func (s *scene) startHandling(misbehave func(context.Context, pgx.Tx, delivery) error) {
	s.start(func(c *inbox.Consumer) {
		inbox.Handle(c, definedOn(s.topic), func(ctx context.Context, tx pgx.Tx, e delivery) error {
			if err := insertsRow.onTx(ctx, tx, e); err != nil || !isTrouble(e) {
				return err
			}
			return misbehave(ctx, tx, e)
		})
	})
}

// warmUp sends a few events through, so that the group is joined and statements are prepared.
func (s *scene) warmUp() {
	w := newOrders(24).withTopic(s.topic)
	w.first = firstOfWarmUp
	s.t.write(s.commit, w, 0, w.events, 1)
	s.t.within(6*patience, func() bool { return s.t.count(s.consuming, "effects") >= w.events })
	s.t.expect("effects of the warm-up", s.t.count(s.consuming, "effects"), w.events)
}

// trouble makes w the work of one tenant, which has no other events.
func (s *scene) trouble(w workload) workload {
	w.topic, w.tenantPrefix, w.tenants, w.first = s.topic, "trouble-", 1, firstOfTrouble
	return w
}

// bystanders are ten tenants, whose 200 streams take turns for as long as they are sent.
func (s *scene) bystanders() workload { return orders(0).withStreams(200).withTopic(s.topic) }

// send commits the events of w in the background, so many at each tick. Calling stop returns how many it committed.
func (s *scene) send(w workload, perTick int, tick time.Duration) (stop func() (sent int)) {
	sent, due := 0, time.Now()
	halt := s.t.background(func(ctx context.Context) error {
		for ; ctx.Err() == nil; due = due.Add(tick) {
			select {
			case <-ctx.Done():
				return nil
			case <-time.After(time.Until(due)):
			}
			events := make([]event, perTick)
			for i := range events {
				events[i] = w.event(sent + i)
			}
			// A commit that is cancelled might or might not count.
			if err := s.commit(context.WithoutCancel(ctx), events); err != nil {
				return err
			}
			sent += perTick
		}
		return nil
	})
	return func() int {
		halt()
		return sent
	}
}

// watch sends the bystanders' events while during runs, and returns what became of them.
func (s *scene) watch(perSecond int, during func()) journeys {
	var sent int
	s.t.measure(1, func() {
		stop := s.send(s.bystanders(), 1, time.Second/time.Duration(perSecond))
		during()
		sent = stop()
	})
	s.t.units = sent
	return s.follow(sent)
}

// follow waits for the effects of so many bystanders' events. The times are those of the commits, as their one server
// recorded them, so nothing needs to poll while the events are on their way.
func (s *scene) follow(sent int) journeys {
	t := s.t
	t.within(patience, func() bool { return t.count(s.consuming, bystanderEffects) >= sent })
	gaveUp := time.Now()
	ordered := s.commitTimes(s.producing, fmt.Sprintf("orders WHERE n < %d", firstOfTrouble))
	applied := s.commitTimes(s.consuming, bystanderEffects)
	t.expect("bystanders' orders", len(ordered), sent)

	all := make(journeys, sent)
	for n := range all {
		end, done := applied[n]
		if !done {
			end = gaveUp
			t.late++
		}
		all[n] = journey{ordered[n], end}
	}
	if sent > 1 {
		t.remark = fmt.Sprintf("%d events waited %s ms (median), %s ms (p99), %s ms (longest)",
			sent, number(all.wait(50)), number(all.wait(99)), number(all.wait(100)))
	}
	return all
}

// commitTimes tells when each event's row was committed.
func (s *scene) commitTimes(pool *pgxpool.Pool, rows string) map[int]time.Time {
	var n int
	var committed time.Time
	times := map[int]time.Time{}
	must(pgx.ForEachRow(must(pool.Query(s.t.ctx, "SELECT n, pg_xact_commit_timestamp(xmin) FROM "+rows)), []any{&n, &committed}, func() error {
		times[n] = committed
		return nil
	}))
	return times
}

// verify checks that no event had two effects, and that each stream's effects are in order and without a gap.
func (s *scene) verify() {
	s.t.expect("repeated effects", query[int](s.t, s.consuming, "SELECT count(*) - count(DISTINCT n) FROM effects"), 0)
	s.t.expect("effects out of order", s.t.count(s.consuming, effectsOutOfOrder), 0)
}

// journey is an event's way from its commit to that of its effect, or to the moment when the run gave up on it.
type journey struct{ start, end time.Time }

func (j journey) wait() time.Duration { return j.end.Sub(j.start) }

type journeys []journey

// wait is a percentile of the waits, in milliseconds.
func (all journeys) wait(percentile int) float64 {
	if len(all) == 0 {
		check(errors.New("no bystander's event was sent: raise -scale"))
	}
	waits := make([]time.Duration, len(all))
	for i, j := range all {
		waits[i] = j.wait()
	}
	slices.Sort(waits)
	return milliseconds(waits[(len(waits)*percentile+99)/100-1])
}

func (all journeys) where(keep func(journey) bool) journeys {
	return slices.DeleteFunc(slices.Clone(all), func(j journey) bool { return !keep(j) })
}

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }
