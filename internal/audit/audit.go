// Package audit authorizes operators and records what they decide.
package audit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/escaped"
	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/schema"
)

// AllTenants is the tenant of what concerns every tenant.
const AllTenants = "*"

// ActionRead is the action of every read.
const ActionRead = "read"

var (
	// ErrDenied is the one answer to an actor without authority.
	ErrDenied = errors.New("not authorized, or no such thing")
	// ErrInvalid marks an operator's request that cannot be right.
	ErrInvalid = errors.New("invalid request")
)

// Invalid returns an error that wraps [ErrInvalid].
func Invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %w", ErrInvalid, fmt.Errorf(format, args...))
}

// CheckIdentifier refuses a name that nothing stored can have.
func CheckIdentifier(field, value string) error {
	if wrong, ok := errors.AsType[*envelope.FieldError](envelope.CheckIdentifier(field, value)); ok {
		return Invalid("%s %w", field, wrong.Err)
	}
	return nil
}

// Outcomes of a decision. An owner that carries one out adds its own.
const (
	Denied    = "denied"
	Requested = "requested"
	Done      = "done"
	Cancelled = "cancelled"
	// Unmarked is a waive whose marker the broker rejected, which leaves consumers a gap.
	Unmarked = "waived without a marker"
)

// Entry is one decision.
type Entry[Action ~string] struct {
	Actor  string
	Action Action
	// Tenant is empty or AllTenants for all.
	Tenant  string
	Subject string
	Reason  string
	// LetterID is empty unless the decision is about one letter.
	LetterID string
}

// Gate stands before every operator's call. Action is deadletter.Action, which
// this package cannot import.
type Gate[Action ~string] struct {
	Pool       *pgxpool.Pool
	Schema     *schema.Schema
	authorizer func(context.Context, string, Action, string) bool
	tables     []schema.Component
}

// NewGate returns a gate that denies everything if authorizer is nil. The
// tables are those that [Gate.Explain] looks for.
func NewGate[Action ~string](
	pool *pgxpool.Pool, schemaName string, authorizer func(context.Context, string, Action, string) bool, tables ...schema.Component,
) (*Gate[Action], error) {
	if pool == nil {
		return nil, errors.New("the pool is nil: pass one from pgxpool.New")
	}
	s, err := schema.New(schemaName)
	return &Gate[Action]{Pool: pool, Schema: s, authorizer: authorizer, tables: tables}, err
}

// Allow returns [ErrDenied] unless actor may take action for tenant. Authority
// over all tenants covers each one. It records nothing, so it is for reads.
func (g *Gate[Action]) Allow(ctx context.Context, actor string, action Action, tenant string) error {
	if actor == "" || g.authorizer == nil {
		return ErrDenied
	}
	tenant = cmp.Or(tenant, AllTenants)
	if g.authorizer(ctx, actor, action, tenant) || tenant != AllTenants && g.authorizer(ctx, actor, action, AllTenants) {
		return nil
	}
	return ErrDenied
}

// MayRead is Allow for a read. It returns the tenant as statements take it.
func (g *Gate[Action]) MayRead(ctx context.Context, actor, tenant string) (string, error) {
	tenant = cmp.Or(tenant, AllTenants)
	return tenant, cmp.Or(g.Allow(ctx, actor, ActionRead, tenant), CheckIdentifier("tenantId", tenant))
}

// Explain turns the error of a missing table or row into one that names the cure.
func (g *Gate[Action]) Explain(ctx context.Context, err error) error {
	if pg.Code(err) == "" && !errors.Is(err, pgx.ErrNoRows) {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, pg.Timeout)
	defer cancel()
	if mismatch := g.Schema.Check(ctx, g.Pool, g.tables...); errors.Is(mismatch, schema.ErrMismatch) {
		return mismatch
	}
	return err
}

// Authorize is Allow for a decision: it records a refusal.
func (g *Gate[Action]) Authorize(ctx context.Context, entry Entry[Action]) error {
	if g.Allow(ctx, entry.Actor, entry.Action, entry.Tenant) == nil {
		return nil
	}
	// Hanging up must not keep an attempt off the record.
	if err := g.Record(context.WithoutCancel(ctx), g.Pool, entry, Denied); err != nil {
		return fmt.Errorf("%w (and the refusal was not recorded: %w)", ErrDenied, err)
	}
	return ErrDenied
}

// Decide authorizes a decision, then carries it out and records it in one transaction.
func (g *Gate[Action]) Decide(ctx context.Context, entry Entry[Action], act func(pgx.Tx) error) error {
	if err := g.Authorize(ctx, entry); err != nil {
		return err
	}
	return g.Transact(ctx, func(tx pgx.Tx) error {
		if err := act(tx); err != nil {
			return err
		}
		return g.Record(ctx, tx, entry, Done)
	})
}

// Transact runs act at READ COMMITTED and with [pg.PlainOutput], whatever the defaults.
func (g *Gate[Action]) Transact(ctx context.Context, act func(pgx.Tx) error) error {
	return pgx.BeginTxFunc(ctx, g.Pool, pgx.TxOptions{BeginQuery: `BEGIN ISOLATION LEVEL READ COMMITTED; ` + pg.PlainOutput}, act)
}

// Execer is a pool or a transaction.
type Execer interface {
	Exec(ctx context.Context, sql string, args ...any) (pgconn.CommandTag, error)
}

// Record writes one audit row.
func (g *Gate[Action]) Record(ctx context.Context, db Execer, entry Entry[Action], outcome string) error {
	ctx, cancel := context.WithTimeout(ctx, pg.Timeout)
	defer cancel()
	_, err := db.Exec(ctx, g.Schema.SQL(`
		INSERT INTO waybill.audit (actor, action, tenant_id, subject, reason, outcome, letter_id)
		VALUES ($1::text, $2::text, $3::text, $4::text, $5::text, $6::text, nullif($7::text, '')::uuid)`),
		escaped.Text(entry.Actor), string(entry.Action), escaped.Text(cmp.Or(entry.Tenant, AllTenants)),
		escaped.Text(entry.Subject), escaped.Text(entry.Reason), outcome, entry.LetterID)
	return err
}

// NeedReason refuses a decision that gives something up without saying why.
func NeedReason[Action ~string](action Action, reason string) error {
	if strings.TrimSpace(reason) == "" {
		return Invalid("%s needs a reason, for the audit trail", action)
	}
	return nil
}
