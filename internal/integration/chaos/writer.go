package main

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"sync"
	"time"
	"uuid"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/time/rate"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/integration/chaos/check"
	"github.com/parcelflow/waybill/internal/retry"
	"github.com/parcelflow/waybill/outbox"
)

// change is an event's data. Its version is the business's own count, which owes nothing to Waybill's.
type change struct {
	Version int64        `json:"version"`
	Amount  int64        `json:"amount"`
	Poison  check.Poison `json:"poison,omitzero"`
	Victim  string       `json:"victim,omitzero"`
	// The handler waits for both of these.
	Takes      time.Duration `json:"takes,omitzero"`
	HangsUntil time.Time     `json:"hangsUntil,omitzero"`
}

var (
	changed = envelope.Define[change](topic, "Changed", 1)
	// called has an external handler. Its events share their streams with the others.
	called = envelope.Define[change](topic, "Called", 1)
	// poisoned is a type of its own only so that its handler can have a short timeout.
	poisoned = envelope.Define[change](topic, "Poisoned", 1)
	mangled  = envelope.Define[[]byte](topic, "Changed", 1).WithCodec(verbatim{})
)

type verbatim struct{}

func (verbatim) ContentType() string                                      { return "application/json" }
func (verbatim) Marshal(_ envelope.Header, data []byte) ([]byte, error)   { return data, nil }
func (verbatim) Unmarshal(_ envelope.Header, data []byte) ([]byte, error) { return data, nil }

// The manners in which a transaction ends.
const (
	plainCommit      = "plain commit"
	lateCommit       = "late commit"
	rollback         = "rollback"
	savepoint        = "savepoint rolled back"
	preparedCommit   = "prepared commit"
	preparedRollback = "prepared rollback"
	wholeRun         = "open for the whole run"
)

// order is the work of one transaction.
type order struct {
	source, tenant, manner string
	// aggregates has an entry for each event.
	aggregates  []string
	unsequenced int
	// The poison is for the first event.
	poison   check.Poison
	victim   string
	mendable bool
	// These are for every event. Outside sends them all to the external handler, which otherwise gets a few.
	takes      time.Duration
	hangsUntil time.Time
	outside    bool
	// linger is how long a transaction that is not plain stays undecided.
	linger time.Duration
}

// newOrder draws from streams that both writers share. Some are much busier than others, and all give way to new ones
// every ten seconds.
func newOrder(random *rand.Rand, manner string, streams int) order {
	o := order{source: busyOutbox, tenant: pick(random, tenants), manner: manner, linger: between(random, 0, 3*time.Second)}
	if random.IntN(8) == 0 {
		o.source = heldOutbox
	}
	for range streams {
		aggregate := fmt.Sprintf("%d-%d", time.Now().Unix()/10%100000, random.IntN(1+random.IntN(300)))
		for range 1 + random.IntN(5) {
			o.aggregates = append(o.aggregates, aggregate)
		}
	}
	o.unsequenced = random.IntN(3)
	return o
}

func (r role) write(ctx context.Context, pool *pgxpool.Pool) error {
	const mostAtOnce = 200
	limiter := rate.NewLimiter(rate.Limit(r.Rate), mostAtOnce)
	odd := []string{lateCommit, lateCommit, rollback, rollback, savepoint, preparedCommit, preparedRollback}
	var loops sync.WaitGroup
	for i := range 5 {
		loops.Go(func() {
			for random := r.random(i); ctx.Err() == nil; {
				o := newOrder(random, plainCommit, 1+random.IntN(30))
				if i >= 2 {
					// These hold their locks for long, so they keep to one stream, and rarely a busy one.
					o = newOrder(random, pick(random, odd), 1)
					o.aggregates = []string{o.aggregates[0] + "-slow", o.aggregates[0] + "-slow"}
				} else if _, err := os.Stat(r.HoldFile); err == nil {
					retry.Sleep(ctx, 200*time.Millisecond)
					o = newOrder(random, plainCommit, 1)
				}
				if limiter.WaitN(ctx, len(o.aggregates)+o.unsequenced) != nil {
					return
				}
				err := o.run(ctx, pool)
				if err == nil && o.manner != plainCommit {
					note("writers: " + o.manner)
					o.manner = plainCommit // a later event of the stream shows whether that one was skipped
					err = o.run(ctx, pool)
				}
				if err != nil && ctx.Err() == nil {
					slog.Warn("a transaction failed, or its outcome is unknown", "error", err)
					retry.Sleep(ctx, 100*time.Millisecond)
				}
			}
		})
	}
	loops.Wait()
	return nil
}

