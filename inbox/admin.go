package inbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"uuid"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/audit"
	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/schema"
)

var (
	// ErrNotMigrated means that the tables are missing, or do not fit this build.
	ErrNotMigrated = schema.ErrMismatch
	// ErrNoConsumer means that no consumer of that name has run on this database.
	ErrNoConsumer = errors.New("no such consumer")
	// ErrAlreadyApplied means that [Admin.Move] would go back over an event that
	// has had its turn. To apply history again, use a new consumer name.
	ErrAlreadyApplied = errors.New("cannot move back over an event that has had its turn")
)

// Admin is the operator's view of an inbox. It needs no running consumer.
//
// Every call is authorized for an actor and a tenant, or fails with
// [deadletter.ErrDenied], and sees only that tenant. [deadletter.AllTenants],
// or an empty tenant, asks for all of them. Decisions are audited.
type Admin struct {
	gate *audit.Gate[deadletter.Action]
}

type auditEntry = audit.Entry[deadletter.Action]

// NewAdmin returns an admin. Without an authorizer it denies everything.
func NewAdmin(pool *pgxpool.Pool, config deadletter.Config) (*Admin, error) {
	gate, err := audit.NewGate(pool, config.Schema, config.Authorizer, tables...)
	if err != nil {
		return nil, fmt.Errorf("inbox: %w", err)
	}
	return &Admin{gate: gate}, nil
}

func (a *Admin) sql(statement string) string { return a.gate.Schema.SQL(statement) }

// decide carries out a decision about one consumer.
func (a *Admin) decide(ctx context.Context, consumer string, entry auditEntry, act func(pgx.Tx) error) error {
	return a.gate.Explain(ctx, a.gate.Decide(ctx, entry, func(tx pgx.Tx) error {
		if err := a.requireConsumer(ctx, tx, consumer); err != nil {
			return err
		}
		return act(tx)
	}))
}

func (a *Admin) requireConsumer(ctx context.Context, tx pgx.Tx, consumer string) error {
	var exists bool
	err := tx.QueryRow(ctx, a.sql(`SELECT EXISTS (SELECT FROM waybill.consumers WHERE name = $1::text)`), consumer).Scan(&exists)
	if err == nil && !exists {
		return fmt.Errorf("%w: %q", ErrNoConsumer, consumer)
	}
	return err
}

func entryFor(decision deadletter.Decision, action deadletter.Action, tenant, subject string) auditEntry {
	return auditEntry{Actor: decision.Actor, Reason: decision.Reason, Action: action, Tenant: cmp.Or(tenant, deadletter.AllTenants), Subject: subject}
}

// Pause stops a consumer's handlers for one tenant, whose events are then
// parked, or for all, whose events then stay with the broker. Handlers that
// are already running finish.
func (a *Admin) Pause(ctx context.Context, decision deadletter.Decision, consumer, tenant string) error {
	entry := entryFor(decision, deadletter.ActionPause, tenant, "consumer "+consumer)
	return a.decide(ctx, consumer, entry, func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, a.sql(`
			INSERT INTO waybill.pauses (consumer, tenant_id) VALUES ($1::text, $2::text) ON CONFLICT DO NOTHING`), consumer, entry.Tenant)
		return err
	})
}

// Resume ends the [Admin.Pause] with the same arguments. A tenant that was
// paused by name stays paused when the whole consumer is resumed.
func (a *Admin) Resume(ctx context.Context, decision deadletter.Decision, consumer, tenant string) error {
	entry := entryFor(decision, deadletter.ActionResume, tenant, "consumer "+consumer)
	return a.decide(ctx, consumer, entry, func(tx pgx.Tx) error {
		// The delete waits for all who saw the pause, so the update finds what they parked.
		batch := &pgx.Batch{}
		batch.Queue(a.sql(`DELETE FROM waybill.pauses WHERE consumer = $1::text AND tenant_id = $2::text`), consumer, entry.Tenant)
		parked.QueueWakePaused(batch, a.gate.Schema, consumer, entry.Tenant)
		return tx.SendBatch(ctx, batch).Close()
	})
}

// Move sets a stream's position, so that the next event to apply is to+1. It
// needs a reason.
//
// Move forward past events that are gone for good; parked ones must be waived
// instead. Move back after a producer was restored to an earlier point: the
// forks above the new position are then applied in order.
//
// No event takes effect twice, so the stream would wait for ever at one that
// has. Move therefore goes back over such an event only if a fork is there to
// be number to+1. Otherwise it fails with [ErrAlreadyApplied].
func (a *Admin) Move(ctx context.Context, decision deadletter.Decision, consumer string, stream envelope.Stream, to int64) error {
	return a.move(ctx, decision, consumer, stream, to, false)
}

