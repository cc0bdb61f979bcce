package servers

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/testcontainers/testcontainers-go"
	"github.com/testcontainers/testcontainers-go/wait"
)

const rabbitMQConfig = `listeners.tcp.1 = %s
distribution.listener.interface = 127.0.0.1
log.console = true
log.console.level = warning
log.file = false
disk_free_limit.absolute = 1MB
`

// RabbitMQ starts a node, and returns its URL with a login.
func RabbitMQ(t testing.TB) string {
	t.Helper()
	const login = "amqp://guest:guest@"
	if UseDocker() {
		return login + Container(t, "rabbitmq:4", "5672/tcp",
			testcontainers.WithWaitStrategy(wait.ForLog("Server startup complete")))
	}

	// Debian's rabbitmq-server on PATH is a wrapper that switches to the system's own account and folders.
	program, err := exec.LookPath("/usr/lib/rabbitmq/bin/rabbitmq-server")
	if err != nil {
		program, err = exec.LookPath("rabbitmq-server")
	}
	require.NoError(t, err, "install RabbitMQ (apt-get install rabbitmq-server), or set WAYBILL_TEST_DOCKER=1")
	dir, err := serverDir("rabbitmq")
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, os.RemoveAll(dir)) })
	var amqpPort, epmdPort, distributionPort uint16
	for _, port := range []*uint16{&amqpPort, &epmdPort, &distributionPort} {
		*port, err = FreePort()
		require.NoError(t, err)
	}
	config := filepath.Join(dir, "rabbitmq.conf")
	require.NoError(t, os.WriteFile(config, fmt.Appendf(nil, rabbitMQConfig, loopbackAddr(amqpPort)), 0o644))

	start := func(port uint16, command ...string) {
		environment := []string{
			"env", "HOME=" + dir,
			"ERL_EPMD_ADDRESS=127.0.0.1", fmt.Sprint("ERL_EPMD_PORT=", epmdPort),
			"RABBITMQ_NODENAME=waybill@localhost", fmt.Sprint("RABBITMQ_DIST_PORT=", distributionPort),
			"RABBITMQ_CONFIG_FILE=" + config,
			"RABBITMQ_CONF_ENV_FILE=" + filepath.Join(dir, "none"),
			"RABBITMQ_ENABLED_PLUGINS_FILE=" + filepath.Join(dir, "plugins"),
			"RABBITMQ_MNESIA_BASE=" + filepath.Join(dir, "data"),
			"RABBITMQ_LOG_BASE=" + dir,
			"RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS=+sbwt none +sbwtdcpu none +sbwtdio none", // Idle schedulers do not spin.
		}
		stop, err := startDaemon(t.Context(), dir, func(ctx context.Context) error {
			conn, err := new(net.Dialer).DialContext(ctx, "tcp", loopbackAddr(port))
			if err != nil {
				return err
			}
			return conn.Close()
		}, append(environment, command...)...)
		require.NoError(t, err)
		t.Cleanup(stop)
	}
	// Left to itself, Erlang starts a name server that outlives the node.
	start(epmdPort, "epmd")
	start(amqpPort, program)
	return login + loopbackAddr(amqpPort)
}
