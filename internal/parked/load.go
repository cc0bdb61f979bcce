package parked

import (
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/internal/escaped"
)

// Columns is the select list, over a table named p, that [Scan] reads.
const Columns = `p.id, p.owner, p.revision, p.state, p.cause, p.due_at IS NOT NULL, p.line IS NOT NULL, p.turn,
	p.source, p.topic, p.tenant_id, p.aggregate_id, p.sequence, p.closes_stream,
	p.event_id, p.event_type, p.event_version, p.trace_id, p.appended_at, p.digest, p.expected_sequence,
	p.message, p.body, p.repaired, p.repair_headers, p.repair_body, coalesce(p.repair_version, 0),
	p.attempts, p.deferrals, p.crashes, now() - p.parked_at, p.history <> '[]', coalesce(p.request, ''), p.replay_id IS NOT NULL`

// Scan reads [Columns], for use with [pgx.CollectRows].
func Scan(row pgx.CollectableRow) (*Row, error) {
	var (
		r                      Row
		h                      = &r.Header
		appendedAt             *time.Time
		digest, body           []byte
		message, repairHeaders *string
		repaired               bool
		age                    time.Duration
		repair                 Repair
	)
	err := row.Scan((*[16]byte)(&r.ID), &r.Owner, &r.Revision, &r.State, &r.Cause, &r.Scheduled, &r.InLine, &r.Turn,
		&h.Source, &h.Topic, &h.TenantID, &h.AggregateID, &h.AggregateSequence, &h.ClosesStream,
		&h.EventID, &h.EventType, &h.EventVersion, &h.TraceID, &appendedAt, &digest, &r.ExpectedSequence,
		&message, &body, &repaired, &repairHeaders, &repair.Body, &repair.Version,
		&r.Attempts, &r.Deferrals, &r.Crashes, &age, &r.HasHistory, &r.Request, &r.Decided)
	if err != nil {
		return nil, err
	}
	r.ParkedAt = time.Now().Add(-age)
	copy(r.Digest[:], digest)
	if appendedAt != nil {
		h.AppendedAt = appendedAt.UTC()
	}
	if message != nil {
		parsed, err := escaped.ParseMessage(*message, body)
		if err != nil {
			return nil, err
		}
		r.Message = &parsed
	}
	if repairHeaders != nil {
		parsed, err := escaped.ParseMessage(*repairHeaders, nil)
		if err != nil {
			return nil, err
		}
		repair.Headers = parsed.Headers
	}
	if repaired {
		r.Repair = &repair
	}
	return &r, nil
}
