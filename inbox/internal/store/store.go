// Package store has a consumer's SQL, as named steps. It knows nothing of scheduling.
package store

import (
	"context"
	"strconv"
	"sync/atomic"
	"time"
	"uuid"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/inbox/internal/work"
	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/schema"
)

// Config is fixed for the life of a store.
type Config struct {
	Pool     *pgxpool.Pool
	Schema   *schema.Schema
	Consumer string
	Topics   []string
	// Isolation is the level that handlers run at.
	Isolation pgx.TxIsoLevel
	// LongestTimeout is how long a handler may leave its transaction idle.
	LongestTimeout time.Duration
	// StartAtFirstSeen wakes the streams that wait for their first event.
	StartAtFirstSeen bool
	Reader           Reader
	// LaneKinds has the [KindKey] of all that runs in each lane but the first, which takes the rest.
	LaneKinds [][]string
}

// Reader turns what was stored back into events.
type Reader interface {
	FromBacklog(*bus.Message) *work.Event
	FromRow(*parked.Row) *work.Event
	// Takes reports whether this replica handles or ignores a kind of event.
	Takes(topic, eventType string, version int) bool
}

// Store is one replica's access to its consumer's tables.
type Store struct {
	config Config
	// holder names this replica in leases and runs.
	holder pgtype.UUID
	// own is set while the store has connections of its own.
	own    atomic.Pointer[pgxpool.Pool]
	server atomic.Pointer[Server]
	// horizon belongs to [Store.Exchange], of which one runs at a time.
	horizon horizon

	// Every event needs these, so they are made once.
	begin, claimNext, idleLimit string
}

// New does not touch the database.
func New(config Config) *Store {
	idleLimit := min(config.LongestTimeout+5*time.Second, 24*time.Hour)
	return &Store{
		config: config, holder: parked.UUID(uuid.New()),
		begin:     "BEGIN ISOLATION LEVEL " + string(config.Isolation),
		claimNext: config.Schema.SQL(claimNextSQL),
		idleLimit: strconv.FormatInt(idleLimit.Milliseconds(), 10),
	}
}

func (s *Store) sql(statement string) string { return s.config.Schema.SQL(statement) }

// pool is for all statements that are not in a handler's transaction.
func (s *Store) pool() *pgxpool.Pool {
	if own := s.own.Load(); own != nil {
		return own
	}
	return s.config.Pool
}

func (s *Store) send(ctx context.Context, batch *pgx.Batch) error {
	return pg.Send(ctx, s.pool(), batch)
}

// An acknowledged event must survive a crash, whatever the database's default.
// What only tidies up, or shares work out, need not wait for the disk.
const (
	durably = `CASE WHEN current_setting('synchronous_commit') = 'off' THEN set_config('synchronous_commit', 'on', true) END`
	hastily = `set_config('synchronous_commit', 'off', true)`
)

// planOnce is for a transaction's statements that cost more to plan than to run.
const planOnce = `set_config('plan_cache_mode', 'force_generic_plan', true)`

// column returns one field of each row, as a statement's array argument.
func column[Row, Field any](rows []Row, field func(Row) Field) []Field {
	values := make([]Field, len(rows))
	for i, row := range rows {
		values[i] = field(row)
	}
	return values
}

func uuids[ID ~[16]byte](ids []ID) []pgtype.UUID {
	return column(ids, func(id ID) pgtype.UUID { return parked.UUID(id) })
}
