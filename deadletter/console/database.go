package console

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/parcelflow/waybill/deadletter"
)

// readTimeout keeps one silent database from holding up the page about all.
const readTimeout = 5 * time.Second

type database struct {
	Database
	registry *deadletter.Registry
}

func open(d Database, config deadletter.Config) (*database, error) {
	registry, err := deadletter.NewRegistry(d.Pool, config)
	return &database{Database: d, registry: registry}, err
}

func (db *database) decide(ctx context.Context, decision deadletter.Decision, action deadletter.Action, id string, repair deadletter.Repair) (deadletter.Ticket, error) {
	switch action {
	case deadletter.ActionReplay:
		return db.registry.Replay(ctx, decision, id)
	case deadletter.ActionWaive:
		return db.registry.Waive(ctx, decision, id)
	case deadletter.ActionRepair:
		return db.registry.Repair(ctx, decision, id, repair)
	}
	return deadletter.Ticket{}, invalid("the action is %.64q; it must be replay, repair or waive", action)
}

func (db *database) decideAll(ctx context.Context, decision deadletter.Decision, action deadletter.Action, filter deadletter.Filter, dryRun bool) (deadletter.BulkResult, error) {
	decide := db.registry.ReplayAll
	if action == deadletter.ActionWaive {
		decide = db.registry.WaiveAll
	} else if action != deadletter.ActionReplay {
		return deadletter.BulkResult{}, errBulkAction
	}
	return decide(ctx, decision, filter, deadletter.BulkOptions{DryRun: dryRun})
}

var errBulkAction = invalid("the action on many letters must be replay or waive")

// section is one database's part of an answer.
type section[T any] struct {
	Database string `json:"database"`
	// Error says why there is no Data.
	Error string `json:"error,omitzero"`
	Data  *T     `json:"data,omitzero"`
}

// readEach reads the request's databases at once. One that fails spoils only
// its own section, unless the fault is the request's.
func readEach[T any](r *request, read func(context.Context, *database) (T, error)) ([]section[T], error) {
	databases, err := r.databases()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(r.Context(), readTimeout)
	defer cancel()
	results, errs := make([]T, len(databases)), make([]error, len(databases))
	var reads sync.WaitGroup
	for i, db := range databases {
		reads.Go(func() { results[i], errs[i] = read(ctx, db) })
	}
	reads.Wait()

	sections := make([]section[T], len(databases))
	for i, err := range errs {
		sections[i].Database = databases[i].Name
		switch {
		case err == nil:
			sections[i].Data = &results[i]
		case errors.Is(err, deadletter.ErrDenied), errors.Is(err, deadletter.ErrInvalid):
			return nil, err
		default:
			_, sections[i].Error = r.explain(err)
		}
	}
	return sections, nil
}
