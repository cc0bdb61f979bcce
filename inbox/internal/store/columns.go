package store

import (
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/parcelflow/waybill/inbox/internal/work"
	"github.com/parcelflow/waybill/internal/parked"
)

// columns has events' fields as the arrays that set-based statements take.
type columns struct {
	letters, lines, keys                      []pgtype.UUID
	sequences                                 []int64
	ids, sources, topics, tenants, aggregates []string
	digests                                   [][]byte
	appended                                  []pgtype.Timestamptz
}

func columnsOf(events []*work.Event) *columns {
	return &columns{
		letters:    column(events, func(e *work.Event) pgtype.UUID { return parked.UUID(e.LetterID) }),
		lines:      column(events, func(e *work.Event) pgtype.UUID { return parked.UUID(e.Line) }),
		keys:       column(events, func(e *work.Event) pgtype.UUID { return parked.UUID(e.Key()) }),
		sequences:  column(events, (*work.Event).Sequence),
		ids:        column(events, func(e *work.Event) string { return e.EventID }),
		sources:    column(events, func(e *work.Event) string { return e.Source }),
		topics:     column(events, func(e *work.Event) string { return e.Topic }),
		tenants:    column(events, func(e *work.Event) string { return e.TenantID }),
		aggregates: column(events, func(e *work.Event) string { return e.AggregateID }),
		digests:    column(events, func(e *work.Event) []byte { return e.Digest[:] }),
		appended:   column(events, func(e *work.Event) pgtype.Timestamptz { return parked.AppendedAt(&e.Header) }),
	}
}
