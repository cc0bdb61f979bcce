package inbox

import (
	"context"
	"embed"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/schema"
)

// DefaultSchema is "waybill". It holds the tables unless a config names another schema.
const DefaultSchema = schema.Default

//go:embed migrations/*.sql
var migrations embed.FS

var tables = []schema.Component{parked.Tables, {Name: "inbox", Files: migrations}}

// healAudit mends what a move by logical replication leaves behind.
const healAudit = `SELECT waybill.heal_audit()`

// Migrate creates or upgrades the inbox's tables. Every replica may call it at
// its start. It needs no rights to change the schema when nothing is missing.
func Migrate(ctx context.Context, pool *pgxpool.Pool, schemaName string) error {
	s, err := schema.New(schemaName)
	if err != nil {
		return err
	}
	if err := s.Migrate(ctx, pool, tables...); err != nil {
		return err
	}
	batch := &pgx.Batch{}
	batch.Queue(s.SQL(healAudit))
	return pg.Send(ctx, pool, batch)
}

// Migrations returns what [Migrate] runs, as SQL by file name. To add them to a
// migration tool's history, use [WriteMigrations].
func Migrations(schemaName string) (map[string]string, error) {
	s, err := schema.New(schemaName)
	if err != nil {
		return nil, err
	}
	return s.Export(tables...), nil
}

// WriteMigrations adds to a directory of goose, golang-migrate or Atlas the
// migrations that it lacks, and returns their paths. It numbers them after the
// files that are there, and changes none of those.
func WriteMigrations(dir, schemaName string) ([]string, error) {
	s, err := schema.New(schemaName)
	if err != nil {
		return nil, err
	}
	return s.Write(dir, tables...)
}
