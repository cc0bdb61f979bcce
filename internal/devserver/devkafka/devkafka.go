// Package devkafka starts an in-process broker that speaks the Kafka protocol (franz-go's kfake) and keeps its log in
// memory. It is apart from devserver so that code which needs only PostgreSQL does not compile it.
package devkafka

import (
	"cmp"
	"fmt"

	"github.com/twmb/franz-go/pkg/kfake"
)

// Config describes a broker.
type Config struct {
	// Topics exist from the start. Clients do not create others by asking for them. Default: none.
	Topics []string
	// Partitions is the number of partitions of each topic. Default: 4.
	Partitions int32
}

// Start runs one broker on a free loopback port; options override that or add to it. The cluster's ListenAddrs gives
// the addresses to connect to, and its Close stops it.
func Start(config Config, options ...kfake.Opt) (*kfake.Cluster, error) {
	defaults := []kfake.Opt{kfake.NumBrokers(1), kfake.SeedTopics(cmp.Or(config.Partitions, 4), config.Topics...)}
	cluster, err := kfake.NewCluster(append(defaults, options...)...)
	if err != nil {
		return nil, fmt.Errorf("start the in-process broker: %w", err)
	}
	return cluster, nil
}
