package inbox

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/retry"
)

const (
	beatInterval = time.Second
	// deadAfter is the silence that makes a replica count as crashed. A wrong
	// guess costs only speed: the next events run one at a time.
	deadAfter = 3 * time.Second
)

// replica is one Run, and its row in the replicas table.
type replica struct {
	*Consumer
	id            pgtype.UUID
	ready, paused atomic.Bool
}

func newReplica(c *Consumer) *replica { return &replica{Consumer: c, id: parked.UUID(uuid.New())} }

// keepBeating holds the replica's row until leave is called. It outlasts ctx,
// since handlers do.
func (r *replica) keepBeating(ctx context.Context) (leave func()) {
	// No handler may run before a crash would leave a trace.
	_ = r.persist(ctx, "join", r.beat) // it fails only when ctx ends
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stopped := make(chan struct{})
	stop := make(chan struct{})
	go func() {
		defer close(stopped)
		for beats := time.Tick(beatInterval); ; {
			select {
			case <-beats:
				r.warn(ctx, "report to the database", r.beat(ctx))
			case <-stop:
				r.warn(ctx, "sign off", r.signOff(ctx))
				return
			}
		}
	}()
	return func() {
		defer time.AfterFunc(2*time.Second, cancel).Stop()
		defer cancel()
		close(stop)
		<-stopped
	}
}

// beat is a single statement, to keep an idle consumer cheap.
func (r *replica) beat(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, pg.Timeout)
	defer cancel()
	conn, err := r.pool.Acquire(ctx)
	if err != nil {
		return err
	}
	defer conn.Release()
	report := r.telemetry.unreported()
	var paused bool
	err = conn.QueryRow(ctx, r.schema.SQL(`
		WITH beat AS (
			INSERT INTO waybill.replicas (id, consumer, seen_at) VALUES ($1::uuid, $2::text, clock_timestamp())
			ON CONFLICT (id) DO UPDATE SET seen_at = excluded.seen_at
		), report AS (
			UPDATE waybill.consumers SET duplicates = duplicates + $3::int8, lag = coalesce($4::interval, lag),
				last_applied_at = CASE WHEN $4::interval IS NULL THEN last_applied_at ELSE now() END
			WHERE name = $2::text AND ($3::int8 > 0 OR $4::interval IS NOT NULL)
		)
		SELECT EXISTS (SELECT FROM waybill.pauses WHERE consumer = $2::text AND tenant_id = '*')`),
		r.id, r.config.Name, report.duplicates, report.lag).Scan(&paused)
	if err != nil {
		r.telemetry.duplicates.Add(report.duplicates)
		pg.Abort(ctx, conn.Conn(), err)
		return err
	}
	r.paused.Store(paused)
	return nil
}

func (r *replica) signOff(ctx context.Context) error {
	_ = r.beat(ctx) // the last counts are not worth a failed sign-off
	batch := &pgx.Batch{}
	batch.Queue(r.schema.SQL(`DELETE FROM waybill.replicas WHERE id = $1::uuid`), r.id)
	return pg.Send(ctx, r.pool, batch)
}

// awaitPeers waits until each other replica has either beaten again or been
// silent too long. A crashed one may have been killed by an event that is
// about to be delivered here.
func (r *replica) awaitPeers(ctx context.Context) error {
	var since pgtype.Timestamptz
	for {
		var crashed, undecided bool
		batch := &pgx.Batch{}
		batch.Queue(r.schema.SQL(`
			WITH crashed AS (
				DELETE FROM waybill.replicas
				WHERE consumer = $1::text AND id <> $2::uuid AND seen_at < now() - $3::interval
				RETURNING id
			)
			SELECT coalesce($4::timestamptz, now()), EXISTS (SELECT FROM crashed), EXISTS (
				SELECT FROM waybill.replicas
				WHERE consumer = $1::text AND id <> $2::uuid AND id NOT IN (SELECT id FROM crashed)
					AND seen_at < coalesce($4::timestamptz, now()))`),
			r.config.Name, r.id, deadAfter, since,
		).QueryRow(func(row pgx.Row) error { return row.Scan(&since, &crashed, &undecided) })
		if err := pg.Send(ctx, r.pool, batch); err != nil {
			return err
		}
		if crashed {
			r.config.Logger.WarnContext(ctx, "a replica did not stop cleanly: the next events run one at a time")
			r.suspicion.begin()
		}
		if !undecided {
			return nil
		}
		if !retry.Sleep(ctx, beatInterval/10) {
			return ctx.Err()
		}
	}
}
