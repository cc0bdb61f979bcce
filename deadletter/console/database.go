package console

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/audit"
	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/schema"
	"github.com/parcelflow/waybill/outbox"
)

// readTimeout keeps one silent database from holding up the page about all.
const readTimeout = 5 * time.Second

type database struct {
	Database
	schema   *schema.Schema
	registry *deadletter.Registry
	outbox   *outbox.Admin
	inbox    *inbox.Admin
}

func open(d Database, config deadletter.Config) (*database, error) {
	db := &database{Database: d}
	var errs [4]error
	db.schema, errs[0] = schema.New(d.Schema)
	db.registry, errs[1] = deadletter.NewRegistry(d.Pool, config)
	db.outbox, errs[2] = outbox.NewAdmin(d.Pool, config)
	db.inbox, errs[3] = inbox.NewAdmin(d.Pool, config)
	return db, cmp.Or(errs[:]...)
}

// status is one database at a glance.
type status struct {
	Letters deadletter.Summary `json:"letters"`
	// Outbox is nil if the database has none.
	Outbox    *outbox.Status `json:"outbox,omitzero"`
	Consumers []inbox.Status `json:"consumers,omitempty"`
}

func (db *database) status(ctx context.Context, actor, tenant string) (s status, err error) {
	if s.Letters, err = db.registry.Summary(ctx, actor, tenant); err != nil {
		return s, err
	}
	installed, err := db.schema.Versions(ctx, db.Pool)
	if _, has := installed["outbox"]; has && err == nil {
		s.Outbox = &outbox.Status{}
		*s.Outbox, err = db.outbox.Status(ctx, actor, tenant)
	}
	if _, has := installed["inbox"]; has && err == nil {
		s.Consumers, err = db.inbox.Status(ctx, actor, tenant)
	}
	return s, err
}

// passed returns the number up to which a letter's stream has left its owner.
func (db *database) passed(ctx context.Context, actor string, e deadletter.Evidence) (int64, error) {
	if e.Owner == deadletter.RelayOwner {
		// The relay parks all that follow a parked event, so those before the first went out.
		if i := slices.IndexFunc(e.Ahead, func(l deadletter.Letter) bool { return l.Sequence > 0 }); i >= 0 {
			return e.Ahead[i].Sequence - 1, nil
		}
		return e.Sequence - 1, nil
	}
	positions, err := db.inbox.Positions(ctx, actor, e.Owner, e.Stream)
	if err != nil {
		return 0, err
	}
	return positions[0].LastSequence, nil
}

// backlog returns the numbers of a letter's stream that its owner has set aside.
func (db *database) backlog(ctx context.Context, e deadletter.Evidence) ([]span, error) {
	if e.Owner == deadletter.RelayOwner {
		return nil, nil
	}
	return pg.Collect(ctx, db.Pool, pgx.RowToStructByPos[span], db.schema.SQL(`
		SELECT min(turn), max(turn) FROM (
			SELECT turn, turn - dense_rank() OVER (ORDER BY turn) AS run FROM waybill.backlog WHERE stream = $1::uuid) AS numbered
		GROUP BY run ORDER BY 1`), parked.UUID(parked.Line(e.Owner, e.Stream)))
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
	return deadletter.Ticket{}, audit.Invalid("the action is %.64q; it must be replay, repair or waive", action)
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

var errBulkAction = audit.Invalid("the action on many letters must be replay or waive")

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
