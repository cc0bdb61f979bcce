package servers

import (
	"context"
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5"
)

// Replication says whether a primary's commits wait for its standby.
type Replication string

// The kinds of replication, spelled as in pg_stat_replication.
const (
	Asynchronous Replication = "async"
	Synchronous  Replication = "sync"
)

// NewStandby is [Cluster.StartStandby] for a test.
func (c *Cluster) NewStandby(t testing.TB, replication Replication) *Cluster {
	t.Helper()
	standby, err := c.StartStandby(t.Context(), replication)
	return standby.closeWith(t, err)
}

// StartStandby returns a hot standby of c, once it is streaming in the given way. While a synchronous standby is
// stopped, commits on c wait. To get a standby that lacks the last commits, stop an asynchronous one, commit, crash c,
// and start the standby again.
func (c *Cluster) StartStandby(ctx context.Context, replication Replication) (*Cluster, error) {
	var name string
	standby, err := startCluster(ctx, c.config.Settings, func(standby *Cluster) error {
		name = fmt.Sprintf("standby_%d", standby.config.Port)
		return standby.copyData(ctx, c.DSN()+"&application_name="+name, "--write-recovery-conf")
	})
	if err != nil {
		return nil, err
	}
	if replication == Synchronous {
		err = c.setSynchronousStandby(ctx, name)
	}
	if err == nil {
		err = c.awaitTrue(ctx, `
			SELECT EXISTS (SELECT FROM pg_stat_replication WHERE application_name = $1 AND state = 'streaming' AND sync_state = $2)`,
			name, string(replication))
	}
	if err != nil {
		_ = standby.Close()
		return nil, err
	}
	return standby, nil
}

// Promote makes a standby a primary whose commits wait for nobody, and returns when it takes writes.
func (c *Cluster) Promote(ctx context.Context) error {
	if err := c.setSynchronousStandby(ctx, ""); err != nil {
		return err
	}
	if err := c.exec(ctx, "SELECT pg_promote(wait => false)"); err != nil {
		return err
	}
	return c.awaitTrue(ctx, "SELECT NOT pg_is_in_recovery()")
}

// NewClone is [Cluster.StartClone] for a test.
func (c *Cluster) NewClone(t testing.TB) *Cluster {
	t.Helper()
	clone, err := c.StartClone(t.Context())
	return clone.closeWith(t, err)
}

// StartClone takes a physical backup of c and restores it as an independent server: c as it was at this moment.
func (c *Cluster) StartClone(ctx context.Context) (*Cluster, error) {
	clone, err := startCluster(ctx, c.config.Settings, func(clone *Cluster) error { return clone.copyData(ctx, c.DSN()) })
	if err != nil {
		return nil, err
	}
	if err := clone.setSynchronousStandby(ctx, ""); err != nil {
		_ = clone.Close()
		return nil, err
	}
	return clone, nil
}

func (c *Cluster) copyData(ctx context.Context, from string, flags ...string) error {
	tool, err := PostgresTool("pg_basebackup")
	if err != nil {
		return err
	}
	flags = append(flags, "--dbname", from, "--pgdata", c.config.DataDir, "--checkpoint=fast", "--no-sync")
	if output, err := serverCommand(ctx, c.dir, tool, flags...).CombinedOutput(); err != nil {
		return fmt.Errorf("pg_basebackup: %w\n%s", err, output)
	}
	return nil
}

// setSynchronousStandby makes commits wait for the named standby, or for none if the name is empty.
func (c *Cluster) setSynchronousStandby(ctx context.Context, name string) error {
	if err := c.exec(ctx, "ALTER SYSTEM SET synchronous_standby_names = '"+name+"'", "SELECT pg_reload_conf()"); err != nil {
		return err
	}
	if err := c.awaitTrue(ctx, "SELECT current_setting('synchronous_standby_names') = $1", name); err != nil {
		return err
	}
	// Commits learn of the change from the checkpointer, which takes in new settings before it starts a checkpoint.
	return c.exec(ctx, "CHECKPOINT")
}

func (c *Cluster) exec(ctx context.Context, statements ...string) error {
	conn, err := pgx.Connect(ctx, c.DSN())
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	for _, sql := range statements {
		if _, err := conn.Exec(ctx, sql); err != nil {
			return fmt.Errorf("%s: %w", sql, err)
		}
	}
	return nil
}

func (c *Cluster) awaitTrue(ctx context.Context, sql string, args ...any) error {
	return retryUntilNil(ctx, func(ctx context.Context) error { return requireTrue(ctx, c.DSN(), sql, args...) })
}

func requireTrue(ctx context.Context, dsn, sql string, args ...any) error {
	conn, err := pgx.Connect(ctx, dsn)
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	var holds bool
	if err := conn.QueryRow(ctx, sql, args...).Scan(&holds); err != nil || holds {
		return err
	}
	return fmt.Errorf("still false: %s %v", sql, args)
}
