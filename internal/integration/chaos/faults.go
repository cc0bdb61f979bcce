package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/parcelflow/waybill/internal/integration/chaos/check"
	"github.com/parcelflow/waybill/internal/integration/servers"
	"github.com/parcelflow/waybill/internal/retry"
)

// lanes returns every fault. The weights keep those that stop everything for seconds rare enough for events to flow.
func (w *world) lanes() []lane {
	return []lane{
		{rest: 3 * time.Second, faults: []fault{
			{"process: SIGKILL of a writer or the operator", 16, w.signalling(syscall.SIGKILL, writerJob, operatorJob)},
			{"process: SIGKILL of a relay", 14, w.signalling(syscall.SIGKILL, relayJob)},
			{"process: SIGKILL of a consumer", 2, w.signalling(syscall.SIGKILL, consumerJob)},
			{"process: SIGSTOP of the active relay", 8, w.freezeActiveRelay},
			{"process: SIGSTOP of a consumer", 1, w.freezeConsumer},
		}},
		{rest: 5 * time.Second, faults: []fault{
			{"postgres: immediate stop", 3, w.crashPostgres},
			{"postgres: terminated backends", 30, w.terminateBackends},
			{"postgres: full pool", 18, w.fillPool},
			{"postgres: read-only", 8, w.turnReadOnly},
			{"postgres: failover", 1, w.failOver},
			{"postgres: stalled standby", 3, w.stallingStandby(w.restartStandby)},
			{"postgres: failover to a stalled standby", 1, w.stallingStandby(w.failOver)},
		}},
		{rest: 4 * time.Second, faults: []fault{
			{"broker: restart", 1, w.restartBroker},
			{"broker: rebalance", 8, w.signalling(syscall.SIGTERM, consumerJob)},
			{"broker: acknowledgement lost", 70, func(ctx context.Context, _ *strike) error {
				return w.brokerRoute.replies.spring(ctx, isProduceReply, false)
			}},
			{"network: broker cut", 6, func(ctx context.Context, s *strike) error { return w.brokerRoute.cut(ctx, s.upTo(time.Second)) }},
			{"network: broker delay", 14, func(ctx context.Context, s *strike) error { return delay(ctx, s, w.brokerRoute) }},
			{"network: broker goes silent", 1, func(context.Context, *strike) error { w.brokerRoute.silence(); return nil }},
		}},
		{rest: 1500 * time.Millisecond, faults: []fault{
			{"network: database cut", 50, func(ctx context.Context, s *strike) error {
				return s.target(w.processes).route.cut(ctx, s.upTo(time.Second))
			}},
			{"network: database delay", 30, func(ctx context.Context, s *strike) error { return delay(ctx, s, s.target(w.processes).route) }},
			{"network: database goes silent", 1, func(_ context.Context, s *strike) error {
				s.target(w.doing(writerJob, relayJob, consumerJob)).route.silence()
				return nil
			}},
			{"network: cut as COMMIT is sent", 30, func(ctx context.Context, s *strike) error {
				return s.target(w.doing(writerJob)).route.requests.spring(ctx, isCommitRequest, true)
			}},
			{"network: reply to COMMIT lost", 100, func(ctx context.Context, s *strike) error {
				return s.target(w.doing(writerJob, relayJob, consumerJob)).route.replies.spring(ctx, isCommitReply, false)
			}},
		}},
		{rest: 5 * time.Second, faults: []fault{
			{"poison: garbage on the topic", 40, w.produceGarbage},
			w.poison(check.BadBytes, 40), w.poison(check.TooLarge, 40), w.poison(check.Fails, 30),
			w.poison(check.Panics, 30), w.poison(check.Hangs, 10), w.poison(check.Exits, 1),
		}},
		{rest: 10 * time.Second, faults: []fault{
			{"load: slow handlers", 6, w.slowStreams},
			{"load: a tenant's handlers hang", 2, w.hangTenant},
			{"load: a tenant's burst", 2, w.burst},
		}},
	}
}

func (w *world) signalling(signal syscall.Signal, jobs ...string) func(context.Context, *strike) error {
	return func(_ context.Context, s *strike) error {
		if !s.target(w.doing(jobs...)).signal(signal) {
			return errMissed
		}
		return nil
	}
}

func freeze(ctx context.Context, p *process, d time.Duration) error {
	if !p.signal(syscall.SIGSTOP) {
		return errMissed
	}
	retry.Sleep(ctx, d)
	p.signal(syscall.SIGCONT)
	return nil
}

