package deadletter

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/internal/audit"
	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/retry"
)

// Erasure says whose data to remove.
type Erasure struct {
	// Tenant is required, and cannot be [AllTenants].
	Tenant string
	// Aggregate narrows the erasure to one aggregate, in every topic. The
	// default is the whole tenant.
	Aggregate string
	// DryRun only counts.
	DryRun bool
}

// Erased counts what lost its content, or would in a dry run.
type Erased struct {
	Letters int64 `json:"letters"`
	// Events counts the outbox's, if the database has one.
	Events int64 `json:"events"`
}

// Erase removes the payloads, headers, trace IDs and error text of a tenant's or
// an aggregate's events so far from this database, and keeps late redeliveries
// of them from being stored or applied. Later events are not affected. An open
// letter is waived, and an unpublished event goes out as a marker, so that no
// stream is left waiting. The decision must have a reason.
//
// Tenant, aggregate and event IDs stay, with types, times and digests: they are
// what keeps a stream in order and recognises a redelivery.
//
// Erase is safe to repeat, and must be repeated after an error. It cannot find
// a malformed letter whose tenant, or whose aggregate if one is named, is unknown.
func (r *Registry) Erase(ctx context.Context, decision Decision, erasure Erasure) (Erased, error) {
	if erasure.Tenant == "" || erasure.Tenant == AllTenants {
		return Erased{}, audit.Invalid("an erasure must name one tenant")
	}
	filter := Filter{Tenant: erasure.Tenant, Aggregate: erasure.Aggregate}
	entry := audit.Entry[Action]{
		Actor: decision.Actor, Reason: decision.Reason, Action: ActionErase, Tenant: erasure.Tenant, Subject: filter.String(),
	}
	if err := r.gate.Authorize(ctx, entry); err != nil {
		return Erased{}, err
	}
	args, err := filter.args()
	if err != nil {
		return Erased{}, err
	}
	if erasure.DryRun {
		return r.countErasable(ctx, args)
	}
	if err := audit.NeedReason(ActionErase, decision.Reason); err != nil {
		return Erased{}, err
	}
	if args["erased_at"], err = r.bury(ctx, erasure, entry); err != nil {
		return Erased{}, err
	}
	var erased Erased
	if err = r.erasable(args).run(ctx, func(count int) { erased.Letters += int64(count) }); err == nil {
		erased.Events, err = r.walkOutbox(ctx, eraseEventsSQL, args)
	}
	if err != nil {
		return erased, fmt.Errorf("the erasure is not complete, so run it again: %w", err)
	}
	return erased, r.gate.Record(ctx, r.pool, entry, OutcomeDone)
}

// bury writes the tombstone. Its lock waits out the transactions that saw
// none, and makes new ones wait, so it is only ever asked for briefly.
func (r *Registry) bury(ctx context.Context, erasure Erasure, entry audit.Entry[Action]) (time.Time, error) {
	const tries, lockNotAvailable, deadlock = 30, "55P03", "40P01"
	for try := 1; ; try++ {
		patience := retry.Delay(try, 50*time.Millisecond, 2*time.Second)
		erasedAt, err := r.tryBury(ctx, erasure, entry, patience)
		if code := pg.Code(err); code != lockNotAvailable && code != deadlock {
			return erasedAt, err
		}
		if try == tries || !retry.Sleep(ctx, patience) {
			return erasedAt, fmt.Errorf("nothing was erased: a long transaction or a backup holds the erasures table, so try again later: %w", err)
		}
	}
}

func (r *Registry) tryBury(ctx context.Context, erasure Erasure, entry audit.Entry[Action], patience time.Duration) (erasedAt time.Time, err error) {
	ctx, cancel := context.WithTimeout(ctx, pg.Timeout)
	defer cancel()
	err = pgx.BeginTxFunc(ctx, r.pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		if err := r.gate.Record(ctx, tx, entry, OutcomeRequested); err != nil {
			return err
		}
		batch := &pgx.Batch{}
		batch.Queue(`SELECT set_config('lock_timeout', $1::text, true)`, fmt.Sprint(patience.Milliseconds()))
		batch.Queue(r.schema.SQL(`LOCK TABLE waybill.erasures IN ACCESS EXCLUSIVE MODE`))
		if err := tx.SendBatch(ctx, batch).Close(); err != nil {
			return err
		}
		return tx.QueryRow(ctx, r.schema.SQL(`
			INSERT INTO waybill.erasures AS e (tenant_id, aggregate_id, erased_at)
			VALUES ($1::text, $2::text, clock_timestamp())
			ON CONFLICT (tenant_id, aggregate_id) DO UPDATE SET erased_at = greatest(e.erased_at, excluded.erased_at)
			RETURNING erased_at`), erasure.Tenant, erasure.Aggregate).Scan(&erasedAt)
	})
	return erasedAt, err
}

// What was parked before the erasure goes too, whatever its producer's clock said.
func (r *Registry) erasable(args pgx.NamedArgs) sweep {
	return sweep{
		store: r.store,
		where: matchesFilter + ` AND least(p.parked_at, p.appended_at) <= @erased_at::timestamptz
			AND (p.message IS NOT NULL OR p.trace_id <> '' OR jsonb_path_exists(p.history, '$[*].error'))`,
		edit: parked.EraseContent(),
		args: args,
	}
}

func (r *Registry) hasOutbox(ctx context.Context) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, pg.Timeout)
	defer cancel()
	versions, err := r.schema.Versions(ctx, r.pool)
	_, has := versions["outbox"]
	return has, err
}

const eraseEventsSQL = `
	SELECT erased, next_position
	FROM waybill.erase_events(@tenant::text, @aggregate::text, @erased_at::timestamptz, @after::int8)`

const countEventsSQL = `
	SELECT count(*) FILTER (WHERE tenant_id = @tenant::text AND @aggregate::text IN ('', aggregate_id) AND NOT erased),
		CASE WHEN count(*) = 50000 THEN max(position) END
	FROM (SELECT * FROM waybill.events WHERE position > @after::int8 ORDER BY position LIMIT 50000) AS piece`

// walkOutbox repeats a statement, which returns a count and the position to go
// on from, until that is null. It returns the total.
func (r *Registry) walkOutbox(ctx context.Context, sql string, args pgx.NamedArgs) (total int64, err error) {
	if has, err := r.hasOutbox(ctx); !has {
		return 0, err
	}
	type step struct {
		Count int64
		Next  *int64
	}
	for after := new(int64); after != nil; {
		args["after"] = *after
		steps, err := query(ctx, r.store, pgx.RowToStructByPos[step], sql, args)
		if err != nil {
			return total, err
		}
		total, after = total+steps[0].Count, steps[0].Next
	}
	return total, nil
}

func (r *Registry) countErasable(ctx context.Context, args pgx.NamedArgs) (erased Erased, err error) {
	if args["erased_at"], err = r.now(ctx); err != nil {
		return erased, err
	}
	if erased.Letters, err = r.erasable(args).count(ctx); err != nil {
		return erased, err
	}
	erased.Events, err = r.walkOutbox(ctx, countEventsSQL, args)
	return erased, err
}
