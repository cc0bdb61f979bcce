package outbox

import (
	"context"
	"errors"
	"iter"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/audit"
)

// Admin is the operator's view of an outbox. It needs no broker and no relay.
//
// Every call is authorized for an actor and a tenant, or fails with
// [deadletter.ErrDenied], and sees only that tenant. [deadletter.AllTenants],
// or an empty tenant, asks for all of them.
type Admin struct {
	db   *database
	gate *audit.Gate[deadletter.Action]
}

// NewAdmin returns an admin. Without an authorizer it denies everything.
func NewAdmin(pool *pgxpool.Pool, config deadletter.Config) (*Admin, error) {
	db, err := newDatabase(pool, config.Schema)
	if err != nil {
		return nil, err
	}
	gate, err := audit.NewGate(pool, config.Schema, config.Authorizer, components...)
	if err != nil {
		return nil, err
	}
	return &Admin{db: db, gate: gate}, nil
}

// errEnough ends a walk whose caller has stopped listening.
var errEnough = errors.New("enough")

// sequence makes an iterator of a walk. An error is its last element.
func sequence[T any](walk func(emit func([]T) error) error) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		err := walk(func(page []T) error {
			for _, item := range page {
				if !yield(item, nil) {
					return errEnough
				}
			}
			return nil
		})
		if err != nil && !errors.Is(err, errEnough) {
			var none T
			yield(none, err)
		}
	}
}

// StreamCount is how far a stream has been produced.
type StreamCount struct {
	Stream       envelope.Stream `json:"stream"`
	LastSequence int64           `json:"lastSequence"`
	Closed       bool            `json:"closed"`
}

// Streams yields every stream that ever had an event, in no useful order, to
// be compared with what consumers have applied. It reads a page at a time, and
// holds no connection between pages.
func (a *Admin) Streams(ctx context.Context, actor, tenant string) iter.Seq2[StreamCount, error] {
	return sequence(func(emit func([]StreamCount) error) error {
		tenant, err := a.gate.MayRead(ctx, actor, tenant)
		for after := (pgtype.UUID{Valid: true}); err == nil && after.Valid; {
			// A page is a number of keys, not of matches, so its cost is bounded.
			const page = `SELECT * FROM waybill.streams WHERE stream > $1::uuid ORDER BY stream LIMIT 5000`
			var counts []StreamCount
			b := a.db.begin()
			b.add(`
				WITH page AS (`+page+`)
				SELECT last, source, topic, tenant_id, aggregate_id, last_sequence, closed
				FROM (SELECT stream AS last FROM page ORDER BY stream DESC LIMIT 1) AS bound
				LEFT JOIN page ON $2::text IN ('*', tenant_id)`, after, tenant).Query(func(rows pgx.Rows) error {
				var names [4]pgtype.Text
				var last pgtype.Int8
				var closed pgtype.Bool
				after.Valid = false
				_, err := pgx.ForEachRow(rows, []any{&after, &names[0], &names[1], &names[2], &names[3], &last, &closed}, func() error {
					if last.Valid {
						stream := envelope.Stream{Source: names[0].String, Topic: names[1].String, Tenant: names[2].String, Aggregate: names[3].String}
						counts = append(counts, StreamCount{stream, last.Int64, closed.Bool})
					}
					return nil
				})
				return err
			})
			if err = b.commit(ctx); err == nil {
				err = emit(counts)
			}
		}
		return a.gate.Explain(ctx, err)
	})
}
