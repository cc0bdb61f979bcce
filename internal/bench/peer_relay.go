package main

import (
	"context"
	"fmt"
	"time"
	"uuid"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/bus"
)

// handRelayBatch is the fastest that the case peer-batches found.
const handRelayBatch = 16_000

var handOutbox = producer{
	name: "hand-written", settings: "a table with one index", table: "outbox",
	migrate: func(t *trial, pool *pgxpool.Pool) {
		t.exec(pool, `CREATE TABLE outbox (
			id int8 GENERATED ALWAYS AS IDENTITY PRIMARY KEY, event_id uuid NOT NULL, topic text NOT NULL, type text NOT NULL,
			version int4 NOT NULL, source text NOT NULL, content_type text NOT NULL, tenant text NOT NULL, aggregate text NOT NULL,
			sequence int8 NOT NULL, payload bytea NOT NULL, occurred_at timestamptz NOT NULL,
			created_at timestamptz NOT NULL DEFAULT now())`)
	},
	open: func(_ *trial, pool *pgxpool.Pool) commitFunc {
		columns := []string{"event_id", "topic", "type", "version", "source", "content_type", "tenant", "aggregate", "sequence", "payload", "occurred_at"}
		return inPgxTx(pool, func(ctx context.Context, tx pgx.Tx, events []event) error {
			_, err := tx.CopyFrom(ctx, pgx.Identifier{"outbox"}, columns, pgx.CopyFromRows(convert(events, func(e event) []any {
				return []any{
					uuid.New(), e.topic, orderAccepted.Type(), orderAccepted.Version(), source, contentType,
					e.Tenant, e.Aggregate, e.sequence, e.json(), time.Now(),
				}
			})))
			return err
		})
	},
}

// handRelay is the relay that a team writes for itself. It has one loop, since a second would reorder streams.
func handRelay(batch int) relay {
	return relay{
		name:     "hand-written SKIP LOCKED",
		settings: fmt.Sprintf("one loop: SELECT FOR UPDATE SKIP LOCKED of %d rows, publish, one DELETE, commit", batch),
		producer: handOutbox,
		open: func(_ *trial, pool *pgxpool.Pool, to *sink) service {
			return func(ctx context.Context) error {
				for {
					var moved int
					err := pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) (err error) {
						moved, err = relayBatch(ctx, tx, batch, to)
						return err
					})
					if err != nil {
						return err
					} else if moved == 0 {
						time.Sleep(10 * time.Millisecond)
					}
				}
			}
		},
		settled: "SELECT NOT EXISTS (SELECT FROM outbox WHERE id = (SELECT last_value FROM outbox_id_seq))",
	}
}

func relayBatch(ctx context.Context, tx pgx.Tx, batch int, to bus.Publisher) (moved int, err error) {
	rows, _ := tx.Query(ctx, `
		SELECT id, event_id::text, topic, type, version::text, source, content_type, tenant, aggregate, sequence::text,
			occurred_at, created_at, payload
		FROM outbox ORDER BY id LIMIT $1 FOR UPDATE SKIP LOCKED`, batch)
	var (
		ids      = make([]int64, 0, batch)
		messages = make([]bus.Message, 0, batch)

		id                                     int64
		m                                      bus.Message
		eventType, tenant, aggregate, sequence string
		version, from, format                  string
		occurredAt, createdAt                  time.Time
	)
	_, err = pgx.ForEachRow(rows, []any{
		&id, &m.ID, &m.Topic, &eventType, &version, &from, &format, &tenant, &aggregate, &sequence, &occurredAt, &createdAt, &m.Body,
	}, func() error {
		m.Key = tenant + "/" + aggregate
		m.Headers = map[string]string{ // the attributes of Waybill's messages
			"specversion": "1.0", "id": m.ID, "type": eventType, "version": version, "source": from,
			"content-type": format, "tenant": tenant, "aggregate": aggregate, "sequence": sequence,
			"time": occurredAt.Format(time.RFC3339Nano), "appended": createdAt.Format(time.RFC3339Nano),
		}
		ids, messages = append(ids, id), append(messages, m)
		return nil
	})
	if err != nil || len(ids) == 0 {
		return 0, err
	}
	for _, result := range to.Publish(ctx, messages) {
		if result.Err != nil {
			return 0, result.Err
		}
	}
	_, err = tx.Exec(ctx, "DELETE FROM outbox WHERE id = ANY($1)", ids)
	return len(ids), err
}
