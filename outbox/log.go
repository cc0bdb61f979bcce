package outbox

import (
	"context"
	"encoding/json"
	"errors"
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
	result   bus.Result
}

func (r *record) sequenced() bool { return r.AggregateSequence != 0 }

func positionsOf(records []*record) []int64 {
	return mapped(records, func(r *record) int64 { return r.position })
}

// read returns the first events at the wanted positions, in position order, as
// one snapshot sees them. Unless server is empty, it fails on any other server.
func (db *database) read(ctx context.Context, wanted spans, maxRows int, server string) (records []*record, err error) {
	err = db.poll(ctx, func(rows pgx.Rows) (err error) {
		records, err = scanRecords(rows)
		return err
	}, `SELECT * FROM waybill.read_events($1::text::int8multirange, $2::int4, $3::int8, $4::text)`,
		wanted.String(), maxRows, maxReadBytes, server)
	return records, err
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
		r := row
		r.AppendedAt, r.OccurredAt = appendedAt.Time.UTC(), occurredAt.Time.UTC()
		if err := r.setTexts(texts); err != nil {
			return fmt.Errorf("the event at outbox position %d: %w", r.position, err)
		}
		if r.erased {
			r.Event = r.Marker()
		}
		records = append(records, &r)
		return nil
	})
	return records, err
}

// setTexts takes apart what the SQL function read_events has joined.
func (r *record) setTexts(texts string) error {
	const separator = "\x1f"
	fields := [...]*string{
		&r.EventID, &r.EventType, &r.Source, &r.Topic, &r.TenantID, &r.AggregateID, &r.ContentType,
		&r.TraceID, &r.TraceParent, &r.TraceState, &r.CorrelationID, &r.CausationID,
	}
	if strings.Count(texts, separator) != len(fields) {
		return errors.New("one of its texts has a control character, which no writer stores")
	}
	for _, field := range fields {
		*field, texts, _ = strings.Cut(texts, separator)
	}
	if texts == "" {
		return nil
	}
	return json.Unmarshal([]byte(texts), &r.Metadata)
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
