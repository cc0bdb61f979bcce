package store

import (
	"context"
	"fmt"

	"github.com/parcelflow/waybill/internal/pg"
)

// Server is one life of a primary. After a failover there is another, which
// may lack the commits that its standby had not confirmed.
type Server struct {
	startedAt  int64
	hasStandby bool
}

const (
	serverStart = `(extract(epoch FROM pg_postmaster_start_time()) * 1e6)::int8`
	serverState = serverStart + `, current_setting('synchronous_standby_names') <> ''`
)

// Server returns the one that answered last. The consumer must be enrolled.
func (s *Store) Server() Server { return *s.server.Load() }

// Confirm returns nil only if a failover cannot undo anything that was written
// or read since [Store.Server] returned before. A commit is visible without the
// standby if its wait was cancelled, so a receipt alone does not show that.
func (s *Store) Confirm(ctx context.Context, before Server) error {
	ctx, cancel := context.WithTimeout(ctx, pg.Timeout)
	defer cancel()
	if before.hasStandby {
		// A row lock is a write that nobody has to wait for.
		err := pg.CommitOnStandby(ctx, s.pool(), s.sql(`SELECT FROM waybill.consumers WHERE name = $1::text FOR KEY SHARE`), s.config.Consumer)
		if err != nil {
			return err
		}
	}
	var now Server
	if err := s.pool().QueryRow(ctx, `SELECT `+serverState).Scan(&now.startedAt, &now.hasStandby); err != nil {
		return err
	}
	s.server.Store(&now)
	switch {
	case before.hasStandby && now.startedAt != before.startedAt:
		return fmt.Errorf("%w: the server has restarted or failed over", pg.ErrUnconfirmed)
	case now.hasStandby && !before.hasStandby:
		return s.Confirm(ctx, Server{startedAt: before.startedAt, hasStandby: true})
	}
	return nil
}
