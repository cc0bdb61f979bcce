package store

import (
	"context"
	"slices"
	"time"
	"uuid"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/parcelflow/waybill/inbox/internal/schedule"
)

// Fetched is what an exchange brought. The answer lacks the events.
type Fetched struct {
	schedule.Answer
	Events []Loaded
	// DueIn has, for the tenants that were asked about, the wait for their next retry.
	DueIn map[string]time.Duration
}

// Exchange carries out the scheduler's order of that name. Loading has a
// transaction of its own, so that other replicas do not wait for it to lease.
func (s *Store) Exchange(ctx context.Context, x *schedule.Exchange, finished []Place) (f Fetched) {
	var first, second pgx.Batch
	var due []pgtype.UUID
	f.DueIn = map[string]time.Duration{}

	changesLeases := len(x.Release)+len(x.Renew)+len(x.Search)+len(x.Due) > 0
	if changesLeases || len(finished) > 0 {
		first.Queue(`SELECT ` + hastily + `, ` + planOnce)
	}
	s.queueFinish(&first, finished)
	if x.Count {
		s.queueWakeUnstarted(&first)
	}
	var from time.Time
	if x.Survey {
		from = s.horizon.next()
		s.queueFindHandled(&first, &second)
		s.queueSurvey(&first, x.Count, from, &f.Tenants)
		s.horizon.queueAdvance(&first, &f.Tenants)
	}
	if changesLeases {
		s.queueLeaseTurn(&first)
	}
	s.queueRelease(&first, uuids(x.Release))
	s.queueLease(&first, uuids(x.Renew))
	for _, want := range x.Search {
		s.queueSearch(&first, want, &f.Found)
	}
	for _, want := range x.Due {
		s.queueSearchDue(&first, want, &due, f.DueIn)
	}
	if first.Len() > 0 {
		if f.Err = s.send(ctx, &first); f.Err != nil {
			s.horizon = horizon{} // the next server may have other rows
			return f
		}
	}

	if woke := second.Len() > 0; woke {
		s.queueSurvey(&second, x.Count, from, &f.Tenants)
	}
	s.queueRefill(&second, x, &f)
	s.queueLoadDue(&second, due, &f.Events)
	if second.Len() > 0 {
		second.QueuedQueries = slices.Insert(second.QueuedQueries, 0, &pgx.QueuedQuery{SQL: `SELECT ` + planOnce})
		f.Err = s.send(ctx, &second)
	}
	return f
}

var refillSQL = backlogFront(`
	SELECT * FROM unnest($1::uuid[], $2::int8[]) AS asked(stream, most)
	WHERE ` + notHeld("leases", "asked.stream", "$4::uuid") + ` AND ` + notHeld("runs", "asked.stream", "$4::uuid"))

func (s *Store) queueRefill(batch *pgx.Batch, x *schedule.Exchange, f *Fetched) {
	if len(x.Refill) == 0 {
		return
	}
	batch.Queue(s.sql(refillSQL), uuids(x.Refill), x.RefillRows, loadBytes, s.holder).Query(func(rows pgx.Rows) error {
		front, err := pgx.CollectRows(rows, s.scanBacklog)
		hasRows := map[uuid.UUID]bool{}
		for _, row := range front {
			if hasRows[row.Place.Stream] = true; row.Event != nil {
				f.Events = append(f.Events, row)
			}
		}
		for _, stream := range x.Refill {
			if !hasRows[uuid.UUID(stream)] {
				f.Empty = append(f.Empty, stream)
			}
		}
		return err
	})
}
