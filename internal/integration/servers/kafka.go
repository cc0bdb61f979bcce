package servers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/internal/pgtest"
)

// KafkaConfig describes a broker. The zero value gives one plain listener.
type KafkaConfig struct {
	// Secure adds the listeners [Kafka.SASLAddr] and [Kafka.MutualTLSAddr].
	Secure bool
	// Advertise is the host:port that clients of [Kafka.Addr] are sent to, such as that of a proxy in front of it.
	// Default: Addr itself.
	Advertise string
	// Port is that of Addr. Default: a free one.
	Port uint16
	// FullSpeed lets Java optimise, for benchmarks. Default: it starts quickly and takes little memory.
	FullSpeed bool
	// Settings are broker settings by name, which override ours. Default: none.
	Settings map[string]string
}

// Kafka is one node of Apache Kafka in KRaft mode, in the release that .ci/kafka fetches. It always runs from local
// jars. Its methods that stop and start it are not for concurrent use.
type Kafka struct {
	dir       string
	listeners map[string]string // addresses by name
	java      []string
	stop      func() // nil while it is stopped
	*kafkaCredentials
}

// NewKafka is [StartKafka] for a test.
func NewKafka(t testing.TB, config KafkaConfig) *Kafka {
	t.Helper()
	k, err := StartKafka(t.Context(), config)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, k.Close()) })
	return k
}

// StartKafka returns once the broker takes requests. It runs until Close, or until this process ends.
func StartKafka(ctx context.Context, config KafkaConfig) (*Kafka, error) {
	dir, err := serverDir("kafka")
	if err != nil {
		return nil, err
	}
	k := &Kafka{dir: dir, listeners: map[string]string{}, java: javaCommand(config.FullSpeed)}
	if err = k.install(ctx, config); err == nil {
		err = k.Start(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, k.Close())
	}
	return k, nil
}

func javaCommand(fullSpeed bool) []string {
	java := []string{"java", "-cp", "jars/*", "-XX:-UsePerfData", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"}
	if fullSpeed {
		return append(java, "-Xmx1g")
	}
	return append(java, "-Xms128m", "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")
}

// Addr is the address of the listener with no TLS and no login.
func (k *Kafka) Addr() string { return k.listeners["CLIENT"] }

// SASLAddr is the address of the listener with TLS and PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512, for [KafkaUser].
func (k *Kafka) SASLAddr() string { return k.listeners["LOGIN"] }

// MutualTLSAddr is the address of the listener that asks for a client certificate.
func (k *Kafka) MutualTLSAddr() string { return k.listeners["MUTUAL"] }

func (k *Kafka) install(ctx context.Context, config KafkaConfig) error {
	jars, err := fetchKafka(ctx)
	if err != nil {
		return err
	}
	// The account that servers run as may not be able to read the cache.
	if err := os.CopyFS(filepath.Join(k.dir, "jars"), os.DirFS(jars)); err != nil {
		return err
	}
	settings, err := k.settings(config)
	if err != nil {
		return err
	}
	format := []string{"format", "-t", "d2F5YmlsbC1rYWZrYS0wMQ", "-c", "server.properties"}
	if config.Secure {
		if k.kafkaCredentials, err = newKafkaCredentials(k.dir); err != nil {
			return err
		}
		maps.Copy(settings, kafkaSecuritySettings)
		format = append(format, kafkaScramUsers...)
	}
	maps.Copy(settings, config.Settings)
	var properties strings.Builder
	for name, value := range settings {
		fmt.Fprintf(&properties, "%s=%s\n", name, value)
	}
	if err := os.WriteFile(filepath.Join(k.dir, "server.properties"), []byte(properties.String()), 0o644); err != nil {
		return err
	}
	_, err = k.Tool(ctx, "", "kafka.tools.StorageTool", format...)
	return err
}

func (k *Kafka) settings(config KafkaConfig) (map[string]string, error) {
	// The broker talks to itself, and we create topics, on INTERNAL, which no proxy's faults reach.
	protocols := map[string]string{"CLIENT": "PLAINTEXT", "INTERNAL": "PLAINTEXT", "CONTROLLER": "PLAINTEXT"}
	if config.Secure {
		protocols["LOGIN"], protocols["MUTUAL"] = "SASL_SSL", "SSL"
	}
	var listeners, advertised, protocolMap []string
	for name, protocol := range protocols {
		port, err := FreePort()
		if err != nil {
			return nil, err
		}
		public := ""
		if name == "CLIENT" {
			port, public = cmp.Or(config.Port, port), config.Advertise
		}
		k.listeners[name] = loopbackAddr(port)
		listeners = append(listeners, name+"://"+k.listeners[name])
		protocolMap = append(protocolMap, name+":"+protocol)
		if name != "CONTROLLER" {
			advertised = append(advertised, name+"://"+cmp.Or(public, k.listeners[name]))
		}
	}
	return map[string]string{
		"process.roles":                  "broker,controller",
		"node.id":                        "1",
		"log.dirs":                       filepath.Join(k.dir, "data"),
		"listeners":                      strings.Join(listeners, ","),
		"advertised.listeners":           strings.Join(advertised, ","),
		"listener.security.protocol.map": strings.Join(protocolMap, ","),
		"inter.broker.listener.name":     "INTERNAL",
		"controller.listener.names":      "CONTROLLER",
		"controller.quorum.voters":       "1@" + k.listeners["CONTROLLER"],
		"auto.create.topics.enable":      "false",

		"offsets.topic.replication.factor":         "1",
		"offsets.topic.num.partitions":             "1",
		"transaction.state.log.replication.factor": "1",
		"transaction.state.log.min.isr":            "1",
		"transaction.state.log.num.partitions":     "1",
		"group.initial.rebalance.delay.ms":         "0",
		"group.min.session.timeout.ms":             "1000",
		"broker.heartbeat.interval.ms":             "250",
		"broker.session.timeout.ms":                "5000", // a killed broker waits this long to come back
		"log.cleaner.dedupe.buffer.size":           "4194304",
		"log.cleaner.backoff.ms":                   "500",
	}, nil
}

// fetchKafka runs the repository's script, which it looks for above the working directory.
func fetchKafka(ctx context.Context) (jars string, err error) {
	dir, err := os.Getwd()
	for ; err == nil && dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if script, err := exec.LookPath(filepath.Join(dir, ".ci", "kafka")); err == nil {
			jars, err := outputOf(exec.CommandContext(ctx, script, "fetch"))
			return strings.TrimSpace(jars), err
		}
	}
	return "", errors.Join(errors.New("found no .ci/kafka: run this inside the repository"), err)
}

