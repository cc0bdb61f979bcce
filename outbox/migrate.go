package outbox

import (
	"context"
	"embed"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/schema"
)

// DefaultSchema is "waybill". It holds the tables unless a config names another schema.
const DefaultSchema = schema.Default

//go:embed migrations/*.sql
var migrations embed.FS

var components = []schema.Component{parked.Tables, {Name: "outbox", Files: migrations}}

var errNilPool = errors.New("outbox: the pool is nil")

// Migrate creates or updates the outbox's tables, and moves their position
// sequence forward if a copy of the database left it behind. Every replica may
// call it at once. When nothing is missing, run-time grants are enough.
func Migrate(ctx context.Context, pool *pgxpool.Pool, schemaName string) error {
	db, err := newDatabase(pool, schemaName)
	if err != nil {
		return err
	}
	if err := db.schema.Migrate(ctx, pool, components...); err != nil {
		return err
	}
	return db.healSequence(ctx)
}

// Migrations returns what [Migrate] would apply to an empty database, as SQL
// by file name, for goose, golang-migrate or Atlas.
func Migrations(schemaName string) (map[string]string, error) {
	s, err := schema.New(schemaName)
	if err != nil {
		return nil, err
	}
	return s.Export(components...)
}

func (db *database) healSequence(ctx context.Context) error {
	if err := db.exec(ctx, `SELECT waybill.heal_sequence()`); err != nil {
		return fmt.Errorf("check the outbox's position sequence: %w", err)
	}
	return nil
}
