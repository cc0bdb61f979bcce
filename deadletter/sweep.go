package deadletter

import (
	"context"
	"maps"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/internal/parked"
)

const sweepBatchSize = 500

// sweep changes many rows in stream order, a short transaction at a time.
type sweep struct {
	store
	// where selects the rows of a table named p.
	where string
	edit  parked.Edit
	args  pgx.NamedArgs
}

func (s sweep) count(ctx context.Context) (int64, error) {
	counts, err := query(ctx, s.store, pgx.RowTo[int64], `SELECT count(*) FROM waybill.parked p WHERE `+s.where, s.args)
	if err != nil {
		return 0, err
	}
	return counts[0], nil
}

// run calls changed with the number of rows in each transaction that commits.
func (s sweep) run(ctx context.Context, changed func(int)) error {
	type place struct {
		Tenant, Aggregate string
		Turn              int64
		ID                string
	}
	args := maps.Clone(s.args)
	args["limit"] = sweepBatchSize
	for {
		places, err := query(ctx, s.store, pgx.RowToStructByPos[place], `
			SELECT p.tenant_id, p.aggregate_id, p.turn, p.id::text
			FROM waybill.parked p
			WHERE `+s.where+`
				AND (@after_id::uuid IS NULL OR (p.tenant_id, p.aggregate_id, p.turn, p.id)
					> (@after_tenant::text, @after_aggregate::text, @after_turn::int8, @after_id::uuid))
			ORDER BY p.tenant_id, p.aggregate_id, p.turn, p.id
			LIMIT @limit::int4`, args)
		if err != nil || len(places) == 0 {
			return err
		}
		ids := make([]string, len(places))
		for i, place := range places {
			ids[i] = place.ID
		}
		if err := s.changeAll(ctx, ids, changed); err != nil {
			return err
		}
		last := places[len(places)-1]
		args["after_tenant"], args["after_aggregate"], args["after_turn"], args["after_id"] = last.Tenant, last.Aggregate, last.Turn, last.ID
	}
}

// changeAll never waits for one row while it holds another, so it cannot
// deadlock with an owner. Rows that were locked get a transaction each.
func (s sweep) changeAll(ctx context.Context, ids []string, changed func(int)) error {
	done, err := s.change(ctx, parked.Targets{IDs: ids, SkipLocked: true})
	if err != nil {
		return err
	}
	changed(len(done))
	slices.Sort(done)
	for _, id := range ids {
		if _, found := slices.BinarySearch(done, id); found {
			continue
		}
		one, err := s.change(ctx, parked.Targets{IDs: []string{id}})
		if err != nil {
			return err
		}
		changed(len(one))
	}
	return nil
}

// change returns the IDs of the rows that it changed. They may have changed
// since they were listed, so where is checked again.
func (s sweep) change(ctx context.Context, targets parked.Targets) ([]string, error) {
	targets.Where, targets.Args = s.where, s.args
	var edited []parked.Edited
	batch := plannedForValues()
	s.edit.Queue(batch, s.schema, targets, &edited)
	err := s.send(ctx, batch)
	ids := make([]string, len(edited))
	for i, row := range edited {
		ids[i] = row.LetterID
	}
	return ids, err
}
