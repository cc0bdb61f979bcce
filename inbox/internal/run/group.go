package run

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/inbox/internal/decide"
	"github.com/parcelflow/waybill/inbox/internal/store"
	"github.com/parcelflow/waybill/inbox/internal/work"
	"github.com/parcelflow/waybill/internal/pg"
)

// ending is how a group's transaction ended.
type ending struct {
	err error
	// handlersRan says that the error came from a handler or the commit, and lost that the connection went.
	handlersRan, lost bool
}

// transact takes a group through one transaction: it locks the streams, decides,
// writes, and then runs the handlers. None of them may take longer than patience.
func (j *job) transact(ctx context.Context, g *decide.Group, patience time.Duration) (end ending) {
	s, err := j.openSession()
	if err != nil {
		return ending{err: err}
	}
	defer s.close()
	if end.err = j.lockAndWrite(ctx, s.conn, g); end.err == nil {
		end.handlersRan = slices.ContainsFunc(g.Steps, runsHandler)
		end.err = supervise(ctx, func(dog watchdog) error { return j.runHandlers(ctx, dog, s.conn, g, patience) })
	}
	if end.err != nil {
		end.lost = s.abort(ctx, end.err)
	}
	return end
}

func runsHandler(s *decide.Step) bool { return s.Action == decide.RunHandler }

func (j *job) lockAndWrite(ctx context.Context, conn *pgx.Conn, g *decide.Group) error {
	ctx, cancel := context.WithTimeout(ctx, pg.Timeout)
	defer cancel()
	var lock, write pgx.Batch
	var settings store.Settings
	j.runner.Store.QueueLock(&lock, g, &settings)
	if err := conn.SendBatch(ctx, &lock).Close(); err != nil {
		return err
	}
	j.runner.Rules.Plan(g, time.Now())
	j.runner.Store.QueueWrites(&write, g)
	j.runner.Store.QueueHandOver(&write, settings)
	return conn.SendBatch(ctx, &write).Close()
}

func (j *job) runHandlers(ctx context.Context, dog watchdog, conn *pgx.Conn, g *decide.Group, patience time.Duration) error {
	// The commit is not cut short with the handlers, since its outcome would be unknown.
	p, t := newPipeline(j.ctx, conn, func([]*work.Event) {}), &transaction{sent: true, claimed: true, guarded: true}
	p.open = []*transaction{t}
	for _, step := range g.Steps {
		if !runsHandler(step) {
			continue
		}
		timeout := min(step.Route.Handler.Timeout, patience)
		err := dog.limit(ctx, timeout, func(ctx context.Context) error {
			tx := &handlerTx{pipeline: p, transaction: t, ctx: ctx}
			if err := j.runner.callInTx(ctx, step.Event, tx); err != nil {
				return err
			}
			return p.add(ctx, t, tx.queued, timeout)
		})
		if err != nil {
			return err
		}
	}
	if err := p.flushOwn(dog); err != nil {
		return err
	}
	p.commit()
	return p.flushOwn(dog)
}
