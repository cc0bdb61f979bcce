package outbox

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/internal/direct"
)

// With no broker, what a relay would publish out of turn becomes a redelivery:
// a row that asks a subscription's reader to hand over some positions.

// encodeAgainIn is the wait before an event that could not be encoded is tried again.
const encodeAgainIn = 5 * time.Second

// publishDirectly stands in for the publisher, for records of one topic.
func (db *database) publishDirectly(ctx context.Context, records []*record) []bus.Result {
	results := make([]bus.Result, len(records))
	owed := slices.DeleteFunc(slices.Clone(records), func(r *record) bool { return r.delivered })
	if len(owed) == 0 {
		return results
	}
	subscribers, err := one(ctx, db, pgx.RowTo[int64], `
		WITH asked AS (
			INSERT INTO waybill.redeliveries (subscription, due_at, positions)
			SELECT id, clock_timestamp(), $2::text::int8multirange FROM waybill.subscriptions WHERE topic = $1::text AND NOT dormant
			RETURNING subscription
		)
		SELECT count(*) FROM asked`, owed[0].Topic, spansOf(slices.Sorted(slices.Values(positionsOf(owed)))).String())
	if err != nil {
		err = fmt.Errorf("%w: %w", bus.ErrBrokerDown, err)
	} else if subscribers == 0 {
		err = direct.NoConsumer(owed[0].Topic)
	}
	for i := range results {
		results[i].Err = err
	}
	return results
}

// postpone makes a later redelivery of records that are in position order.
func (m *bookmarks) postpone(ctx context.Context, records []*record) error {
	if len(records) == 0 {
		return nil
	}
	b := m.db.begin()
	for topic, records := range byTopic(records) {
		b.add(`
			INSERT INTO waybill.redeliveries (subscription, due_at, positions)
			VALUES ($1::int8, clock_timestamp() + $2::interval, $3::text::int8multirange)`,
			m.idOf(topic), encodeAgainIn, spansOf(slices.Sorted(slices.Values(positionsOf(records)))).String())
	}
	return b.commit(ctx)
}

// redeliver carries out the redelivery that has been due longest in some topics, if one is.
func (f *feed) redeliver(ctx context.Context, marks *bookmarks, topics map[string]spans) (found bool, err error) {
	type redelivery struct {
		Subscription int64
		DueAt        time.Time
		ID           pgtype.UUID
		Positions    multirange
	}
	db := f.relay.db
	row, err := one(ctx, db, pgx.RowToStructByPos[redelivery], `
		SELECT first.* FROM unnest($1::int8[]) AS mine CROSS JOIN LATERAL (
			SELECT subscription, due_at, id, positions FROM waybill.redeliveries
			WHERE subscription = mine AND due_at <= now() ORDER BY due_at LIMIT 1) AS first
		ORDER BY due_at LIMIT 1`, mapped(slices.Collect(maps.Keys(topics)), marks.idOf))
	if errors.Is(err, pgx.ErrNoRows) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	for rest := spansFrom(row.Positions); len(rest) > 0; {
		records, err := db.read(ctx, rest, maxReadRows, marks.server)
		if err != nil {
			return false, err
		}
		if len(records) == 0 {
			break
		}
		rest = rest.from(records[len(records)-1].position + 1)
		if err := db.amend(ctx, records); err != nil {
			return false, err
		}
		if err := f.handOver(ctx, marks, records); err != nil {
			return false, err
		}
	}
	return true, db.exec(ctx, `DELETE FROM waybill.redeliveries WHERE subscription = $1::int8 AND due_at = $2::timestamptz AND id = $3::uuid`,
		row.Subscription, row.DueAt, row.ID)
}
