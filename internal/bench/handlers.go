package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/envelope"
)

type delivery = envelope.DomainEvent[order]

// handler is the business work of a consumer: one statement for each event.
type handler struct {
	about, tables, statement string
	args                     func(delivery) []any
	// fails, if set, picks events that fail after their statement has run.
	fails   func(delivery) bool
	failure error
	// applied counts the effects, and verify checks that they are those of so many events.
	applied func(*trial, *pgxpool.Pool) int
	verify  func(t *trial, pool *pgxpool.Pool, events int)
}

func (h handler) outcome(e delivery) error {
	if h.fails != nil && h.fails(e) {
		return h.failure
	}
	return nil
}

func (h handler) onTx(ctx context.Context, tx pgx.Tx, e delivery) error {
	if _, err := tx.Exec(ctx, h.statement, h.args(e)...); err != nil {
		return err
	}
	return h.outcome(e)
}

const effectsOutOfOrder = `(
	SELECT sequence, row_number() OVER (PARTITION BY aggregate ORDER BY turn) AS place FROM effects
) e WHERE sequence <> place`

var errOnPurpose = errors.New("the handler failed on purpose")

var insertsRow = handler{
	about: "the handler inserts one row",
	tables: `CREATE TABLE effects (
		turn int8 GENERATED ALWAYS AS IDENTITY PRIMARY KEY, n int8 NOT NULL, aggregate text NOT NULL, sequence int8 NOT NULL)`,
	statement: "INSERT INTO effects (n, aggregate, sequence) VALUES ($1, $2, $3)",
	args:      func(e delivery) []any { return []any{e.Data.N, e.AggregateID, e.AggregateSequence} },
	applied:   func(t *trial, pool *pgxpool.Pool) int { return t.count(pool, "effects") },
	verify: func(t *trial, pool *pgxpool.Pool, events int) {
		t.expect("effects", t.count(pool, "effects"), events)
		t.expect("events with an effect", query[int](t, pool, "SELECT count(DISTINCT n) FROM effects"), events)
		t.expect("effects out of order", t.count(pool, effectsOutOfOrder), 0)
	},
}

// failingOn is [insertsRow] with some events that always fail.
func failingOn(about string, fails func(delivery) bool) handler {
	h := insertsRow
	h.about, h.fails, h.failure = h.about+", and "+about, fails, errOnPurpose
	return h
}

// updatesOneOf has all events compete for a few rows.
func updatesOneOf(rows int) handler {
	applied := func(t *trial, pool *pgxpool.Pool) int { return query[int](t, pool, "SELECT sum(events) FROM totals") }
	return handler{
		about: fmt.Sprintf("the handler updates one of %d rows", rows),
		tables: fmt.Sprintf(`
			CREATE TABLE totals (id int4 PRIMARY KEY, events int4 NOT NULL DEFAULT 0, checksum int8 NOT NULL DEFAULT 0);
			INSERT INTO totals SELECT generate_series(0, %d)`, rows-1),
		statement: "UPDATE totals SET events = events + 1, checksum = checksum + $2 WHERE id = $1",
		args:      func(e delivery) []any { return []any{scatter(e.Data.N, rows), e.Data.N} },
		applied:   applied,
		verify: func(t *trial, pool *pgxpool.Pool, events int) {
			t.expect("effects", applied(t, pool), events)
			t.expect("sum of the events' numbers", query[int](t, pool, "SELECT sum(checksum)::int8 FROM totals"), events*(events-1)/2)
		},
	}
}
