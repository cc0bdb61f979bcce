package outbox

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
)

// One read stops at either limit, so memory does not depend on the backlog.
const (
	maxReadRows  = 2000
	maxReadBytes = 2 << 20
)

// record is one row of the log, on its way to the broker.
type record struct {
	envelope.Event
	position int64
	erased   bool
	// delivered is set, with no broker, if every consumer of its topic has read it.
	delivered bool
	result    bus.Result
}

func (r *record) sequenced() bool { return r.AggregateSequence != 0 }

func positionsOf(records []*record) []int64 {
	return mapped(records, func(r *record) int64 { return r.position })
}

// read returns the first events at the wanted positions, in position order, as
// one snapshot sees them. Unless server is empty, it fails on any other server.
func (db *database) read(ctx context.Context, wanted spans, maxRows int, server string) ([]*record, error) {
	return db.readTopics(ctx, wanted, nil, maxRows, server)
}

// readTopics is read for some topics, or for all if topics is nil. The record of
// any other topic's event has only its position.
func (db *database) readTopics(ctx context.Context, wanted spans, topics []string, maxRows int, server string) (records []*record, err error) {
	err = db.poll(ctx, func(rows pgx.Rows) (err error) {
		records, err = scanRecords(rows)
		return err
	}, `SELECT * FROM waybill.read_log($1::text::int8multirange, $2::text[], $3::int4, $4::int8, $5::text)`,
		wanted.String(), topics, maxRows, maxReadBytes, server)
	if err != nil {
		return nil, err
	}
	return records, db.rereadGarbled(ctx, records)
}

// scanRecords gives pgx its own types to fill, which spares it a wrapper for each value.
func scanRecords(rows pgx.Rows) (records []*record, err error) {
	var (
		row                    record
		appendedAt, occurredAt pgtype.Timestamptz
		texts                  string
	)
	_, err = pgx.ForEachRow(rows, []any{
		&row.position, &row.erased, &row.AggregateSequence, &appendedAt, &occurredAt, &row.EventVersion, &row.ClosesStream, &texts, &row.Data,
	}, func() error {
		if texts == "" {
			records = append(records, &record{position: row.position})
			return nil
		}
		r := row
		r.AppendedAt, r.OccurredAt = appendedAt.Time.UTC(), occurredAt.Time.UTC()
		if !r.setTexts(texts) {
			r.result.Err = errGarbled
		}
		if r.erased {
			r.Event = r.Marker()
		}
		records = append(records, &r)
		return nil
	})
	return records, err
}

// setTexts takes apart what the SQL function read_log has joined.
func (r *record) setTexts(texts string) (ok bool) {
	const separator = "\x1f"
	fields := r.textFields()
	if strings.Count(texts, separator) != len(fields) {
		return false
	}
	for _, field := range fields {
		*field, texts, _ = strings.Cut(texts, separator)
	}
	return r.setMetadata(texts)
}

func (r *record) textFields() [12]*string {
	return [...]*string{
		&r.EventID, &r.EventType, &r.Source, &r.Topic, &r.TenantID, &r.AggregateID, &r.ContentType,
		&r.TraceID, &r.TraceParent, &r.TraceState, &r.CorrelationID, &r.CausationID,
	}
}

// setMetadata keeps text that it cannot read under the empty key. That key is
// invalid, so an operator sees the text, and a replay cannot publish it.
func (r *record) setMetadata(text string) (ok bool) {
	if ok = text == "" || json.Unmarshal([]byte(text), &r.Metadata) == nil; !ok {
		r.Metadata = map[string]string{"": text}
	}
	return ok
}

var errGarbled = fmt.Errorf("%w: its row has a control character or unreadable metadata, which no writer stores", bus.ErrRejected)

// rereadGarbled reads, column by column, each row that could not be taken apart.
// It can then become a dead letter of its own stream, and stop no other.
func (db *database) rereadGarbled(ctx context.Context, records []*record) error {
	for _, r := range records {
		if r.result.Err == nil {
			continue
		}
		texts, err := one(ctx, db, pgx.RowTo[[]string], `
			SELECT ARRAY[event_id, event_type, source, topic, tenant_id, aggregate_id, content_type,
				trace_id, trace_parent, trace_state, correlation_id, causation_id, metadata]
			FROM waybill.events WHERE position = $1::int8`, r.position)
		if err != nil {
			return fmt.Errorf("the event at outbox position %d: %w", r.position, err)
		}
		for i, field := range r.textFields() {
			*field = texts[i]
		}
		r.setMetadata(texts[len(texts)-1])
		if r.erased {
			r.Event = r.Marker()
		}
	}
	return nil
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
