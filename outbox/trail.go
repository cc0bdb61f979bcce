package outbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/deadletter"
)

// With no broker the consumers read the log themselves, and the relay trails
// them: it records an event as published once all of them are past it. So its
// pending set stays what a relay to a broker would have to send.

// lackedPositions selects what any consumer has yet to read.
const lackedPositions = `SELECT coalesce(range_agg(span), '{}') FROM waybill.subscribers(), unnest(pending) AS span WHERE NOT dormant`

// trail returns what the consumers have yet to read, and the topics that they read.
func (db *database) trail(ctx context.Context) (lacked spans, topics []string, err error) {
	var positions multirange
	var unmarked bool
	err = db.poll(ctx, func(rows pgx.Rows) error {
		_, err := pgx.ForEachRow(rows, []any{&positions, &topics, &unmarked}, func() error { return nil })
		return err
	}, `
		SELECT (`+lackedPositions+`), coalesce(array_agg(topic), '{}'), bool_or(route <> 'direct') IS TRUE
		FROM waybill.subscriptions WHERE NOT dormant`)
	if err == nil && unmarked {
		err = db.exec(ctx, `
			UPDATE waybill.subscriptions SET route = 'direct'
			WHERE id IN (SELECT id FROM waybill.subscriptions WHERE route <> 'direct' ORDER BY id FOR NO KEY UPDATE)`)
	}
	return spansFrom(positions), topics, err
}

// expectConsumers keeps the relay from passing a consumer of its own that has not subscribed yet.
func (r *Relay) expectConsumers(ctx context.Context) error {
	feeds, err := r.storingFeeds()
	for _, f := range feeds {
		if err == nil {
			err = r.db.expect(ctx, f.consumer.Name, f.topics)
		}
	}
	return err
}

// drainFeeds stores what each of the relay's consumers lacks. One that fails does not stop the others.
func (r *Relay) drainFeeds(ctx context.Context, last int64) error {
	feeds, err := r.storingFeeds()
	if err != nil {
		return err
	}
	errs := make([]error, len(feeds))
	var draining sync.WaitGroup
	for i, f := range feeds {
		draining.Go(func() {
			if err := f.drain(ctx, last); err != nil {
				errs[i] = fmt.Errorf("%w: consumer %q: %w", bus.ErrBrokerDown, f.consumer.Name, err)
			}
		})
	}
	draining.Wait()
	return errors.Join(errs...)
}

// moveToBroker has the broker take over the subscriptions, after which retention
// no longer waits for them. What they lack is mostly pending at the relay too. The
// rest, such as the history that a new consumer was still reading, is republished.
func (t *term) moveToBroker(ctx context.Context) error {
	type lack struct {
		Topic     string
		IDs       []int64
		Positions multirange
	}
	if t.route != nil {
		return nil
	}
	lacks, err := all(ctx, t.db, pgx.RowToStructByPos[lack], `
		SELECT topic, array_agg(DISTINCT id), coalesce(range_agg(span) FILTER (WHERE span IS NOT NULL), '{}')
		FROM waybill.subscribers() LEFT JOIN LATERAL unnest(
			waybill.owed_to(id, pending) - (SELECT c.pending FROM waybill.checkpoint AS c ORDER BY c.id DESC LIMIT 1)
		) AS span ON route = 'direct' AND NOT dormant
		WHERE route <> 'broker' GROUP BY topic`)
	if err != nil {
		return err
	}
	for _, l := range lacks {
		b := t.db.begin()
		b.add(`
			UPDATE waybill.subscriptions SET route = 'broker'
			WHERE id IN (SELECT id FROM waybill.subscriptions WHERE id = ANY ($1::int8[]) ORDER BY id FOR NO KEY UPDATE)`, l.IDs)
		if owed := spansFrom(l.Positions); len(owed) > 0 {
			events, whole, err := t.db.measure(ctx, Selection{Tenant: deadletter.AllTenants, Topic: l.Topic}, span{owed[0].from, owed[len(owed)-1].to})
			if err != nil {
				return err
			}
			b.add(`
				INSERT INTO waybill.republishes (id, tenant_id, source, topic, aggregate_id, next_position, end_position, events)
				SELECT gen_random_uuid(), '*', '', $1::text, '', $2::int8, $3::int8, $4::int8 WHERE $4::int8 > 0`,
				l.Topic, whole.from, whole.to, events)
		}
		if err := b.commit(ctx); err != nil {
			return err
		}
		signal(t.wakeRepublish)
	}
	return nil
}

// markDelivered notes which records some consumer has read. The others have no
// consumer, and are parked like the events of a topic that a broker lacks.
func markDelivered(records []*record, topics []string) {
	for _, r := range records {
		r.delivered = slices.Contains(topics, r.Topic)
	}
}
