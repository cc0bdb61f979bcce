package devkafka_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/parcelflow/waybill/internal/devserver/devkafka"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestStartCreatesTheTopics(t *testing.T) {
	t.Parallel()
	cluster, err := devkafka.Start(devkafka.Config{Topics: []string{"orders"}})
	require.NoError(t, err)
	defer cluster.Close()
	assert.Len(t, cluster.ListenAddrs(), 1)
	assert.Len(t, cluster.PartitionInfos("orders"), 4)
}
