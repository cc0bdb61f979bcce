package run

import (
	"context"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/pg"
)

// hookSlots is how many calls of OnQuarantine run at once. Only past that do jobs wait for them.
const hookSlots = 64

// notify calls OnQuarantine with no stream, slot or connection held.
func (j *job) notify(notices []deadletter.Notice) {
	j.runner.hooks <- struct{}{}
	j.notifying.Go(func() {
		defer func() { <-j.runner.hooks }()
		for _, notice := range notices {
			err := supervise(j.ctx, func(dog watchdog) error {
				return dog.limit(j.ctx, pg.Timeout, func(ctx context.Context) error {
					j.runner.OnQuarantine(ctx, notice)
					return nil
				})
			})
			if err != nil {
				j.runner.Observer.HookFailed(j.ctx, notice, err)
			}
		}
	})
}