func outputOf(cmd *exec.Cmd) (string, error) {
	var complaints strings.Builder
	cmd.Stderr = &complaints
	output, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s (Kafka needs Java 17 and Maven): %w\n%s%s", cmd, err, output, &complaints)
	}
	return string(output), nil
}

// Tool runs one of Kafka's Java programs, such as org.apache.kafka.tools.ConsoleProducer, and returns what it prints.
func (k *Kafka) Tool(ctx context.Context, input, class string, args ...string) (string, error) {
	command := slices.Concat(javaCommand(false), []string{class}, args)
	cmd := serverCommand(ctx, k.dir, command[0], command[1:]...)
	cmd.Stdin = strings.NewReader(input)
	return outputOf(cmd)
}

// Start brings a stopped or killed broker back, with its data and its addresses.
func (k *Kafka) Start(ctx context.Context) (err error) {
	if k.stop != nil {
		return errors.New("the broker is running")
	}
	ready := func(ctx context.Context) error { return k.checkLeaders(ctx) }
	command := slices.Concat([]string{"/bin/sh", "-c", `echo $$ >pid; exec "$@"`, "sh"}, k.java, []string{"kafka.Kafka", "server.properties"})
	k.stop, err = startDaemon(ctx, k.dir, ready, command...)
	return err
}

// Stop shuts the broker down in good order.
func (k *Kafka) Stop(ctx context.Context) error {
	if k.stop == nil {
		return nil
	}
	defer k.Kill()
	text, err := os.ReadFile(filepath.Join(k.dir, "pid"))
	if err != nil {
		return err
	}
	pid, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		return err
	}
	if err := syscall.Kill(pid, syscall.SIGTERM); err != nil {
		return err
	}
	return retryUntilNil(ctx, func(context.Context) error {
		if syscall.Kill(pid, 0) == nil {
			return errors.New("the broker is still running")
		}
		return nil
	})
}

// Kill ends the broker at once, as a crash would.
func (k *Kafka) Kill() {
	if k.stop != nil {
		k.stop()
		k.stop = nil
	}
}

// Close kills the broker and removes its data.
func (k *Kafka) Close() error {
	k.Kill()
	return os.RemoveAll(k.dir)
}

// CreateTopic returns once the topic's partitions have a leader. It leaves an existing topic as it is. Settings such
// as "cleanup.policy" may be nil.
func (k *Kafka) CreateTopic(ctx context.Context, topic string, partitions int, settings map[string]string) error {
	config := kafkago.TopicConfig{Topic: topic, NumPartitions: partitions, ReplicationFactor: 1}
	for name, value := range settings {
		config.ConfigEntries = append(config.ConfigEntries, kafkago.ConfigEntry{ConfigName: name, ConfigValue: value})
	}
	client, hangUp := k.admin()
	defer hangUp()
	response, err := client.CreateTopics(ctx, &kafkago.CreateTopicsRequest{Topics: []kafkago.TopicConfig{config}})
	if err == nil {
		err = response.Errors[topic]
	}
	if err != nil && !errors.Is(err, kafkago.TopicAlreadyExists) {
		return fmt.Errorf("create topic %s: %w", topic, err)
	}
	return retryUntilNil(ctx, func(ctx context.Context) error { return k.checkLeaders(ctx, topic) })
}

// checkLeaders returns nil if the broker serves these topics, or with none given, all that it has.
func (k *Kafka) checkLeaders(ctx context.Context, topics ...string) error {
	client, hangUp := k.admin()
	defer hangUp()
	cluster, err := client.Metadata(ctx, &kafkago.MetadataRequest{Topics: topics})
	if err != nil {
		return err
	}
	if len(cluster.Brokers) == 0 {
		return kafkago.BrokerNotAvailable
	}
	for _, topic := range cluster.Topics {
		err = errors.Join(err, topic.Error)
		for _, p := range topic.Partitions {
			err = errors.Join(err, p.Error)
		}
	}
	return err
}

// admin returns a client with no cached metadata.
func (k *Kafka) admin() (client *kafkago.Client, hangUp func()) {
	transport := new(kafkago.Transport)
	return &kafkago.Client{Addr: kafkago.TCP(k.listeners["INTERNAL"]), Transport: transport, Timeout: pgtest.Patience}, transport.CloseIdleConnections
}
