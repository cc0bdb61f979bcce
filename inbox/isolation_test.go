package inbox_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/pgtest"
)

// These tests time nothing. The trouble lasts until the others have got through.

var patient = inbox.Config{HandlerTimeout: time.Hour, ShutdownTimeout: time.Millisecond, Retry: never}

// serve runs a consumer, and returns a way to send it events.
type serve func(*inbox.Consumer) (send func(...bus.Message))

// onEachRoute runs a test behind a broker with one partition, and with events that are stored first.
func onEachRoute(t *testing.T, test func(t *testing.T, w *world, serve serve)) {
	t.Run("broker", func(t *testing.T) {
		w, broker := newWorld(t), membus.New()
		test(t, w, func(c *inbox.Consumer) func(...bus.Message) {
			w.start(c, broker)
			return func(messages ...bus.Message) {
				for i := range messages {
					messages[i].Key = "one partition"
				}
				w.publish(broker, messages...)
			}
		})
	})
	t.Run("stored", func(t *testing.T) {
		w := newWorld(t)
		test(t, w, func(c *inbox.Consumer) func(...bus.Message) {
			direct := inbox.NewDirect(c)
			w.start(c, direct)
			return func(messages ...bus.Message) { w.publish(direct, messages...) }
		})
	})
}

// hold keeps handlers waiting until it is opened.
type hold struct {
	waiting, most, entered atomic.Int32
	opened                 chan struct{}
}

func newHold() *hold { return &hold{opened: make(chan struct{})} }

