package debezium_test

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/internal/integration/servers"
)

const root = "../../.."

func shipped(t *testing.T, name string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(root, "examples", "debezium", name))
	require.NoError(t, err)
	return string(text)
}

// startConnect runs Kafka Connect with the shipped connector, of which it changes only the database's port and the
// pace of heartbeats. Each start has new offsets, so it takes a new snapshot. It runs until kill or the test's end.
func startConnect(t *testing.T, kafkaAddr, postgresAddr string) (kill func()) {
	t.Helper()
	dir := t.TempDir()
	write := func(name, text string) string {
		path := filepath.Join(dir, name)
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		return path
	}
	restPort, err := servers.FreePort()
	require.NoError(t, err)
	_, postgresPort, err := net.SplitHostPort(postgresAddr)
	require.NoError(t, err)
	worker := write("worker.properties", fmt.Sprintf(`
		bootstrap.servers=%s
		listeners=http://127.0.0.1:%d
		offset.storage.file.filename=%s/offsets
		offset.flush.interval.ms=200
		plugin.discovery=service_load
		key.converter=org.apache.kafka.connect.json.JsonConverter
		value.converter=org.apache.kafka.connect.json.JsonConverter`, kafkaAddr, restPort, dir))
	connector := write("connector.properties",
		shipped(t, "connector.properties")+"database.port="+postgresPort+"\nheartbeat.interval.ms=200\n")

	log, err := os.Create(filepath.Join(dir, "connect.log"))
	require.NoError(t, err)
	defer log.Close()
	ctx, cancel := context.WithCancel(t.Context())
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, root+"/.ci/debezium", "run", "org.apache.kafka.connect.cli.ConnectStandalone", worker, connector)
	cmd.Stdout, cmd.Stderr = log, log
	require.NoError(t, cmd.Start())
	kill = sync.OnceFunc(func() {
		cancel()
		_ = cmd.Wait() // it says that we killed it
	})
	t.Cleanup(func() {
		kill()
		if t.Failed() {
			output, _ := os.ReadFile(log.Name())
			t.Logf("log of Kafka Connect:\n%s", output)
		}
	})
	return kill
}
