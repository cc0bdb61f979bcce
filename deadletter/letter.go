package deadletter

import (
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/pg"
)

// Letter is a parked event without its content. Of a message that did not
// decode, some fields are unknown, and so empty or 0.
type Letter struct {
	ID string `json:"id"`
	// Owner is a consumer's name, or [RelayOwner].
	Owner string `json:"owner"`
	State State  `json:"state"`
	Cause Cause  `json:"cause"`

	Stream envelope.Stream `json:"stream"`
	// Sequence is the number that the event has, and ExpectedSequence the one
	// that its consumer was waiting for.
	Sequence         int64  `json:"sequence"`
	ExpectedSequence int64  `json:"expectedSequence,omitzero"`
	EventID          string `json:"eventId"`
	EventType        string `json:"eventType"`
	EventVersion     int    `json:"eventVersion"`
	TraceID          string `json:"traceId"`
	// Digest is SHA-256, in hexadecimal, of the event as it came.
	Digest string `json:"digest"`

	// Attempts counts the failures that were charged to the retry policy.
	Attempts int  `json:"attempts"`
	Repaired bool `json:"repaired"`
	// Request is a decision that the owner has yet to carry out.
	Request Action `json:"request,omitzero"`
	// ReplayID names the latest decision.
	ReplayID string `json:"replayId,omitzero"`

	AppendedAt time.Time `json:"appendedAt,omitzero"`
	ParkedAt   time.Time `json:"parkedAt"`
	// DueAt is when the owner looks at the letter next, if it has planned to.
	DueAt    time.Time `json:"dueAt,omitzero"`
	ClosedAt time.Time `json:"closedAt,omitzero"`
}

const letterColumns = `p.id::text, p.owner, p.state, p.cause, p.source, p.topic, p.tenant_id, p.aggregate_id,
	p.sequence, p.expected_sequence, p.event_id, p.event_type, p.event_version, p.trace_id, encode(p.digest, 'hex'),
	p.attempts, p.repaired, coalesce(p.request, ''), coalesce(p.replay_id::text, ''),
	p.appended_at, p.parked_at, p.due_at, p.closed_at`

// fields returns where letterColumns go.
func (l *Letter) fields() []any {
	return []any{
		&l.ID, &l.Owner, &l.State, &l.Cause, &l.Stream.Source, &l.Stream.Topic, &l.Stream.Tenant, &l.Stream.Aggregate,
		&l.Sequence, &l.ExpectedSequence, &l.EventID, &l.EventType, &l.EventVersion, &l.TraceID, &l.Digest,
		&l.Attempts, &l.Repaired, &l.Request, &l.ReplayID,
		pg.UTC(&l.AppendedAt), pg.UTC(&l.ParkedAt), pg.UTC(&l.DueAt), pg.UTC(&l.ClosedAt),
	}
}

func scanLetter(row pgx.CollectableRow) (l Letter, err error) {
	err = row.Scan(l.fields()...)
	return l, err
}