func (o order) run(ctx context.Context, pool *pgxpool.Pool) error {
	ctx, cancel := context.WithTimeout(ctx, 8*time.Second)
	defer cancel()
	tx, err := pool.Begin(ctx)
	if err != nil {
		return err
	}
	defer tx.Rollback(ctx)
	if o.manner == savepoint {
		inner, err := tx.Begin(ctx)
		if err == nil {
			err = o.store(ctx, inner)
		}
		if err == nil {
			err = inner.Rollback(ctx)
		}
		if err != nil {
			return err
		}
	}
	if err := o.store(ctx, tx); err != nil {
		return err
	}

	switch o.manner {
	case lateCommit:
		retry.Sleep(ctx, o.linger)
	case rollback:
		retry.Sleep(ctx, o.linger/4)
		return tx.Rollback(ctx)
	case wholeRun: // only a prepared transaction outlives crashes and failovers
		_, err := tx.Exec(ctx, `PREPARE TRANSACTION '`+wholeRun+`'`, pgx.QueryExecModeSimpleProtocol)
		return err
	case preparedCommit, preparedRollback:
		name := " '" + uuid.New().String() + "'"
		if _, err := tx.Exec(ctx, `PREPARE TRANSACTION`+name, pgx.QueryExecModeSimpleProtocol); err != nil {
			return err
		}
		retry.Sleep(ctx, o.linger)
		decision := map[string]string{preparedCommit: "COMMIT", preparedRollback: "ROLLBACK"}[o.manner]
		_, err := tx.Exec(ctx, decision+` PREPARED`+name, pgx.QueryExecModeSimpleProtocol)
		return err
	}
	return tx.Commit(ctx)
}

// store writes the business rows and appends their events.
func (o order) store(ctx context.Context, tx pgx.Tx) error {
	prefix := o.source + "/" + o.tenant + "/"
	versions := map[string]int64{}
	var stream string
	var version int64
	rows, _ := tx.Query(ctx, `
		WITH wanted AS (SELECT $1::text || a AS stream, count(*) AS n FROM unnest($2::text[]) AS a GROUP BY a)
		INSERT INTO versions AS v SELECT * FROM wanted ORDER BY stream
		ON CONFLICT (stream) DO UPDATE SET version = v.version + excluded.version
		RETURNING stream, version - (SELECT n FROM wanted WHERE wanted.stream = v.stream)`, prefix, o.aggregates)
	if _, err := pgx.ForEachRow(rows, []any{&stream, &version}, func() error { versions[stream] = version; return nil }); err != nil {
		return err
	}

	var drafts []envelope.Draft
	var ids, streams []string
	var numbers, amounts []int64
	for i := range len(o.aggregates) + o.unsequenced {
		key := envelope.Key{Tenant: o.tenant, Aggregate: o.aggregates[i%len(o.aggregates)]}
		data, stream := change{Amount: rand.Int64N(1e9), Takes: o.takes, HangsUntil: o.hangsUntil}, prefix+key.Aggregate
		if i < len(o.aggregates) {
			versions[stream]++
			data.Version = versions[stream]
		}
		if i == 0 {
			data.Poison, data.Victim = o.poison, o.victim
		}
		draft := data.draft(key, o.outside || rand.IntN(25) == 0)
		draft.EventID, draft.Unsequenced = uuid.NewV7().String(), data.Version == 0
		drafts, ids, streams = append(drafts, draft), append(ids, draft.EventID), append(streams, stream)
		numbers, amounts = append(numbers, data.Version), append(amounts, data.Amount)
	}
	writer, err := outbox.NewWriter(outbox.WriterConfig{Source: o.source, Schema: o.source})
	if err != nil {
		return err
	}
	batch := &pgx.Batch{}
	batch.Queue(`
		INSERT INTO changes (event_id, stream, version, amount, poison, victim, mendable, manner)
		SELECT id, stream, version, amount, CASE n WHEN 1 THEN $5::text ELSE '' END, CASE n WHEN 1 THEN $6::text ELSE '' END, $7::bool AND n = 1, $8::text
		FROM unnest($1::text[], $2::text[], $3::int8[], $4::int8[]) WITH ORDINALITY AS c(id, stream, version, amount, n)`,
		ids, streams, numbers, amounts, o.poison, o.victim, o.mendable, o.manner)
	if err := writer.Queue(ctx, batch, drafts...); err != nil {
		return err
	}
	return tx.SendBatch(ctx, batch).Close()
}

func (c change) draft(key envelope.Key, outside bool) envelope.Draft {
	switch c.Poison {
	case check.Healthy:
		if outside {
			return called.New(key, c)
		}
		return changed.New(key, c)
	case check.BadBytes:
		return mangled.New(key, []byte("{\"version\":\xff\x00"))
	case check.TooLarge:
		return mangled.New(key, bytes.Repeat([]byte("x"), topicLimit+1))
	}
	return poisoned.New(key, c)
}
