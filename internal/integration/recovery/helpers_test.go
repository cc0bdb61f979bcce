// Package recovery_test carries out each procedure of docs/recovery.md on real servers.
package recovery_test

import (
	"context"
	"net"
	"os/exec"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/internal/integration/rig"
	"github.com/parcelflow/waybill/internal/integration/servers"
	"github.com/parcelflow/waybill/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func tool(t *testing.T, name string, args ...string) ([]byte, error) {
	t.Helper()
	path, err := servers.PostgresTool(name)
	require.NoError(t, err)
	return exec.CommandContext(t.Context(), path, args...).CombinedOutput()
}

// dump returns the file that pg_dump wrote.
func dump(t *testing.T, dsn string, flags ...string) string {
	t.Helper()
	file := filepath.Join(t.TempDir(), "dump")
	output, err := tool(t, "pg_dump", append(flags, "--format=custom", "--file", file, "--dbname", dsn)...)
	require.NoError(t, err, "%s", output)
	return file
}

func restore(t *testing.T, file, dsn string) *rig.Service {
	t.Helper()
	output, err := tool(t, "pg_restore", "--single-transaction", "--dbname", dsn, file)
	require.NoError(t, err, "%s", output)
	return rig.Open(t, dsn)
}

// reconcile returns how far the consumer is behind the producer, or if negative ahead, in each stream where they differ.
func reconcile(t *testing.T, producer, consumer *rig.Service) map[string]int64 {
	t.Helper()
	behind := map[string]int64{}
	for produced, err := range producer.Outbox.Streams(t.Context(), rig.Operator.Actor, "") {
		require.NoError(t, err)
		behind[produced.Stream.Aggregate] += produced.LastSequence
	}
	for applied, err := range consumer.Inbox.AllPositions(t.Context(), rig.Operator.Actor, "") {
		require.NoError(t, err)
		if behind[applied.Stream.Aggregate] -= applied.LastSequence; behind[applied.Stream.Aggregate] == 0 {
			delete(behind, applied.Stream.Aggregate)
		}
	}
	return behind
}

// pair is a primary with a standby, and a service whose connections follow the primary.
type pair struct {
	*rig.Service
	t                *testing.T
	primary, standby *servers.Cluster
	serving          atomic.Pointer[servers.Cluster]
}

func newPair(t *testing.T) *pair { return newPairWith(t, servers.Asynchronous) }

func newPairWith(t *testing.T, replication servers.Replication) *pair {
	p := &pair{t: t, primary: servers.NewCluster(t, nil)}
	p.serving.Store(p.primary)
	p.standby = p.primary.NewStandby(t, replication)
	p.Service = rig.New(t, p.primary.DSN(), func(c *pgxpool.Config) {
		c.ConnConfig.DialFunc = func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, p.serving.Load().Addr())
		}
	})
	return p
}

// fallBehind leaves the standby with what is committed now, and nothing later.
func (p *pair) fallBehind() {
	now := pgtest.Value[string](p.t, p.Pool, `SELECT pg_current_wal_lsn()::text`)
	pgtest.Eventually(p.t, func() bool {
		return pgtest.Value[bool](p.t, p.Pool, `SELECT EXISTS (SELECT FROM pg_stat_replication WHERE flush_lsn >= $1::text::pg_lsn)`, now)
	})
	require.NoError(p.t, p.standby.Stop())
}

func (p *pair) failOver() {
	require.NoError(p.t, p.primary.Crash())
	require.NoError(p.t, p.standby.Start(p.t.Context()))
	require.NoError(p.t, p.standby.Promote(p.t.Context()))
	p.serving.Store(p.standby)
	p.Pool.Reset() // for the test's own statements, which are not retried
}
