package main

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/retry"
	"github.com/parcelflow/waybill/outbox"
)

var decision = deadletter.Decision{Actor: "chaos", Reason: "planted"}

func allowAll(schema string) deadletter.Config {
	return deadletter.Config{Schema: schema, Authorizer: func(context.Context, string, deadletter.Action, string) bool { return true }}
}

// desk is the dead letters of one schema.
type desk struct {
	*deadletter.Registry
	own, producer *pgxpool.Pool
}

// operate replays, waives and republishes, and decides the prepared transactions that writers left behind.
func (r role) operate(ctx context.Context, producer *pgxpool.Pool) error {
	var chores []func(context.Context) error
	addDesk := func(own *pgxpool.Pool, schema string) error {
		registry, err := deadletter.NewRegistry(own, allowAll(schema))
		chores = append(chores, desk{registry, own, producer}.clear)
		return err
	}
	admin, err := outbox.NewAdmin(producer, allowAll(busyOutbox))
	for _, schema := range outboxes {
		err = errors.Join(err, addDesk(producer, schema))
	}
	for _, name := range consumers {
		pool, connectErr := r.connect(ctx, name)
		err = errors.Join(err, connectErr, addDesk(pool, ""))
	}
	if err != nil {
		return err
	}
	random := r.random(0)
	chores = append(chores, func(ctx context.Context) error { return commitOrphans(ctx, producer) }, func(ctx context.Context) error {
		if random.IntN(8) != 0 {
			return nil
		}
		since := time.Now().Add(-between(random, 0, replayWindow))
		_, err := admin.Republish(ctx, decision, outbox.RepublishRequest{
			Tenant: pick(random, tenants), Since: since, Until: since.Add(500 * time.Millisecond),
		})
		return noteUnless(err, "operator: republish")
	})

	for retry.Sleep(ctx, 500*time.Millisecond) {
		for _, chore := range chores {
			ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
			if err := chore(ctx); err != nil {
				slog.Warn("a chore failed", "error", err)
			}
			cancel()
		}
	}
	return nil
}

func noteUnless(err error, line string) error {
	if err == nil {
		note(line)
	}
	return err
}

func commitOrphans(ctx context.Context, producer *pgxpool.Pool) error {
	rows, _ := producer.Query(ctx, `SELECT quote_literal(gid) FROM pg_prepared_xacts WHERE gid <> $1 AND prepared < now() - interval '4s'`, wholeRun)
	names, err := pgx.CollectRows(rows, pgx.RowTo[string])
	for _, name := range names {
		_, commitErr := producer.Exec(ctx, `COMMIT PREPARED `+name, pgx.QueryExecModeSimpleProtocol)
		err = errors.Join(err, noteUnless(commitErr, "writers: prepared and orphaned"))
	}
	return err
}

func (d desk) clear(ctx context.Context) error {
	listing, err := d.List(ctx, decision.Actor, deadletter.Filter{States: []deadletter.State{deadletter.Quarantined}}, deadletter.Page{Limit: 1000})
	if err != nil {
		return err
	}
	// Only the effects can tell whether an expired event was applied before.
	var expired []string
	for _, letter := range listing.Letters {
		if letter.Cause == deadletter.Expired && letter.Request == "" {
			expired = append(expired, letter.EventID)
		}
	}
	applied := map[string]bool{}
	if len(expired) > 0 {
		var id string
		rows, _ := d.own.Query(ctx, `SELECT event_id FROM effects WHERE event_id IN (SELECT unnest($1::text[]))`, expired)
		if _, err := pgx.ForEachRow(rows, []any{&id}, func() error { applied[id] = true; return nil }); err != nil {
			return err
		}
	}
	for _, letter := range listing.Letters {
		if letter.Request == "" && letter.Cause != deadletter.SequenceGap {
			err = errors.Join(err, d.decide(ctx, letter, applied[letter.EventID]))
		}
	}
	return err
}

// decide leaves a healthy event's letter where it is, as evidence.
func (d desk) decide(ctx context.Context, letter deadletter.Letter, applied bool) error {
	replay := letter.Cause == deadletter.Expired && !applied
	if letter.Cause != deadletter.Expired && letter.EventID != "" {
		err := d.producer.QueryRow(ctx, `SELECT mendable FROM changes WHERE event_id = $1 AND poison <> ''`, letter.EventID).Scan(&replay)
		if err == nil && replay {
			_, err = d.own.Exec(ctx, `INSERT INTO mended VALUES ($1) ON CONFLICT DO NOTHING`, letter.EventID)
		}
		if err != nil {
			return err
		}
		// What cannot be mended is first replayed in vain, unless that would cost more crashes.
		replay = replay || letter.ReplayID == "" && letter.Cause != deadletter.Crashed
	}
	if replay {
		_, err := d.Replay(ctx, decision, letter.ID)
		return noteUnless(err, "operator: replay")
	}
	_, err := d.Waive(ctx, decision, letter.ID)
	return noteUnless(err, "operator: waive")
}
