package kafka_test

import (
	"fmt"
	"path"
	"strings"
	"testing"

	"github.com/segmentio/kafka-go/compress"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/adapters/kafka"
	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/internal/kafkatest"
)

func javaTool(t *testing.T, input, class, topic string, args ...string) string {
	t.Helper()
	output, err := broker.Tool(t.Context(), input, "org.apache.kafka.tools."+class,
		append(args, "--bootstrap-server", broker.Addr(), "--topic", topic)...)
	require.NoError(t, err)
	return output
}

func TestF38_JavaMessagesAreReadAndTheirPartitionsAreOurs(t *testing.T) {
	t.Parallel()
	topic, b := newTopic(t, 12, nil), connect(t)
	var input strings.Builder
	want := map[string]bus.Message{}
	for i := range 300 {
		m := bus.Message{
			Topic: topic, Key: fmt.Sprint("tn-", strings.Repeat("a", i%7), "/ord-", i), Body: fmt.Appendf(nil, `{"n":%d}`, i),
			Headers: map[string]string{"ce_id": fmt.Sprint(i), "content-type": "application/json"},
		}
		want[m.Key] = m
		fmt.Fprintf(&input, "ce_id:%d,content-type:application/json\t%s\t%s\n", i, m.Key, m.Body)
	}
	javaTool(t, input.String(), "ConsoleProducer", topic, "--compression-codec", "snappy",
		"--property", "parse.key=true", "--property", "parse.headers=true")

	got := kafkatest.Record(t, b, topic, topic).Await(t, len(want))
	for i, id := range kafkatest.Accepted(t, b, got) {
		assert.Equal(t, path.Dir(got[i].Origin), path.Dir(id), "the partition of %s", got[i].Key)
		got[i].Origin = ""
		assert.Equal(t, want[got[i].Key], got[i])
	}
}

func TestJavaReadsOurMessagesInEveryCodec(t *testing.T) {
	t.Parallel()
	topic := newTopic(t, 1, nil)
	var want []string
	for _, codec := range []compress.Compression{compress.None, compress.Gzip, compress.Snappy, compress.Lz4, compress.Zstd} {
		messages := kafkatest.Messages(topic, len(want), 3, 2)
		for i, m := range messages {
			messages[i].Headers = map[string]string{"codec": codec.String()}
			want = append(want, fmt.Sprintf("Offset:%d\tcodec:%s\t%s\t%s", len(want), codec, m.Key, m.Body))
		}
		kafkatest.Accepted(t, kafkatest.Connect(t, kafka.Config{Brokers: []string{broker.Addr()}, Compression: codec}), messages)
	}
	output := javaTool(t, "", "consumer.ConsoleConsumer", topic, "--partition", "0", "--offset", "earliest",
		"--max-messages", fmt.Sprint(len(want)), "--timeout-ms", fmt.Sprint(kafkatest.Patience.Milliseconds()),
		"--property", "print.offset=true", "--property", "print.headers=true", "--property", "print.key=true")
	assert.Contains(t, output, strings.Join(want, "\n"))
}