func (h *hold) wait(ctx context.Context) error {
	h.entered.Add(1)
	for now := h.waiting.Add(1); now > h.most.Load(); {
		h.most.CompareAndSwap(h.most.Load(), now)
	}
	defer h.waiting.Add(-1)
	select {
	case <-h.opened:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (h *hold) awaitWaiting(t *testing.T, n int32) {
	t.Helper()
	pgtest.Eventually(t, func() bool { return h.waiting.Load() >= n }, "waiting for %d handlers", n)
}

// caller registers an outside call that writes an effect unless before fails.
func (w *world) caller(c *inbox.Consumer, before func(context.Context, orderEvent) error, options ...inbox.HandlerOption) *inbox.Consumer {
	inbox.HandleExternal(c, accepted, func(ctx context.Context, key string, e orderEvent) error {
		if err := before(ctx, e); err != nil {
			return err
		}
		_, err := w.pool.Exec(ctx, w.sql(insertEffect), e.EventID, key)
		return err
	}, options...)
	return c
}

func TestASlowStreamHoldsUpNoOther(t *testing.T) {
	onEachRoute(t, func(t *testing.T, w *world, serve serve) {
		slow := newHold()
		send := serve(w.consumer(patient, func(ctx context.Context, _ pgx.Tx, e orderEvent) error {
			if e.AggregateID == "o3" && e.TenantID == "tn-a" && e.AggregateSequence == 2 {
				return slow.wait(ctx)
			}
			return nil
		}))
		messages := grid("tn-a", 50, 4)
		send(messages[:150]...)
		w.await(148, `$.effects`)
		send(append(messages[150:], grid("tn-b", 10, 2)...)...)
		w.await(217, `$.effects`)
		w.await(3, `$.backlog`)
		assert.Zero(t, w.count(`$.parked`), "healthy work is no letter")

		close(slow.opened)
		w.await(0, `$.backlog`)
		w.requireOrder(220)
		assert.EqualValues(t, 1, slow.entered.Load(), "a slow handler is left to run")
	})
}

func TestAnOccasionalSlowHandlerIsNotCutShort(t *testing.T) {
	w := newWorld(t)
	var runs atomic.Int32
	w.apply(w.consumer(inbox.Config{}, func(ctx context.Context, tx pgx.Tx, e orderEvent) (err error) {
		if runs.Add(1); e.AggregateID == "o50" {
			_, err = tx.Exec(ctx, `SELECT pg_sleep(1.2)`)
		}
		return err
	}), grid("tn-a", 100, 1)...)
	w.requireOrder(100)
	assert.EqualValues(t, 100, runs.Load())
}

func TestEventsBehindOneThatWaitsForALockRunElsewhere(t *testing.T) {
	for _, kind := range []string{"Handle", "HandleQueued"} {
		t.Run(kind, func(t *testing.T) {
			onEachRoute(t, func(t *testing.T, w *world, serve serve) {
				unlock := w.lockRow()
				row := func(e orderEvent) int { return map[string]int{"o7": 1}[e.AggregateID] }
				c := w.bare(patient)
				if kind == "Handle" {
					inbox.Handle(c, accepted, func(ctx context.Context, tx pgx.Tx, e orderEvent) error {
						if _, err := tx.Exec(ctx, w.sql(waitsForLock), row(e)); err != nil {
							return err
						}
						return w.write(ctx, tx, e)
					})
				} else {
					inbox.HandleQueued(c, accepted, func(_ context.Context, b *pgx.Batch, e orderEvent) error {
						b.Queue(w.sql(waitsForLock), row(e))
						b.Queue(w.sql(insertEffect), e.EventID, "")
						return nil
					})
				}
				w.warmUp(c)
				send, messages := serve(c), grid("tn-a", 40, 3)
				send(messages[:80]...)
				w.await(78, `$.effects`)
				send(messages[80:]...)
				w.await(117, `$.effects`)
				unlock()
				w.await(120, `$.effects`)
				w.await(0, `$.backlog`)
				w.requireOrder(120)
				assert.Zero(t, w.count(`$.parked`))
			})
		})
	}
}

func TestATenantWhoseHandlersAllHangLeavesRoomForAnother(t *testing.T) {
	onEachRoute(t, func(t *testing.T, w *world, serve serve) {
		hung := newHold()
		send := serve(w.consumer(patient, func(ctx context.Context, _ pgx.Tx, e orderEvent) error {
			if e.TenantID == "tn-a" {
				return hung.wait(ctx)
			}
			return nil
		}))
		send(grid("tn-a", 300, 10)...)
		hung.awaitWaiting(t, 4)
		send(grid("tn-b", 10, 3)...)
		w.await(30, `$.effects`)
		assert.Zero(t, w.count(`$.parked`))
	})
}

func TestATenantWhoseCallsTimeOutLeavesRoomForAnother(t *testing.T) {
	for _, with := range []string{"new events", "only retries"} {
		t.Run(with, func(t *testing.T) {
			onEachRoute(t, func(t *testing.T, w *world, serve serve) {
				hung := newHold()
				var hangs atomic.Bool
				send := serve(w.caller(w.bare(patient), func(ctx context.Context, e orderEvent) error {
					switch {
					case e.TenantID != "tn-a":
						return nil
					case hangs.Load():
						return hung.wait(ctx)
					}
					time.Sleep(30 * time.Millisecond) // a timeout is slow, and then fails
					return context.DeadlineExceeded
				}))
				send(grid("tn-a", 100, 1)...)
				w.await(100, `$.parked`)
				hangs.Store(true)
				if with == "only retries" {
					w.exec(`UPDATE $.parked SET due_at = now()`)
				} else {
					for i := range 100 {
						send(msg(fmt.Sprintf("tn-a/new%d#1", i)))
					}
				}
				hung.awaitWaiting(t, 32)
				send(grid("tn-b", 10, 3)...)
				w.await(30, `$.effects`)
				assert.Less(t, hung.most.Load(), int32(64))
			})
		})
	}
}

func TestAHealthyEventIsAppliedAfterManyThatFail(t *testing.T) {
	w := newWorld(t)
	config := inbox.Config{Retry: inbox.RetryPolicy{MaxAttempts: 2, FirstDelay: time.Hour}}
	c := w.consumer(config, func(_ context.Context, _ pgx.Tx, e orderEvent) error {
		if e.AggregateID != "healthy" {
			return errBoom
		}
		return nil
	})
	w.apply(c, grid("tn-a", 200, 1)...)
	w.expect(c, msg("tn-b/o#1"), "retrying HANDLER_FAILED") // another tenant's streak is not its outage
	w.expect(c, msg("tn-a/healthy#1"), "applied")
	w.retryNow(c)
	w.retryNow(c)
	assert.Equal(t, 201, w.count(`$.parked WHERE cause = 'ATTEMPTS_EXHAUSTED'`))
}

func TestAnOutageSparesAttemptsForADayAtMost(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{Retry: inbox.RetryPolicy{MaxAttempts: 2, FirstDelay: time.Hour}}, func(context.Context, pgx.Tx, orderEvent) error { return errBoom })
	w.apply(c, grid("tn-a", 30, 1)...)
	w.retryNow(c)
	w.retryNow(c)
	require.Equal(t, 30, w.count(`$.parked WHERE cause = 'OUTAGE'`))
	w.exec(`UPDATE $.parked SET parked_at = now() - interval '25 hours'`)
	w.retryNow(c)
	w.retryNow(c)
	assert.Equal(t, 30, w.count(`$.parked WHERE cause = 'ATTEMPTS_EXHAUSTED'`))
}

func TestOtherTenantsPassABurst(t *testing.T) {
	for name, result := range map[string]func(orderEvent) error{
		"healthy": func(orderEvent) error { return nil },
		"half failing": func(e orderEvent) error {
			return []error{nil, errBoom}[e.AggregateID[len(e.AggregateID)-1]%2]
		},
	} {
		t.Run(name, func(t *testing.T) {
			onEachRoute(t, func(t *testing.T, w *world, serve serve) {
				const burst = 6000
				var handled atomic.Int32
				send := serve(w.consumer(patient, func(_ context.Context, _ pgx.Tx, e orderEvent) error {
					if e.TenantID != "tn-a" {
						return nil
					}
					handled.Add(1)
					time.Sleep(20 * time.Millisecond) // the handler's own work
					return result(e)
				}))
				send(append(grid("tn-a", burst, 1), grid("tn-b", 10, 3)...)...)
				w.await(30, `$.effects WHERE event_id LIKE 'tn-b%'`)
				assert.Less(t, handled.Load(), int32(burst/2))
			})
		})
	}
}

func TestOutsideCallsHaveSlotsOfTheirOwn(t *testing.T) {
	for name, test := range map[string]struct {
		workers, want int
		options       []inbox.HandlerOption
	}{
		"by default":      {want: 64},
		"with Workers":    {workers: 3, want: 3},
		"with their own":  {options: []inbox.HandlerOption{inbox.WithConcurrency(5)}, want: 5},
		"with both":       {workers: 2, options: []inbox.HandlerOption{inbox.WithConcurrency(80)}, want: 80},
		"beyond the pool": {workers: 20, want: 20},
	} {
		t.Run(name, func(t *testing.T) {
			w, calls := newWorld(t), newHold()
			c := w.caller(w.bare(inbox.Config{Workers: test.workers}), func(ctx context.Context, _ orderEvent) error { return calls.wait(ctx) }, test.options...)
			w.start(c, nil)
			require.NoError(t, c.Deliver(w.ctx, grid("tn-a", 100, 2)))
			calls.awaitWaiting(t, int32(test.want))
			assert.Equal(t, test.want, w.count(`$.runs`))
			assert.Zero(t, w.count(`$.parked`))
			close(calls.opened)
			w.await(0, `$.backlog`)
			w.requireOrder(200)
			assert.EqualValues(t, test.want, calls.most.Load())
		})
	}
	t.Run("only they take the option", func(t *testing.T) {
		w := newWorld(t)
		assert.Panics(t, func() { inbox.Handle(w.bare(inbox.Config{}), accepted, w.write, inbox.WithConcurrency(2)) })
		assert.Panics(t, func() { inbox.WithConcurrency(0) })
	})
}

func TestAHandlerOutlivesTheDeliveryThatBroughtItsEvent(t *testing.T) {
	w, slow := newWorld(t), newHold()
	c := w.consumer(patient, func(ctx context.Context, _ pgx.Tx, _ orderEvent) error { return slow.wait(ctx) })
	w.start(c, nil)
	ctx, cancel := context.WithCancel(w.ctx)
	messages := []bus.Message{msg("tn-a/o#1")}
	require.NoError(t, c.Deliver(ctx, messages))
	cancel()
	clear(messages[0].Body)
	slow.awaitWaiting(t, 1)
	require.NoError(t, c.Deliver(w.ctx, []bus.Message{msg("tn-a/o#2")}))
	close(slow.opened)
	w.await(2, `$.effects WHERE note = 'ok'`)
	assert.EqualValues(t, 2, slow.entered.Load())
}

func TestReplicasTakeDifferentStreamsOfTheBacklog(t *testing.T) {
	w := newWorld(t)
	var runs sync.Map
	var holds []*hold
	var c *inbox.Consumer
	for range 3 {
		h := newHold()
		c, holds = w.consumerOn(pgtest.Pool(t, poolOf(4)), patient, func(ctx context.Context, _ pgx.Tx, e orderEvent) error {
			_, twice := runs.LoadOrStore(e.EventID, true)
			assert.False(t, twice, e.EventID)
			return h.wait(ctx)
		}), append(holds, h)
		w.start(c, nil)
	}
	w.publish(inbox.NewDirect(c), grid("tn-a", 100, 3)...)
	for _, h := range holds {
		h.awaitWaiting(t, 2)
	}
	for _, h := range holds {
		close(h.opened)
	}
	w.await(0, `$.backlog`)
	w.requireOrder(300)
	w.await(0, `$.leases`)
}

func TestWhatAStoppedReplicaSetAsideIsFinishedByAnother(t *testing.T) {
	w, broker, hung := newWorld(t), membus.New(), newHold()
	stop := w.start(w.consumer(patient, func(ctx context.Context, _ pgx.Tx, _ orderEvent) error { return hung.wait(ctx) }), broker)
	w.publish(broker, slices.Concat(grid("tn-a", 10, 5), grid("tn-b", 2, 5))...)
	pgtest.Eventually(t, func() bool { return broker.Lag("fulfillment", "orders") == 0 })
	stop()
	assert.Equal(t, 60, w.count(`$.backlog`))
	assert.Zero(t, w.count(`$.leases`)+w.count(`$.runs`)+w.count(`$.parked`))

	w.drain(w.consumer(inbox.Config{}))
	w.requireOrder(60)
	assert.Zero(t, w.count(`$.backlog`))
}

func TestAnOutageOutlastsARestart(t *testing.T) {
	for _, kind := range []string{"transaction", "call", "transaction, after another tenant's success"} {
		t.Run(kind, func(t *testing.T) {
			w := newWorld(t)
			replica := func() *inbox.Consumer {
				config := inbox.Config{Retry: inbox.RetryPolicy{MaxAttempts: 3, FirstDelay: time.Hour}, OutageThreshold: 4}
				fail := func(e orderEvent) error {
					if e.TenantID == "tn-a" {
						return errBoom
					}
					return nil
				}
				if kind != "call" {
					return w.consumer(config, func(_ context.Context, _ pgx.Tx, e orderEvent) error { return fail(e) })
				}
				c := w.bare(config)
				inbox.HandleExternal(c, accepted, func(_ context.Context, _ string, e orderEvent) error { return fail(e) })
				return c
			}
			w.apply(replica(), grid("tn-a", 30, 1)...)
			require.Greater(t, w.count(`$.parked WHERE cause = 'OUTAGE'`), 20)
			next := replica()
			if strings.Contains(kind, "success") {
				w.expect(next, msg("tn-b/o#1"), "applied")
			}
			for range 4 {
				w.retryNow(next)
			}
			assert.Zero(t, w.count(`$.parked WHERE state = 'quarantined'`), "dead letters of an outage")
		})
	}
}
