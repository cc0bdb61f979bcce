package outbox

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/internal/pg"
)

// awaitStandby returns once the synchronous standby, if there is one, has all
// that the reader has seen. A commit is visible without it if its wait was
// cancelled or the server crashed, and a failover would then undo a published event.
func (r *reader) awaitStandby(ctx context.Context) error {
	// The setting is read each time: after a failover it is often off, and then on again.
	var configured []bool
	err := r.db.poll(ctx, pg.Into(&configured, pgx.RowTo[bool]), `
		SELECT current_setting('synchronous_standby_names') <> '' FROM waybill.require_server($1::text)`, r.server)
	if err != nil || !configured[0] {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, r.db.timeout)
	defer cancel()
	return pg.CommitOnStandby(ctx, r.db.pool, r.db.schema.SQL(`SELECT waybill.touch_wal() FROM waybill.require_server($1::text)`), r.server)
}
