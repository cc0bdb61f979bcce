package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/schema"
	"github.com/parcelflow/waybill/outbox"
)

// The parts that a database can hold. Each brings the letters' tables with it.
const (
	partOutbox  = "outbox"
	partInbox   = "inbox"
	partLetters = "deadletter"
)

type database struct {
	name     string
	pool     *pgxpool.Pool
	schema   *schema.Schema
	registry *deadletter.Registry
	outbox   *outbox.Admin
	inbox    *inbox.Admin

	installed map[string]schema.Version
	// unreadable is why installed is not known.
	unreadable error
}

// allowAll leaves authority to PostgreSQL: whoever has the role could change the tables by hand.
func allowAll(context.Context, string, deadletter.Action, string) bool { return true }

func open(ctx context.Context, url, schemaName string) (*database, error) {
	s, err := schema.New(schemaName)
	if err != nil {
		return nil, usage("%v", err)
	}
	config, err := pgxpool.ParseConfig(url)
	if err != nil {
		// pgx quotes the text, and cannot always find the password in a malformed one.
		return nil, usage("cannot read the database's settings: write them like postgres://user@host:5432/name, and check any files they name")
	}
	conn := config.ConnConfig
	conn.ConnectTimeout = cmp.Or(conn.ConnectTimeout, 10*time.Second)
	if !strings.Contains(url, "default_query_exec_mode") {
		conn.DefaultQueryExecMode = pgx.QueryExecModeExec // works behind any pooler
	}
	conn.RuntimeParams["application_name"] = cmp.Or(conn.RuntimeParams["application_name"], "waybill")
	db := &database{name: cmp.Or(conn.Database, conn.User), schema: s}
	if db.pool, err = pgxpool.NewWithConfig(ctx, config); err != nil {
		return nil, err
	}
	admin := deadletter.Config{Schema: schemaName, Authorizer: allowAll}
	var errs [3]error
	db.registry, errs[0] = deadletter.NewRegistry(db.pool, admin)
	db.outbox, errs[1] = outbox.NewAdmin(db.pool, admin)
	db.inbox, errs[2] = inbox.NewAdmin(db.pool, admin)
	if err := errors.Join(errs[:]...); err != nil {
		db.pool.Close()
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, pg.Timeout)
	defer cancel()
	if db.installed, db.unreadable = s.Versions(ctx, db.pool); pg.Code(db.unreadable) == "42501" {
		db.unreadable = fmt.Errorf("%w: `waybill migrate --grants ROLE` prints the grants", db.unreadable)
	}
	return db, nil
}

func (a *app) close() {
	for _, db := range a.opened {
		db.pool.Close()
	}
}

// connect opens the given databases. One that cannot be read is returned too.
func (a *app) connect(ctx context.Context) ([]*database, error) {
	urls := a.urls
	if len(urls) == 0 {
		urls = []string{os.Getenv("DATABASE_URL")}
	}
	if len(a.schemas) > 1 && len(a.schemas) != len(urls) {
		return nil, usage("give --schema once, or once for each --database")
	}
	named := map[string]int{}
	for i, url := range urls {
		db, err := open(ctx, url, a.schemaName(i))
		if err != nil {
			return nil, err
		}
		a.opened = append(a.opened, db)
		named[db.name]++
	}
	for i, db := range a.opened {
		if named[db.name] > 1 {
			db.name = fmt.Sprintf("%s#%d", db.name, i+1)
		}
	}
	return a.opened, nil
}

func (a *app) schemaName(i int) string {
	if len(a.schemas) == 0 {
		return os.Getenv("WAYBILL_SCHEMA")
	}
	return a.schemas[i%len(a.schemas)]
}

// all returns the given databases, if each has Waybill's tables.
func (a *app) all(ctx context.Context) ([]*database, error) {
	databases, err := a.connect(ctx)
	for _, db := range databases {
		err = cmp.Or(err, db.need(partLetters))
	}
	return databases, err
}

// one returns the only given database, if it has the part.
func (a *app) one(ctx context.Context, part string) (*database, error) {
	if len(a.urls) > 1 {
		return nil, usage("this command takes one --database")
	}
	databases, err := a.all(ctx)
	if err != nil {
		return nil, err
	}
	return databases[0], databases[0].need(part)
}

func (db *database) has(part string) bool { return db.installed[part].Current > 0 }

// parts returns which of the outbox and the inbox it has.
func (db *database) parts() []string {
	return slices.DeleteFunc(slices.Clone(bothParts), func(part string) bool { return !db.has(part) })
}

func (db *database) need(part string) error {
	switch {
	case db.unreadable != nil:
		return fmt.Errorf("database %s: %w", db.name, db.unreadable)
	case db.has(part):
		return nil
	case part == partLetters:
		return fmt.Errorf("database %s has no outbox and no inbox in schema %q: check --database and --schema, or run `waybill migrate outbox` or `waybill migrate inbox`",
			db.name, db.schema.Name())
	}
	return fmt.Errorf("database %s has no %s in schema %q: name the database that has it, or run `waybill migrate %[2]s`", db.name, part, db.schema.Name())
}

// query reads rows into structs, for the few facts that the admins do not tell.
func query[T any](ctx context.Context, db *database, sql string, args ...any) ([]T, error) {
	return pg.Collect(ctx, db.pool, pgx.RowToStructByPos[T], db.schema.SQL(sql), args...)
}
