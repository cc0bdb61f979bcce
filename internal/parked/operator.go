package parked

import (
	"maps"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/internal/escaped"
	"github.com/parcelflow/waybill/internal/letter"
	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/schema"
)

// Edit is an operator's change to rows, whoever owns them.
type Edit struct {
	// sql follows a CTE "locked" of IDs, and returns an Edited for each.
	sql  string
	args pgx.NamedArgs
}

// Edited is a row that an [Edit] changed, and the decision that it got, if any.
type Edited struct{ LetterID, ReplayID string }

// Request records a decision on each row, for its owner to carry out, and in
// the audit trail. Only a repair has a correction.
func Request(actor, reason string, action letter.Action, correction *Repair) Edit {
	args := pgx.NamedArgs{
		"actor": escaped.Text(actor), "reason": escaped.Text(reason), "action": string(action), "repair": correction != nil,
	}
	if correction != nil {
		args["repair_body"], args["repair_version"] = correction.Body, correction.Version
		args["repair_headers"] = escaped.Message(bus.Message{Headers: correction.Headers})
	}
	return Edit{args: args, sql: `,
		requested AS (
			UPDATE waybill.parked p
			SET request = @action::text, replay_id = gen_random_uuid(), due_at = clock_timestamp(), revision = revision + 1,
				repaired = repaired OR @repair::bool,
				repair_body = CASE WHEN @repair::bool THEN @repair_body::bytea ELSE repair_body END,
				repair_version = CASE WHEN @repair::bool THEN nullif(@repair_version::int4, 0) ELSE repair_version END,
				repair_headers = CASE WHEN @repair::bool THEN @repair_headers::text ELSE repair_headers END
			WHERE p.id = ANY (ARRAY(SELECT id FROM locked))
			RETURNING id, tenant_id, event_id, replay_id, digest
		)
		INSERT INTO waybill.audit (actor, action, tenant_id, subject, reason, outcome, letter_id, replay_id, digest)
		SELECT @actor::text, @action::text, coalesce(nullif(tenant_id, ''), '*'), event_id, @reason::text, 'requested', id, replay_id, digest
		FROM requested
		RETURNING letter_id::text, replay_id::text`}
}

// EraseContent removes each row's content, and asks the owner of an open one to
// waive it. A running handler keeps its time.
func EraseContent() Edit {
	return Edit{sql: `
		UPDATE waybill.parked p SET ` + stripContent + `, trace_id = '',
			request = CASE WHEN closed_at IS NULL THEN 'waive' ELSE request END,
			due_at = CASE WHEN closed_at IS NULL AND cause <> 'RUNNING' THEN clock_timestamp() ELSE due_at END
		WHERE p.id = ANY (ARRAY(SELECT id FROM locked))
		RETURNING p.id::text, ''`}
}

// Targets is the rows that an [Edit] is for.
type Targets struct {
	IDs []string
	// Where is a condition on a table named p, which a row must still meet once
	// it is locked. Args has its values.
	Where string
	Args  pgx.NamedArgs
	// SkipLocked leaves out the rows that it would have to wait for.
	SkipLocked bool
}

// Queue adds the edit to a batch.
func (e Edit) Queue(batch *pgx.Batch, s *schema.Schema, targets Targets, edited *[]Edited) {
	args := pgx.NamedArgs{"ids": targets.IDs}
	maps.Copy(args, targets.Args)
	maps.Copy(args, e.args)
	lock := "FOR UPDATE"
	if targets.SkipLocked {
		lock += " SKIP LOCKED"
	}
	// IS TRUE hides the condition from the planner, which must go by the IDs.
	batch.Queue(s.SQL(`
		WITH locked AS (
			SELECT p.id FROM waybill.parked p
			WHERE p.id = ANY (@ids::uuid[]) AND (`+targets.Where+`) IS TRUE
			`+lock+`
		)`+e.sql), args).Query(pg.Into(edited, pgx.RowToStructByPos[Edited]))
}
