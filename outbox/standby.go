package outbox

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/internal/pg"
)

// standbyCheckPeriod is how soon a reader learns that synchronous replication was turned on.
const standbyCheckPeriod = time.Second

// standby is what a reader knows of the server's synchronous replication.
type standby struct {
	configured bool
	checkedAt  time.Time
}

// awaitStandby returns once the synchronous standby, if there is one, has all
// that the reader has seen. A commit is visible without it if its wait was
// cancelled or the server crashed, and a failover would then undo a published event.
func (r *reader) awaitStandby(ctx context.Context) error {
	if time.Since(r.standby.checkedAt) >= standbyCheckPeriod {
		configured, err := one(ctx, r.db, pgx.RowTo[bool], `
			SELECT current_setting('synchronous_standby_names') <> '' FROM waybill.require_server($1::text)`, r.server)
		if err != nil {
			return err
		}
		r.standby = standby{configured, time.Now()}
	}
	if !r.standby.configured {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, r.db.timeout)
	defer cancel()
	return pg.CommitOnStandby(ctx, r.db.pool, r.db.schema.SQL(`SELECT waybill.touch_wal() FROM waybill.require_server($1::text)`), r.server)
}
