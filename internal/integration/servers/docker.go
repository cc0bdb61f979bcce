package servers

import (
	"net"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/testcontainers/testcontainers-go"
)

// UseDocker reports whether WAYBILL_TEST_DOCKER=1 asks for containers in place of local binaries.
func UseDocker() bool { return os.Getenv("WAYBILL_TEST_DOCKER") == "1" }

// Container runs image until the test ends, and returns the host:port that reaches port, such as "5432/tcp", in it.
// The options must say how to tell that it is ready.
func Container(t testing.TB, image, port string, options ...testcontainers.ContainerCustomizer) string {
	t.Helper()
	options = append([]testcontainers.ContainerCustomizer{testcontainers.WithExposedPorts(port)}, options...)
	container, err := testcontainers.Run(t.Context(), image, options...)
	testcontainers.CleanupContainer(t, container)
	require.NoError(t, err, "start Docker, or unset WAYBILL_TEST_DOCKER to use local binaries")
	host, err := container.Host(t.Context())
	require.NoError(t, err)
	mapped, err := container.MappedPort(t.Context(), port)
	require.NoError(t, err)
	return net.JoinHostPort(host, mapped.Port())
}
