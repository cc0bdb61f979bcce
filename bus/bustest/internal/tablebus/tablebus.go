// Package tablebus is the adapter that docs/writing-an-adapter.md builds. Its
// broker is two PostgreSQL tables. It is written to be read, not to be fast.
package tablebus

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/bus"
)

// Schema creates the broker.
const Schema = `
	create table messages (id bigserial primary key, topic text, key text, headers json, body bytea);
	create table cursors (reader text, topic text, last_id bigint default 0, primary key (reader, topic))`

// MaxBody is the broker's size limit.
const MaxBody = 1 << 20

// Bus is a [bus.Publisher] and a [bus.Subscriber].
type Bus struct{ Pool *pgxpool.Pool }

// Publish implements [bus.Publisher].
func (b Bus) Publish(ctx context.Context, messages []bus.Message) []bus.Result {
	results := make([]bus.Result, len(messages))
	failed := map[[2]string]bool{}
	for i, m := range messages {
		stream := [2]string{m.Topic, m.Key}
		if failed[stream] {
			results[i].Err = bus.ErrNotAttempted
			continue
		}
		results[i].BrokerMessageID, results[i].Err = b.store(ctx, m)
		failed[stream] = results[i].Err != nil
	}
	return results
}

func (b Bus) store(ctx context.Context, m bus.Message) (id string, err error) {
	if len(m.Body) > MaxBody {
		return "", fmt.Errorf("%w: the body is over %d bytes", bus.ErrRejected, MaxBody)
	}
	// The lock makes a topic's IDs commit in order, so that no cursor skips one.
	err = b.Pool.QueryRow(ctx, `
		insert into messages (topic, key, headers, body)
		select $1::text, $2, $3, $4 from pg_advisory_xact_lock(hashtext($1))
		returning id::text`, m.Topic, m.Key, m.Headers, m.Body).Scan(&id)
	if _, unreachable := errors.AsType[*pgconn.ConnectError](err); unreachable {
		return "", fmt.Errorf("%w: %w", bus.ErrBrokerDown, err)
	}
	return id, err
}

type handler = func(context.Context, []bus.Message) error

// Subscribe implements [bus.Subscriber].
func (b Bus) Subscribe(ctx context.Context, sub bus.Subscription, handle handler) error {
	for {
		for _, topic := range sub.Topics {
			err := b.deliver(ctx, sub.Group, topic, handle)
			if pg, ok := errors.AsType[*pgconn.PgError](err); ok && strings.HasPrefix(pg.Code, "28") {
				return fmt.Errorf("the login was refused: %w", err)
			} else if err != nil {
				slog.WarnContext(ctx, "cannot deliver; will retry", "topic", topic, "error", err)
			}
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(50 * time.Millisecond):
		}
	}
}

func (b Bus) deliver(ctx context.Context, group, topic string, handle handler) error {
	// The acknowledgement must go out even if ctx ends while handle runs.
	live, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
	defer cancel()
	return pgx.BeginFunc(live, b.Pool, func(tx pgx.Tx) error {
		// The cursor's row lock lets one member of the group read at a time.
		var last int64
		if err := tx.QueryRow(live, `
			insert into cursors (reader, topic) values ($1, $2)
			on conflict (reader, topic) do update set reader = $1
			returning last_id`, group, topic).Scan(&last); err != nil {
			return err
		}
		rows, _ := tx.Query(live, `
			select id, key, headers, body from messages
			where topic = $1 and id > $2 order by id limit 500`, topic, last)
		batch, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (bus.Message, error) {
			m := bus.Message{Topic: topic}
			err := row.Scan(&last, &m.Key, &m.Headers, &m.Body)
			return m, err
		})
		if err != nil || len(batch) == 0 {
			return err
		}
		if err := handle(ctx, batch); err != nil {
			return err
		}
		_, err = tx.Exec(live, `update cursors set last_id = $3 where reader = $1 and topic = $2`, group, topic, last)
		return err
	})
}
