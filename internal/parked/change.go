package parked

import (
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/escaped"
	"github.com/parcelflow/waybill/internal/letter"
	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/schema"
)

// Change is one step of a row through the state machine.
type Change struct {
	// Row is the row as it shall be. Its Revision, Request, Decided and
	// HasHistory are still as they were loaded.
	Row Row
	// DueIn is when a retrying row is tried again.
	DueIn time.Duration
	// Failure, if not nil, joins the row's history.
	Failure error
	// Outcome is what the audit trail says became of a decision. The default
	// is the new state.
	Outcome string
	// RepairedDigest is the digest of a repaired event, for the audit trail.
	RepairedDigest *envelope.Digest
}

// Queue adds the change to a batch. For a stored row, the transaction must
// have locked it and found its revision unchanged, and must have turned
// enable_seqscan off, since these plans may be made on an empty table.
func (c *Change) Queue(batch *pgx.Batch, s *schema.Schema) {
	r := &c.Row
	switch {
	case r.Revision == 0:
		batch.Queue(s.SQL(insertSQL), c.insertArgs()...)
	case r.State == letter.Resolved && !r.HasHistory && !r.Decided && c.Failure == nil:
		// It only ever waited, so there is nothing to remember.
		batch.Queue(s.SQL(`DELETE FROM waybill.parked WHERE id = $1::uuid`), UUID(r.ID))
	default:
		batch.Queue(s.SQL(updateSQL), c.args()...)
		running := r.State == letter.Retrying && r.Cause == letter.Running
		answersRequest := r.Request != "" && !running
		if r.Decided && (answersRequest || r.State == letter.Resolved) {
			c.queueOutcome(batch, s)
		}
	}
}

// A trigger takes the content out of what is erased, and asks for it to be waived.
var insertSQL = `
	INSERT INTO waybill.parked (id, state, cause, due_at, line, turn,
		source, topic, tenant_id, aggregate_id, sequence, closes_stream, event_id, event_type, event_version,
		trace_id, appended_at, expected_sequence, attempts, deferrals, crashes, history, closed_at,
		owner, digest, message, body)
	VALUES ($1::uuid, $2::text, $3::text, clock_timestamp() + $4::interval, $5::uuid, $6::int8,
		$7::text, $8::text, $9::text, $10::text, $11::int8, $12::bool, $13::text, $14::text, $15::int4,
		$16::text, $17::timestamptz, $18::int8, $19::int4, $20::int4, $21::int4,
		CASE WHEN $22::bytea IS NULL THEN '[]'
			ELSE jsonb_build_array(jsonb_build_object('at', clock_timestamp(), 'cause', $3::text, 'error', ` + pg.StorableText("$22") + `)) END,
		CASE WHEN $2::text IN ('resolved', 'waived') THEN clock_timestamp() END,
		$23::text, $24::bytea, $25::text, $26::bytea)`

// A request stays while its event runs, so that its outcome is the run's.
var updateSQL = `
	UPDATE waybill.parked SET revision = revision + 1, state = $2::text, cause = $3::text,
		due_at = clock_timestamp() + $4::interval, line = $5::uuid, turn = $6::int8,
		source = $7::text, topic = $8::text, tenant_id = $9::text, aggregate_id = $10::text,
		sequence = $11::int8, closes_stream = $12::bool, event_id = $13::text, event_type = $14::text,
		event_version = $15::int4, trace_id = $16::text, appended_at = $17::timestamptz,
		expected_sequence = $18::int8, attempts = $19::int4, deferrals = $20::int4, crashes = $21::int4,
		history = CASE WHEN $22::bytea IS NULL THEN history
			ELSE CASE WHEN jsonb_array_length(history) < 25 THEN history ELSE history - 1 END
				|| jsonb_build_object('at', clock_timestamp(), 'cause', $3::text, 'error', ` + pg.StorableText("$22") + `) END,
		closed_at = CASE WHEN $2::text IN ('resolved', 'waived') THEN coalesce(closed_at, clock_timestamp()) END,
		request = CASE WHEN $2::text = 'retrying' AND $3::text = 'RUNNING' THEN request END
	WHERE id = $1::uuid`

func (c *Change) args() []any {
	r, h := &c.Row, &c.Row.Header
	var dueIn pgtype.Interval
	if r.State == letter.Retrying || r.State == letter.Waiting && r.Cause == letter.Queued {
		dueIn = pgtype.Interval{Microseconds: c.DueIn.Microseconds(), Valid: true}
	}
	var line pgtype.UUID
	if r.InLine {
		line = UUID(r.Line())
	}
	var failure []byte
	if c.Failure != nil {
		failure = []byte(escaped.Text(c.Failure.Error()))
	}
	return []any{
		UUID(r.ID), string(r.State), string(r.Cause), dueIn, line, r.Turn,
		h.Source, h.Topic, h.TenantID, h.AggregateID, h.AggregateSequence, h.ClosesStream, h.EventID, h.EventType, h.EventVersion,
		h.TraceID, AppendedAt(h), r.ExpectedSequence, r.Attempts, r.Deferrals, r.Crashes, failure,
	}
}

func (c *Change) insertArgs() []any {
	r := &c.Row
	if r.Message == nil {
		return append(c.args(), r.Owner, r.Digest[:], nil, nil)
	}
	return append(c.args(), r.Owner, r.Digest[:], escaped.Message(*r.Message), r.Message.Body)
}

func (c *Change) queueOutcome(batch *pgx.Batch, s *schema.Schema) {
	outcome := c.Outcome
	if outcome == "" {
		outcome = string(c.Row.State)
	}
	var repairedDigest []byte
	if c.RepairedDigest != nil {
		repairedDigest = c.RepairedDigest[:]
	}
	batch.Queue(s.SQL(`
		INSERT INTO waybill.audit (actor, action, tenant_id, subject, outcome, letter_id, replay_id, digest, repaired_digest)
		SELECT owner, 'outcome', coalesce(nullif(tenant_id, ''), '*'), event_id, $2::text, id, replay_id, digest, $3::bytea
		FROM waybill.parked WHERE id = $1::uuid`), UUID(c.Row.ID), outcome, repairedDigest)
}

// UUID is the form of a key that pgx sends in binary, and in every query mode.
func UUID(id [16]byte) pgtype.UUID { return pgtype.UUID{Bytes: id, Valid: true} }

// AppendedAt is the time that erasure and expiry go by. An event from another
// system has only its occurred-at, or no time at all.
func AppendedAt(h *envelope.Header) pgtype.Timestamptz {
	at := h.AppendedAt
	if at.IsZero() {
		at = h.OccurredAt
	}
	return pgtype.Timestamptz{Time: at, Valid: !at.IsZero()}
}
