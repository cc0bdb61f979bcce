package outbox

import (
	"context"
	"embed"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/schema"
)

// DefaultSchema is "waybill". It holds the tables unless a config names another schema.
const DefaultSchema = schema.Default

//go:embed migrations/*.sql
var migrations embed.FS

var components = []schema.Component{parked.Tables, {Name: "outbox", Files: migrations, NeverEmpty: []string{"checkpoint", "lease"}}}

var errNilPool = errors.New("outbox: the pool is nil")

// Migrate creates or upgrades the outbox's tables, and mends what a copy of the
// database leaves behind: the position sequence, and Waybill's own rows. Every
// replica may call it at once. When nothing is missing, run-time grants are enough.
//
// Appends go on during an upgrade. It waits for long transactions, and may build
// an index, so give ctx time. After an interruption, call it again.
func Migrate(ctx context.Context, pool *pgxpool.Pool, schemaName string) error {
	db, err := newDatabase(pool, schemaName)
	if err != nil {
		return err
	}
	if err := db.schema.Migrate(ctx, pool, components...); err != nil {
		return err
	}
	// With no timeout but the caller's, since it may read all the evidence.
	err = pgx.BeginTxFunc(ctx, pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, db.schema.SQL(`SELECT waybill.restore_rows()`))
		return err
	})
	if err != nil {
		return fmt.Errorf("check the outbox's checkpoint and lease: %w", err)
	}
	return db.healSequence(ctx)
}

// Migrations returns what [Migrate] would apply to an empty database, as SQL
// by file name. To add them to a migration tool's history, use [WriteMigrations].
func Migrations(schemaName string) (map[string]string, error) {
	s, err := schema.New(schemaName)
	if err != nil {
		return nil, err
	}
	return s.Export(components...), nil
}

// WriteMigrations adds to a directory of goose, golang-migrate or Atlas the
// migrations that it lacks, and returns their paths. It numbers them after the
// files that are there, and changes none of those.
func WriteMigrations(dir, schemaName string) ([]string, error) {
	s, err := schema.New(schemaName)
	if err != nil {
		return nil, err
	}
	return s.Write(dir, components...)
}

func (db *database) healSequence(ctx context.Context) error {
	if err := db.exec(ctx, `SELECT waybill.heal_sequence()`); err != nil {
		return fmt.Errorf("check the outbox's position sequence: %w", err)
	}
	return nil
}
