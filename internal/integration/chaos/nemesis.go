package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/parcelflow/waybill/internal/retry"
)

const (
	strikePatience = 2 * time.Second
	// overtime bounds the wait for a kind of fault that keeps missing.
	overtime = 2 * time.Minute
)

// errMissed is a fault that found nothing to hit. It is not counted.
var errMissed = errors.New("missed")

func missedIf(err error) error {
	if err != nil {
		return fmt.Errorf("%w: %w", errMissed, err)
	}
	return nil
}

// fault does its harm, and returns when it has undone what does not mend by itself.
type fault struct {
	name   string
	weight int
	inject func(context.Context, *strike) error
}

// lane is faults that come one after another. Lanes run at once, so faults of different lanes overlap.
type lane struct {
	// rest is the longest pause between two.
	rest   time.Duration
	faults []fault
}

// strike is one try at a fault.
type strike struct {
	*rand.Rand
	detail string
}

func (s *strike) upTo(d time.Duration) time.Duration { return between(s.Rand, 0, d) }

func (s *strike) target(among []*process) *process {
	p := pick(s.Rand, among)
	s.detail = p.Name
	return p
}

func pick[T any](random *rand.Rand, among []T) T { return among[random.IntN(len(among))] }

func between(random *rand.Rand, low, high time.Duration) time.Duration {
	return low + time.Duration(random.Int64N(int64(high-low)))
}

func await[T any](ctx context.Context, from <-chan T) (value T, err error) {
	select {
	case value = <-from:
		return value, nil
	case <-ctx.Done():
		return value, ctx.Err()
	case <-time.After(strikePatience):
		return value, errMissed
	}
}

// injectFaults returns when the run's time is up and every fault is undone.
func (w *world) injectFaults(ctx context.Context, wanted *regexp.Regexp) error {
	end := time.Now().Add(w.duration)
	group, ctx := errgroup.WithContext(ctx)
	for i, l := range w.lanes() {
		if l.faults = slices.DeleteFunc(l.faults, func(f fault) bool { return !wanted.MatchString(f.name) }); len(l.faults) > 0 {
			group.Go(func() error { return w.runLane(ctx, l, rand.New(rand.NewPCG(w.seed, uint64(i))), end) })
		}
	}
	group.Go(func() error {
		for time.Now().Before(end) && !w.hasEnough.Load() && ctx.Err() == nil {
			retry.Sleep(ctx, 100*time.Millisecond)
		}
		return ctx.Err()
	})
	return group.Wait()
}

// runLane first lands each fault once, so that a short run has them all, and then draws by weight.
func (w *world) runLane(ctx context.Context, l lane, random *rand.Rand, end time.Time) error {
	var deck []fault
	for _, f := range l.faults {
		deck = append(deck, slices.Repeat([]fault{f}, f.weight)...)
	}
	random.Shuffle(len(l.faults), func(i, j int) { l.faults[i], l.faults[j] = l.faults[j], l.faults[i] })
	for i := 0; ; i++ {
		f, owed := pick(random, deck), i < len(l.faults)
		// A strike has numbers of its own, so that a miss does not change the plan.
		s := &strike{Rand: rand.New(rand.NewPCG(random.Uint64(), 0))}
		rest := s.upTo(l.rest)
		if owed {
			f, rest = l.faults[i], rest/2
		} else if time.Until(end) < rest || w.hasEnough.Load() {
			return nil
		}
		for {
			if !retry.Sleep(ctx, rest) {
				return ctx.Err()
			}
			began := time.Now()
			err := f.inject(ctx, s)
			w.journal.Printf("%s %s, began %s ago, error: %v", f.name, s.detail, time.Since(began).Round(time.Millisecond), err)
			if err == nil {
				w.tally.addFault(f.name)
			} else if !errors.Is(err, errMissed) || time.Since(end) > overtime {
				return fmt.Errorf("could not inject %q: %w", f.name, err)
			}
			if rest = 200 * time.Millisecond; err == nil || !owed {
				break
			}
		}
	}
}
