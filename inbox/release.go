package inbox

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/internal/pg"
)

// unhandledRows are a consumer's rows that wait for a handler to be deployed.
const unhandledRows = `waybill.parked WHERE owner = $1::text AND state = 'quarantined' AND cause IN ('UNHANDLED_TYPE', 'UNSUPPORTED_VERSION')`

// queueHandledKinds finds the kinds of event that wait for a handler, and that
// this replica handles or ignores. It hops through the index from kind to kind,
// so its cost does not depend on how many events wait.
func (c *Consumer) queueHandledKinds(batch *pgx.Batch, handled *[]kind) {
	batch.Queue(c.schema.SQL(`
		WITH RECURSIVE kinds AS (
			(SELECT topic, event_type, event_version FROM `+unhandledRows+` ORDER BY 1, 2, 3 LIMIT 1)
			UNION ALL
			SELECT next.* FROM kinds k CROSS JOIN LATERAL (
				SELECT topic, event_type, event_version FROM `+unhandledRows+`
					AND (topic, event_type, event_version) > (k.topic, k.event_type, k.event_version)
				ORDER BY 1, 2, 3 LIMIT 1) next
		)
		SELECT * FROM kinds`), c.config.Name,
	).Query(func(rows pgx.Rows) error {
		var k kind
		_, err := pgx.ForEachRow(rows, []any{&k.topic, &k.eventType, &k.version}, func() error {
			if c.routes.find(k).missing == "" {
				*handled = append(*handled, k)
			}
			return nil
		})
		return err
	})
}

// release makes some of those events due. An older replica that gets to one
// first leaves it in quarantine, for the next round.
func (c *Consumer) release(ctx context.Context, kinds []kind) error {
	batch := &pgx.Batch{}
	for _, k := range kinds {
		batch.Queue(c.schema.SQL(`
			UPDATE waybill.parked SET due_at = coalesce(due_at, now()) WHERE id = ANY (ARRAY(
				SELECT id FROM `+unhandledRows+` AND topic = $2::text AND event_type = $3::text AND event_version = $4::int4
				LIMIT 10000 FOR UPDATE SKIP LOCKED))`), c.config.Name, k.topic, k.eventType, k.version)
	}
	return pg.Send(ctx, c.pool, batch)
}
