package engine

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/parcelflow/waybill/inbox/internal/schedule"
	"github.com/parcelflow/waybill/inbox/internal/store"
)

// Beat reports that this replica lives, and learns of pauses and deaths.
func (g *Engine) Beat(ctx context.Context, startedAt time.Time) error {
	duplicates, lag := g.config.Observer.TakeCounts()
	pulse, err := g.config.Store.Beat(ctx, time.Since(startedAt),
		store.Counts{Duplicates: duplicates, Lag: pgtype.Interval{Microseconds: lag.Microseconds(), Valid: lag >= 0}})
	if err != nil {
		g.config.Observer.KeepDuplicates(duplicates)
		return err
	}
	if pulse.FoundDead {
		g.config.Observer.FoundDead(ctx)
	}
	g.pulse.Store(&pulse)
	g.tell(func(s *schedule.Scheduler, _ time.Time) { s.SetPaused(pulse.Paused) })
	return nil
}

// KeepBeating holds the replica's row until leave is called. It outlasts ctx, since handlers do.
func (g *Engine) KeepBeating(ctx context.Context, startedAt time.Time) (leave func()) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		for beats := time.Tick(store.BeatInterval); ; {
			select {
			case <-beats:
				g.config.Observer.Warn(ctx, "report to the database", g.Beat(ctx, startedAt))
			case <-stop:
				_ = g.Beat(ctx, startedAt) // the last counts are not worth a failed sign-off
				g.config.Observer.Warn(ctx, "sign off", g.config.Store.SignOff(ctx))
				return
			}
		}
	}()
	return func() {
		defer time.AfterFunc(tidyTime, cancel).Stop()
		defer cancel()
		close(stop)
		<-stopped
		g.pulse.Store(nil)
	}
}

// IsPaused reports whether an operator had paused the whole consumer at the last heartbeat.
func (g *Engine) IsPaused() bool {
	pulse := g.pulse.Load()
	return pulse != nil && pulse.Paused
}
