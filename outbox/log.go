package outbox

import (
	"context"
	"encoding/json"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
)

// One read stops at either limit, so memory does not depend on the backlog.
const (
	maxReadRows  = 2000
	maxReadBytes = 4 << 20
)

// record is one row of the log, on its way to the broker.
type record struct {
	envelope.Event
	position int64
	erased   bool
	result   bus.Result
}

func (r *record) sequenced() bool { return r.AggregateSequence != 0 }

func positionsOf(records []*record) []int64 {
	return mapped(records, func(r *record) int64 { return r.position })
}

// read returns the first events at the wanted positions, in position order, as
// one snapshot sees them. Unless server is empty, it fails on any other server.
func (db *database) read(ctx context.Context, wanted spans, maxRows int, server string) (records []*record, err error) {
	err = db.poll(ctx, collectInto(&records, scanRecord), `
		SELECT position, erased, coalesce(sequence, 0), appended_at, occurred_at, event_version, closes_stream,
			event_id, event_type, source, topic, tenant_id, aggregate_id, content_type,
			trace_id, trace_parent, trace_state, correlation_id, causation_id, metadata, data
		FROM waybill.read_events($1::text::int8multirange, $2::int4, $3::int8, $4::text)`,
		wanted.String(), maxRows, maxReadBytes, server)
	return records, err
}

func scanRecord(row pgx.CollectableRow) (*record, error) {
	var r record
	var metadata string
	err := row.Scan(&r.position, &r.erased, &r.AggregateSequence, &r.AppendedAt, &r.OccurredAt, &r.EventVersion, &r.ClosesStream,
		&r.EventID, &r.EventType, &r.Source, &r.Topic, &r.TenantID, &r.AggregateID, &r.ContentType,
		&r.TraceID, &r.TraceParent, &r.TraceState, &r.CorrelationID, &r.CausationID, &metadata, &r.Data)
	if err != nil {
		return nil, err
	}
	r.AppendedAt, r.OccurredAt = r.AppendedAt.UTC(), r.OccurredAt.UTC()
	if metadata != "" {
		if err := json.Unmarshal([]byte(metadata), &r.Metadata); err != nil {
			return nil, fmt.Errorf("the metadata at outbox position %d: %w", r.position, err)
		}
	}
	if r.erased {
		r.Event = r.Marker()
	}
	return &r, nil
}

// readAll passes the events at some ascending positions to use, a read at a time.
func (db *database) readAll(ctx context.Context, positions []int64, use func([]*record) error) error {
	for len(positions) > 0 {
		page := positions[:min(len(positions), maxReadRows)]
		records, err := db.read(ctx, spansOf(page), maxReadRows, "")
		if err != nil {
			return err
		}
		done := page[len(page)-1]
		if len(records) > 0 {
			done = records[len(records)-1].position
			if err := use(records); err != nil {
				return err
			}
		}
		for len(positions) > 0 && positions[0] <= done {
			positions = positions[1:]
		}
	}
	return nil
}
