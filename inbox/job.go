package inbox

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"github.com/google/uuid"
	"golang.org/x/sync/errgroup"
)

// job is whatever arrived together. Workers take it a few streams at a time.
type job struct {
	mu sync.Mutex
	// streams has each stream's deliveries in order, with a tenant's streams together.
	streams [][]*delivery
	// fairShare keeps one worker from taking all of a small job.
	fairShare int
	woken     []uuid.UUID
}

// process brings every delivery that has no outcome yet to a durable one, and
// returns the streams in which parked rows became due. New transactions begin
// until stop ends, and those in flight go on until ctx does.
func (c *Consumer) process(ctx, stop context.Context, deliveries []*delivery) ([]uuid.UUID, error) {
	j, copies := newJob(deliveries, c.config.Workers)
	var workers errgroup.Group
	for range min(c.config.Workers, len(j.streams)) {
		workers.Go(func() error { return (&worker{Consumer: c, job: j}).run(ctx, stop) })
	}
	err := workers.Wait()
	for second, first := range copies {
		if second.outcome = first.outcome; first.outcome.Result != "" && !first.outcome.Result.isParked() {
			second.outcome = Outcome{Result: Duplicate}
			c.telemetry.count(ctx, second.outcome, 1)
		}
	}
	return j.woken, err
}

// newJob also returns the deliveries that are exact copies of others in the job.
func newJob(deliveries []*delivery, workers int) (j *job, copies map[*delivery]*delivery) {
	j, copies = &job{}, map[*delivery]*delivery{}
	byLetter := make(map[uuid.UUID]*delivery, len(deliveries))
	byLine := make(map[uuid.UUID]int, len(deliveries))
	for _, d := range deliveries {
		if d.outcome.Result != "" {
			continue
		}
		if first := byLetter[d.letterID]; first != nil {
			copies[d] = first
			continue
		}
		byLetter[d.letterID] = d
		i, known := byLine[d.line]
		if !known {
			i, byLine[d.line], j.streams = len(j.streams), len(j.streams), append(j.streams, nil)
		}
		j.streams[i] = append(j.streams[i], d)
	}
	for _, stream := range j.streams {
		slices.SortStableFunc(stream, func(a, b *delivery) int { return cmp.Compare(a.sequence(), b.sequence()) })
	}
	slices.SortStableFunc(j.streams, func(a, b []*delivery) int { return cmp.Compare(a[0].event.TenantID, b[0].event.TenantID) })
	j.fairShare = (len(byLetter) + workers - 1) / workers
	return j, copies
}

// take returns whole streams with about n deliveries in all, of one tenant unless mixed.
func (j *job) take(n int, mixTenants bool) (taken []*delivery) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for len(j.streams) > 0 && len(taken) < min(n, j.fairShare) {
		next := j.streams[0]
		if len(taken) > 0 && !mixTenants && next[0].event.TenantID != taken[0].event.TenantID {
			break
		}
		taken, j.streams = append(taken, next...), j.streams[1:]
	}
	return taken
}

func (j *job) noteWoken(lines []uuid.UUID) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.woken = append(j.woken, lines...)
}
