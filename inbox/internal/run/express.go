package run

import (
	"context"
	"sync/atomic"

	"github.com/parcelflow/waybill/inbox/internal/work"
)

// express gives each event a transaction of its own, and sends them all down
// one pipeline. After a failure it starts another for the other streams.
func (j *job) express(s *session, events []*work.Event) {
	for s.isUsable() {
		p := newPipeline(j.ctx, s.conn, j.applied)
		p.merges, p.carries = j.runner.merges, j.runner.carries
		// An abandoned handler's goroutine lives on, so it shares nothing else with this one.
		var current atomic.Pointer[work.Event]
		err := supervise(j.ctx, func(dog watchdog) error {
			for _, e := range events {
				if j.start(e) {
					current.Store(e)
					if err := j.pipe(dog, p, e); err != nil {
						return err
					}
				}
			}
			return p.flushOwn(dog)
		})
		if err == nil {
			return
		}
		j.afterBreak(s, p, current.Load(), err)
	}
}

// pipe puts one event's transaction into the pipeline.
func (j *job) pipe(dog watchdog, p *pipeline, e *work.Event) error {
	handler := e.Route.Handler
	t := &transaction{event: e}
	mustWait := handler != nil && handler.Kind != work.Queued && p.hasStream(e)
	if err := p.begin(t, j.runner.Store); err != nil {
		return err
	}
	if mustWait || !p.merges {
		if err := p.flushOwn(dog); err != nil {
			return err
		}
	}
	if handler != nil {
		err := dog.limit(j.ctx, handler.Timeout, func(ctx context.Context) error {
			tx := &handlerTx{pipeline: p, transaction: t, ctx: ctx}
			if err := j.runner.callInTx(ctx, e, tx); err != nil {
				return err
			}
			// A callback's error must come in time to stop the commit.
			if tx.hasCallbacks() || !p.merges {
				return tx.flush(ctx)
			}
			return p.add(ctx, t, tx.queued, handler.Timeout)
		})
		if err != nil {
			return err
		}
	}
	p.commit()
	if !p.merges {
		return p.flushOwn(dog)
	}
	return nil
}