// MoveAfterRestore is [Admin.Move] on the caller's word that the producer was
// restored, and will give the numbers above to out again. It needs no fork.
func (a *Admin) MoveAfterRestore(ctx context.Context, decision deadletter.Decision, consumer string, stream envelope.Stream, to int64) error {
	return a.move(ctx, decision, consumer, stream, to, true)
}

func (a *Admin) move(ctx context.Context, decision deadletter.Decision, consumer string, stream envelope.Stream, to int64, restored bool) error {
	if err := cmp.Or(audit.NeedReason(deadletter.ActionMove, decision.Reason), checkStream(stream)); err != nil {
		return err
	}
	if to < 0 || to >= 1<<62 {
		return audit.Invalid("cannot move to position %d: it must be 0 or an event's sequence", to)
	}
	line := parked.Line(consumer, stream)
	entry := entryFor(decision, deadletter.ActionMove, stream.Tenant, fmt.Sprintf("consumer %s, stream %s, to %d", consumer, stream, to))
	return a.decide(ctx, consumer, entry, func(tx pgx.Tx) error {
		batch := &pgx.Batch{}
		batch.Queue(a.sql(`
			INSERT INTO waybill.positions AS p (line, last_sequence, consumer, source, topic, tenant_id, aggregate_id, moved_at)
			VALUES ($1::uuid, $2::int8, $3::text, $4::text, $5::text, $6::text, $7::text, now())
			ON CONFLICT (line) DO UPDATE
			SET previous_sequence = p.last_sequence, last_sequence = excluded.last_sequence,
				moved_at = CASE WHEN excluded.last_sequence > p.last_sequence THEN now() ELSE p.moved_at END,
				closed_at = CASE WHEN excluded.last_sequence >= p.last_sequence THEN p.closed_at END`),
			parked.UUID(line), to, consumer, stream.Source, stream.Topic, stream.Tenant, stream.Aggregate)
		a.queueRefuseSkipping(batch, line, stream, to)
		if !restored {
			a.queueRefuseApplied(batch, line, stream, to)
		}
		parked.QueueWakeForks(batch, a.gate.Schema, line, to)
		parked.QueueWake(batch, a.gate.Schema, line, to)
		return tx.SendBatch(ctx, batch).Close()
	})
}

// queueRefuseSkipping follows the statement that has moved the position.
func (a *Admin) queueRefuseSkipping(batch *pgx.Batch, line uuid.UUID, stream envelope.Stream, to int64) {
	batch.Queue(a.sql(`
		SELECT turn, is_parked FROM (
			SELECT turn, true AS is_parked FROM waybill.parked WHERE line = $1::uuid AND state <> 'waived' AND cause <> 'SEQUENCE_FORK'
			UNION ALL SELECT turn, false FROM waybill.backlog WHERE stream = $1::uuid) AS stored
		WHERE turn <= $2::int8 AND turn > (SELECT previous_sequence FROM waybill.positions WHERE line = $1::uuid)
		ORDER BY turn, is_parked DESC LIMIT 1`), parked.UUID(line), to,
	).QueryRow(func(row pgx.Row) error {
		var skipped int64
		var isParked bool
		switch err := row.Scan(&skipped, &isParked); {
		case errors.Is(err, pgx.ErrNoRows):
			return nil
		case err != nil:
			return err
		case isParked:
			return fmt.Errorf("event %d of %s is parked, not gone: move to %d, or waive it", skipped, stream, skipped-1)
		}
		return fmt.Errorf("event %d of %s is in the consumer's backlog, not gone: move to %d", skipped, stream, skipped-1)
	})
}

// queueRefuseApplied follows the statement that has moved the position.
func (a *Admin) queueRefuseApplied(batch *pgx.Batch, line uuid.UUID, stream envelope.Stream, to int64) {
	batch.Queue(a.sql(`
		SELECT coalesce(max(sequence), 0) FROM waybill.receipts
		WHERE line = $1::uuid AND sequence > 0 AND sequence > $2::int8
			AND sequence <= (SELECT previous_sequence FROM waybill.positions WHERE line = $1::uuid)
			AND NOT EXISTS (
				SELECT FROM waybill.parked WHERE line = $1::uuid AND turn = $2::int8 + 1 AND cause = 'SEQUENCE_FORK' AND state <> 'waived')`),
		parked.UUID(line), to,
	).QueryRow(func(row pgx.Row) error {
		var applied int64
		if err := row.Scan(&applied); err != nil || applied == 0 {
			return err
		}
		return fmt.Errorf("%w: event %d of %s would be a duplicate if it came again, and the stream would wait at it for ever",
			ErrAlreadyApplied, applied, stream)
	})
}

