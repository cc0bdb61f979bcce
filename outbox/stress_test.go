package outbox_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/outbox"
)

// Writers commit, commit late and roll back, while two relays take the lease
// from each other, restart, and meet a broker that fails in every way.
func TestEveryCommittedEventArrivesInStreamOrder(t *testing.T) {
	t.Parallel()
	for seed := range uint64(2) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			f := setUp(t, func(c *pgxpool.Config) { c.MaxConns = 24 })
			var mu sync.Mutex
			dice := rand.New(rand.NewPCG(seed, 0))
			oneIn := func(n int) bool {
				mu.Lock()
				defer mu.Unlock()
				return dice.IntN(n) == 0
			}
			f.bus.SetFaults(membus.Faults{
				LoseAck: func(bus.Message) bool { return oneIn(150) },
				PublishError: func(bus.Message) error {
					switch {
					case oneIn(100):
						return errNoTopic
					case oneIn(500):
						return bus.ErrBrokerDown
					}
					return nil
				},
			})

			chaos, calm := context.WithCancel(t.Context())
			defer calm()
			var relays, writers errgroup.Group
			for i := range 2 {
				relay := f.relay(outbox.RelayConfig{LeaseDuration: 100 * time.Millisecond})
				relays.Go(func() (err error) {
					for err == nil && chaos.Err() == nil {
						life, end := context.WithTimeout(chaos, time.Duration(500+i*900)*time.Millisecond)
						err = relay.Run(life)
						end()
					}
					return err
				})
			}
			var committed atomic.Int64
			for w := range uint64(6) {
				writers.Go(func() error { return f.write(rand.New(rand.NewPCG(seed, w+1)), 150, &committed) })
			}
			require.NoError(t, writers.Wait())
			f.heal()
			calm()
			require.NoError(t, relays.Wait())
			require.NotEmpty(t, f.letters(), "the run met failures")
			f.drain()

			assert.EqualValues(t, committed.Load(), f.count(`waybill.events`))
			assert.EqualValues(t, committed.Load(), f.count(`waybill.publications, unnest(offsets)`), "each has its evidence once")
			f.requireInOrder("orders")
			f.requireInOrder("bills")
		})
	}
}

func (f *fixture) write(dice *rand.Rand, transactions int, committed *atomic.Int64) error {
	ctx, errUndo := f.t.Context(), errors.New("undo")
	for range transactions {
		drafts := make([]envelope.Draft, 1+dice.IntN(3))
		for i := range drafts {
			drafts[i] = draft([]envelope.Definition[string]{noted, billed}[dice.IntN(2)], "tn-a", fmt.Sprint(dice.IntN(25)), "")
			drafts[i].Unsequenced = dice.IntN(20) == 0
		}
		err := pgx.BeginFunc(ctx, f.pool, func(tx pgx.Tx) error {
			_, err := f.writer.Append(ctx, tx, drafts...)
			switch roll := dice.IntN(100); {
			case err != nil:
			case roll < 15:
				err = errUndo
			case roll < 30:
				time.Sleep(time.Duration(dice.IntN(80)) * time.Millisecond) // a late commit
			case roll < 33:
				_, err = f.pool.Exec(ctx, f.sql(`UPDATE waybill.lease SET expires_at = now(), holder = NULL`))
			}
			return err
		})
		if err == nil {
			committed.Add(int64(len(drafts)))
		} else if !errors.Is(err, errUndo) {
			return err
		}
	}
	return nil
}
