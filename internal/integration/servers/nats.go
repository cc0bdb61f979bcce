package servers

import (
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/stretchr/testify/require"
	"github.com/testcontainers/testcontainers-go"
	"github.com/testcontainers/testcontainers-go/wait"

	"github.com/parcelflow/waybill/internal/pgtest"
)

const natsUser, natsPassword = "waybill", "waybill"

// NATS starts a server with JetStream and no streams, and returns its URL with a login.
func NATS(t testing.TB) string {
	t.Helper()
	if UseDocker() {
		return natsURL(Container(t, "nats:2", "4222/tcp",
			testcontainers.WithCmd("--jetstream", "--user", natsUser, "--pass", natsPassword),
			testcontainers.WithWaitStrategy(wait.ForLog("Server is ready"))))
	}
	return NewNATSNode(t).URL()
}

func natsURL(addr string) string { return "nats://" + natsUser + ":" + natsPassword + "@" + addr }

// NATSNode is nats-server, run in the test's process, for tests that restart it.
type NATSNode struct {
	port   uint16
	dir    string
	server *server.Server
}

// NewNATSNode starts a server that stops when the test ends.
func NewNATSNode(t testing.TB) *NATSNode {
	t.Helper()
	port, err := FreePort()
	require.NoError(t, err)
	n := &NATSNode{port: port, dir: t.TempDir()}
	n.Start(t)
	t.Cleanup(n.Stop)
	return n
}

// URL returns the server's URL with a login.
func (n *NATSNode) URL() string { return natsURL(loopbackAddr(n.port)) }

// Start starts a stopped server on its old port and data.
func (n *NATSNode) Start(t testing.TB) {
	t.Helper()
	var err error
	n.server, err = server.NewServer(&server.Options{
		Host: "127.0.0.1", Port: int(n.port),
		Username: natsUser, Password: natsPassword,
		JetStream: true, StoreDir: n.dir,
		NoSigs: true, NoLog: true,
	})
	require.NoError(t, err)
	n.server.Start()
	require.True(t, n.server.ReadyForConnections(pgtest.Patience), "nats-server did not start")
}

// Stop returns once the server has stopped.
func (n *NATSNode) Stop() {
	n.server.Shutdown()
	n.server.WaitForShutdown()
}
