package inbox

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
)

// enqueue parks messages as due. It takes no position's lock, so it never waits for a handler.
func (c *Consumer) enqueue(ctx context.Context, messages []bus.Message) error {
	if err := c.enroll(ctx); err != nil {
		return err
	}
	batch := &pgx.Batch{}
	batch.Queue(`SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'`)
	for i := range messages {
		change := parked.Change{Row: c.fromMessage(&messages[i]).asRow(c.config.Name)}
		change.Row.State, change.Row.Cause, change.Row.InLine = deadletter.Waiting, deadletter.Queued, change.Row.Turn != 0
		change.QueueUnlessParked(batch, c.schema)
	}
	defer c.poke()
	return pg.Send(ctx, c.pool, batch)
}