// freezeActiveRelay stops it as it publishes, and until its lease has run out.
func (w *world) freezeActiveRelay(ctx context.Context, s *strike) error {
	p, err := await(ctx, w.publishing)
	if err != nil {
		return err
	}
	return freeze(ctx, s.target([]*process{p}), 3*leaseDuration/2+s.upTo(time.Second))
}

func (w *world) freezeConsumer(ctx context.Context, s *strike) error {
	return freeze(ctx, s.target(w.doing(consumerJob)), time.Second+s.upTo(4*time.Second))
}

func (w *world) crashPostgres(ctx context.Context, _ *strike) error {
	if err := w.primary.Load().Crash(); err != nil {
		return err
	}
	return w.primary.Load().Start(ctx)
}

func (w *world) terminateBackends(ctx context.Context, s *strike) error {
	return w.administer(ctx, `SELECT pg_terminate_backend(pid) FROM pg_stat_activity
		WHERE application_name LIKE 'chaos-%' AND datname = '`+s.target(w.processes).Database+`'`)
}

func (w *world) fillPool(ctx context.Context, s *strike) error {
	p := s.target(w.doing(relayJob, consumerJob))
	p.signal(syscall.SIGUSR1)
	_, err := await(ctx, p.poolFull)
	return err
}

func (w *world) turnReadOnly(ctx context.Context, s *strike) error {
	if err := w.administer(ctx, `ALTER SYSTEM SET default_transaction_read_only = on`, `SELECT pg_reload_conf()`); err != nil {
		return err
	}
	retry.Sleep(ctx, 300*time.Millisecond+s.upTo(time.Second))
	return w.administer(ctx, `ALTER SYSTEM RESET default_transaction_read_only`, `SELECT pg_reload_conf()`)
}

// stallingStandby stops the standby, and for a while cancels every wait for it, as a timeout does. Each such commit
// reports success and is visible, though only the primary has it.
func (w *world) stallingStandby(then func(context.Context, *strike) error) func(context.Context, *strike) error {
	return func(ctx context.Context, s *strike) error {
		if err := w.standby.Crash(); err != nil {
			return err
		}
		for end := time.Now().Add(time.Second + s.upTo(time.Second)); time.Now().Before(end) && retry.Sleep(ctx, 50*time.Millisecond); {
			if err := w.administer(ctx, `SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'`); err != nil {
				return err
			}
		}
		return then(ctx, s)
	}
}

func (w *world) restartStandby(ctx context.Context, _ *strike) error { return w.standby.Start(ctx) }

// failOver crashes the primary under load, promotes the standby, and gives that a standby of its own.
func (w *world) failOver(ctx context.Context, _ *strike) (err error) {
	old, promoted := w.primary.Load(), w.standby
	if err := discard(old); err != nil {
		return err
	}
	if !promoted.Running() {
		w.lossyFailovers = append(w.lossyFailovers, time.Now())
		if err := promoted.Start(ctx); err != nil {
			return err
		}
	}
	w.primary.Store(promoted)
	w.standby = nil
	// Clients meet the standby before it takes writes.
	for _, p := range w.processes {
		err = errors.Join(err, p.route.redirect(promoted.Addr()))
	}
	if err := errors.Join(err, promoted.Promote(ctx)); err != nil {
		return err
	}
	w.standby, err = promoted.StartStandby(ctx, servers.Synchronous)
	return err
}

func (w *world) restartBroker(ctx context.Context, s *strike) error {
	if s.IntN(2) == 0 {
		w.kafka.Kill()
	} else if err := w.kafka.Stop(ctx); err != nil {
		return err
	}
	return w.kafka.Start(ctx)
}

func delay(ctx context.Context, s *strike, r *route) error {
	r.slow(ctx, 20*time.Millisecond+s.upTo(300*time.Millisecond), 500*time.Millisecond+s.upTo(time.Second))
	return nil
}

func (w *world) produceGarbage(ctx context.Context, s *strike) error {
	ctx, cancel := context.WithTimeout(ctx, strikePatience)
	defer cancel()
	body := fmt.Appendf(nil, "\x00\xff%d", rand.Uint64())
	return missedIf(w.log.ProduceSync(ctx, &kgo.Record{Topic: topic, Key: body, Value: body}).FirstErr())
}

// poison puts an event among healthy ones of its stream.
func (w *world) poison(poison check.Poison, weight int) fault {
	return fault{"poison: " + string(poison), weight, func(ctx context.Context, s *strike) error {
		o := newOrder(s.Rand, plainCommit, 3)
		o.poison = poison
		if poison != check.BadBytes && poison != check.TooLarge {
			o.victim, o.mendable = pick(s.Rand, consumers), s.IntN(2) == 0
		}
		s.detail = o.victim
		return missedIf(o.run(ctx, w.producer.Pool))
	}}
}