func checkStream(s envelope.Stream) error {
	return cmp.Or(audit.CheckIdentifier("source", s.Source), audit.CheckIdentifier("topic", s.Topic),
		audit.CheckIdentifier("tenantId", s.Tenant), audit.CheckIdentifier("aggregateId", s.Aggregate))
}

// Drop removes all that a retired consumer left: its positions, receipts,
// backlog and letters, open ones too. The audit trail stays. It needs a reason
// and authority over all tenants, and refuses a consumer that is running. If it
// is cut short, call it again.
func (a *Admin) Drop(ctx context.Context, decision deadletter.Decision, consumer string) error {
	if err := audit.NeedReason(deadletter.ActionDrop, decision.Reason); err != nil {
		return err
	}
	entry := entryFor(decision, deadletter.ActionDrop, "", "consumer "+consumer)
	if err := a.gate.Authorize(ctx, entry); err != nil {
		return err
	}
	err := a.gate.Transact(ctx, func(tx pgx.Tx) error {
		if err := a.requireStopped(ctx, tx, consumer); err != nil {
			return err
		}
		return a.gate.Record(ctx, tx, entry, audit.Requested)
	})
	// The events go before the receipts that keep them from taking effect again.
	if err == nil {
		err = parked.DeleteAllOf(ctx, a.gate.Pool, a.gate.Schema, consumer)
	}
	for _, table := range []string{"backlog", "receipts", "positions", "runs", "leases", "pauses", "replicas"} {
		if err == nil {
			err = pg.DeleteAll(ctx, a.gate.Pool, a.sql("waybill."+table), "consumer", consumer)
		}
	}
	if err != nil {
		return a.gate.Explain(ctx, err)
	}
	// The consumer's own row goes last, so that an unfinished drop can be repeated.
	return a.gate.Transact(ctx, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, a.sql(`DELETE FROM waybill.consumers WHERE name = $1::text`), consumer); err != nil {
			return err
		}
		return a.gate.Record(ctx, tx, entry, audit.Done)
	})
}

func (a *Admin) requireStopped(ctx context.Context, tx pgx.Tx, consumer string) error {
	if err := a.requireConsumer(ctx, tx, consumer); err != nil {
		return err
	}
	var running bool
	err := tx.QueryRow(ctx, a.sql(`
		SELECT EXISTS (SELECT FROM waybill.replicas WHERE consumer = $1::text AND seen_at > now() - $2::interval)`),
		consumer, pg.Timeout).Scan(&running)
	if running {
		return fmt.Errorf("consumer %q is running: stop all its replicas first", consumer)
	}
	return err
}

// PruneRequest says what [Admin.Prune] does.
type PruneRequest struct {
	// DryRun only counts.
	DryRun bool `json:"dryRun,omitzero"`
}

// Prune does now what running consumers do by themselves, for every consumer
// on the database, by the windows that each last ran with. It needs authority
// over all tenants and, unless it is a dry run, a reason.
func (a *Admin) Prune(ctx context.Context, decision deadletter.Decision, request PruneRequest) (total Pruned, err error) {
	entry := entryFor(decision, deadletter.ActionPrune, "", "inbox")
	if err := a.gate.Authorize(ctx, entry); err != nil {
		return total, err
	}
	if err := audit.NeedReason(entry.Action, entry.Reason); err != nil && !request.DryRun {
		return total, err
	}
	type windows struct {
		consumer string
		Retention
	}
	consumers, err := pg.Collect(ctx, a.gate.Pool, func(row pgx.CollectableRow) (w windows, err error) {
		err = row.Scan(&w.consumer, &w.Receipts, &w.ClosedLetters)
		return w, err
	}, a.sql(`SELECT name, keep_receipts, keep_closed_letters FROM waybill.consumers ORDER BY name`))
	step := countPrunable
	if !request.DryRun && err == nil {
		// First, since each batch commits by itself.
		step, err = prune, a.gate.Record(ctx, a.gate.Pool, entry, audit.Requested)
	}
	for _, c := range consumers {
		if err != nil {
			break
		}
		var pruned Pruned
		pruned, err = step(ctx, a.gate.Pool, a.gate.Schema, c.consumer, c.Retention)
		total = Pruned{total.Receipts + pruned.Receipts, total.Positions + pruned.Positions, total.Letters + pruned.Letters}
	}
	if !request.DryRun && err == nil {
		entry.Subject += fmt.Sprintf(": %d receipts, %d positions and %d letters removed", total.Receipts, total.Positions, total.Letters)
		err = a.gate.Record(ctx, a.gate.Pool, entry, audit.Done)
	}
	return total, a.gate.Explain(ctx, err)
}
