package deadletter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"uuid"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/audit"
	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/schema"
)

// ErrNotFound tells an operator of all tenants that there is no such letter.
// Anyone else gets [ErrDenied].
var ErrNotFound = errors.New("no such letter")

// ErrNotMigrated means that the tables are missing. The error that wraps it names the cure.
var ErrNotMigrated = schema.ErrMismatch

// Registry is the operator's view of one database's parked events, the
// relay's and the consumers' alike. It is safe for concurrent use.
type Registry struct {
	store
	gate          *audit.Gate[Action]
	maxEventBytes int
}

// NewRegistry returns a registry over the tables that outbox.Migrate or
// inbox.Migrate made. It does not touch the database.
func NewRegistry(pool *pgxpool.Pool, config Config) (*Registry, error) {
	gate, err := audit.NewGate(pool, config.Schema, config.Authorizer)
	if err != nil {
		return nil, err
	}
	if config.MaxEventBytes < 0 {
		return nil, fmt.Errorf("deadletter: Config.MaxEventBytes is %d; it must be positive, or 0 for the default", config.MaxEventBytes)
	}
	return &Registry{
		store:         store{pool, gate.Schema},
		gate:          gate,
		maxEventBytes: cmp.Or(config.MaxEventBytes, envelope.DefaultMaxBytes),
	}, nil
}

// Allowed reports whether actor may take action for tenant, so that a user
// interface can leave out what would be refused. It records nothing.
func (r *Registry) Allowed(ctx context.Context, actor string, action Action, tenant string) bool {
	return r.gate.Allow(ctx, actor, action, tenant) == nil
}

// target is what authority over a letter depends on. A letter that does not
// exist has no tenant, so only an operator of all tenants learns that.
type target struct {
	id, tenant, eventID string
	exists              bool
}

func (r *Registry) locate(ctx context.Context, letterID string) (target, error) {
	id, ok := canonicalID(letterID)
	if !ok {
		return target{}, nil
	}
	found, err := query(ctx, r.store, func(row pgx.CollectableRow) (target, error) {
		t := target{id: id, exists: true}
		err := row.Scan(&t.tenant, &t.eventID)
		return t, err
	}, `SELECT tenant_id, event_id FROM waybill.parked WHERE id = @id::uuid`, pgx.NamedArgs{"id": id})
	if len(found) == 0 {
		return target{id: id}, err
	}
	return found[0], err
}

func canonicalID(text string) (string, bool) {
	id, err := uuid.Parse(text)
	return id.String(), err == nil
}

// store runs the operators' statements.
type store struct {
	pool   *pgxpool.Pool
	schema *schema.Schema
}

// plannedForValues starts a batch whose statements are planned for their values,
// which is what drops the conditions of an unused filter.
func plannedForValues() *pgx.Batch {
	batch := &pgx.Batch{}
	batch.Queue(`SELECT set_config('plan_cache_mode', 'force_custom_plan', true)`)
	return batch
}

// query runs one statement in a transaction of its own, planned for its values.
// The statements in before come first.
func query[T any](ctx context.Context, s store, scan pgx.RowToFunc[T], sql string, args pgx.NamedArgs, before ...string) ([]T, error) {
	var all []T
	batch := plannedForValues()
	for _, statement := range before {
		batch.Queue(statement)
	}
	batch.Queue(s.schema.SQL(sql), args).Query(pg.Into(&all, scan))
	err := s.send(ctx, batch)
	return all, err
}

func (s store) send(ctx context.Context, batch *pgx.Batch) error {
	const undefinedTable, undefinedSchema = "42P01", "3F000"
	err := pg.Send(ctx, s.pool, batch)
	if code := pg.Code(err); code == undefinedTable || code == undefinedSchema {
		return fmt.Errorf("%w: schema %q has no Waybill tables: check its name, or run `waybill migrate` (%w)",
			ErrNotMigrated, s.schema.Name(), err)
	}
	return err
}
