package outbox

import (
	"context"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/direct"
	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
)

const (
	// A consumer shows where it is by having its topic's latest events: this
	// many, or those that are among the log's last probedPositions.
	probedEvents    = 500
	probedPositions = 100_000
)

// lockSubscriptions puts the transactions that add subscriptions in one order.
const lockSubscriptions = `SELECT pg_advisory_xact_lock('waybill.subscriptions'::regclass::int4, 0)`

// lastWentToBroker is whether a broker took the latest published events. It is null if there are none.
const lastWentToBroker = `(SELECT '' <> ANY (broker_ids) FROM waybill.publications ORDER BY recorded_at DESC LIMIT 1)`

// addSubscription adds consumer $1 on inbox $2 to topic $3 with pending set $4, if
// it is not there. With an empty inbox, one of that name on any inbox will do.
// The first version's relay marks no route, so the latest evidence tells it.
const addSubscription = `
	WITH added AS (
		INSERT INTO waybill.subscriptions (id, consumer, inbox, topic, route)
		SELECT ('x' || left(md5(gen_random_uuid()::text), 15))::bit(60)::int8, $1::text, $2::text, $3::text,
			CASE WHEN ` + lastWentToBroker + ` THEN 'unknown' ELSE 'direct' END
		WHERE NOT EXISTS (SELECT FROM waybill.subscriptions WHERE consumer = $1::text AND $2::text IN ('', inbox) AND topic = $3::text)
		RETURNING id
	)
	INSERT INTO waybill.bookmarks (subscription, pending) SELECT id, $4::text::int8multirange FROM added`

var wholeLog = spans{{1, endless}}

// expect makes the outbox wait for a consumer whose own database may not have answered yet.
func (db *database) expect(ctx context.Context, consumer string, topics []string) error {
	b := db.begin()
	b.add(lockSubscriptions)
	for _, topic := range topics {
		b.add(addSubscription, consumer, "", topic, wholeLog.String())
	}
	return b.commit(ctx)
}

// subscribe returns the consumer's bookmarks in some topics, and makes those that are missing.
func (r *Relay) subscribe(ctx context.Context, consumer *direct.Consumer, topics []string) (*bookmarks, error) {
	if err := r.db.check(ctx); err != nil {
		return nil, err
	}
	if err := r.db.expect(ctx, consumer.Name, topics); err != nil {
		return nil, err
	}
	inbox, err := r.route.Identify(ctx, consumer)
	if err != nil {
		return nil, inboxError{err}
	}
	// Without its name, a database that has both halves can be renamed or restored as another.
	here, err := one(ctx, r.db, pgx.RowTo[string], `SELECT current_database() || '/'`)
	if err != nil {
		return nil, err
	}
	inbox = strings.TrimPrefix(inbox, here)
	marks := &bookmarks{db: r.db, lease: r.config.LeaseDuration, consumer: consumer.Name, inbox: inbox, pending: map[string]spans{}}
	for {
		b := r.db.begin()
		b.add(`INSERT INTO waybill.boot DEFAULT VALUES ON CONFLICT DO NOTHING`)
		b.add(`SELECT waybill.server()`).QueryRow(into(&marks.server))
		b.add(`SELECT id, topic FROM waybill.subscriptions WHERE consumer = $1::text AND inbox = $2::text AND topic = ANY ($3::text[]) ORDER BY id`,
			consumer.Name, inbox, topics).Query(pg.Into(&marks.subscriptions, pgx.RowToStructByPos[subscription]))
		if err := b.commit(ctx); err != nil {
			return nil, err
		}
		missing := slices.IndexFunc(topics, func(topic string) bool { return marks.idOf(topic) == 0 })
		if missing < 0 {
			return marks, nil
		}
		if err := r.db.register(ctx, consumer, inbox, topics[missing]); err != nil {
			return nil, err
		}
	}
}

// inboxError is a failure of a consumer's database, and so none of the outbox's.
type inboxError struct{ error }

func (e inboxError) Unwrap() error { return e.error }

// register gives a consumer the subscription that expects it, or a new one.
func (db *database) register(ctx context.Context, consumer *direct.Consumer, inbox, topic string) error {
	start, err := db.startOf(ctx, consumer, topic)
	if err != nil {
		return err
	}
	b := db.begin()
	b.add(lockSubscriptions)
	b.add(`
		WITH named AS (
			UPDATE waybill.subscriptions SET inbox = $2::text WHERE consumer = $1::text AND inbox = '' AND topic = $3::text
				AND NOT EXISTS (SELECT FROM waybill.subscriptions WHERE consumer = $1::text AND inbox = $2::text AND topic = $3::text)
			RETURNING id
		)
		UPDATE waybill.bookmarks SET step = step + 1, pending = $4::text::int8multirange WHERE subscription = (SELECT id FROM named)`,
		consumer.Name, inbox, topic, start.String())
	b.add(addSubscription, consumer.Name, inbox, topic, start.String())
	return b.commit(ctx)
}

// startOf returns a new subscription's pending set. A consumer that has the
// topic's latest published events was fed by a relay until now, and goes on from
// there. Any other gets the whole log, in which its receipts find the repeats.
// So does one that came from a broker, where it may be behind on one partition alone.
func (db *database) startOf(ctx context.Context, consumer *direct.Consumer, topic string) (spans, error) {
	var latest []envelope.Header
	const firstUnpublished = `least(
		(SELECT lower(pending) FROM waybill.checkpoint ORDER BY id DESC LIMIT 1),
		(SELECT min(turn) FROM waybill.parked WHERE ` + parked.RelayRows + ` AND topic = $1::text))`
	unpublished, err := one(ctx, db, pgx.RowTo[int64], `SELECT `+firstUnpublished, topic)
	if err == nil {
		latest, err = all(ctx, db, func(row pgx.CollectableRow) (h envelope.Header, err error) {
			err = row.Scan(&h.EventID, &h.TenantID, &h.Source)
			return h, err
		}, `
			SELECT event_id, tenant_id, source FROM waybill.events
			WHERE position < $2::int8 AND position >= $2::int8 - $3::int8 AND topic = $1::text AND NOT erased
				AND NOT `+lastWentToBroker+`
			ORDER BY position DESC LIMIT $4::int4`, topic, unpublished, probedPositions, probedEvents)
	}
	if err != nil || len(latest) == 0 {
		return wholeLog, err
	}
	switch has, err := consumer.Has(ctx, latest); {
	case err != nil:
		return nil, inboxError{err}
	case has:
		return spans{{unpublished, endless}}, nil
	}
	return wholeLog, nil
}
