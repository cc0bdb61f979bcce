package envelope_test

import (
	"encoding/json"
	"runtime"
	"sort"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
)

func eachCodec(t *testing.T, test func(*testing.T, envelope.Codec)) {
	t.Helper()
	for name, codec := range codecs {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, codec)
		})
	}
}

func TestEveryEventSurvivesTheWire(t *testing.T) {
	t.Parallel()
	eachCodec(t, func(t *testing.T, codec envelope.Codec) {
		rapid.Check(t, func(t *rapid.T) {
			event := validEvents().Draw(t, "event")
			require.NoError(t, event.Validate(0))
			got := decode(t, codec, encode(t, codec, event))
			requireSame(t, event, got)
			require.Equal(t, event.Digest(), got.Digest())
		})
	})
}

func TestWhatAnAppendTakesAConsumerTakes(t *testing.T) {
	t.Parallel()
	eachCodec(t, func(t *testing.T, codec envelope.Codec) {
		rapid.Check(t, func(t *rapid.T) {
			stored := validEvents().Draw(t, "event")
			if rapid.Bool().Draw(t, "trace ID left to be derived") {
				stored.TraceID = ""
			}
			sealed := stored
			sealed.AggregateSequence, sealed.AppendedAt = 0, time.Time{}
			tightest := 1 + sort.Search(1<<20, func(limit int) bool { return sealed.Validate(limit+1) == nil })

			for _, event := range []envelope.Event{stored, stored.Marker()} {
				message := withHeaders(encode(t, codec, event), map[string]string{"x-added-by-broker": "1"})
				require.NoError(t, decode(t, codec, message).Validate(tightest))
			}
		})
	})
}

func TestTheLargestEventFitsKafkasDefault(t *testing.T) {
	t.Parallel()
	const kafkaDefault = 1_048_588
	for _, filler := range []string{"a", "<", "\"", "\n", "\u0085"} {
		with := func(n int) envelope.Event {
			e := full()
			e.Metadata["filler"] = strings.Repeat(filler, n)
			return e
		}
		most := sort.Search(envelope.DefaultMaxBytes, func(n int) bool { return with(n+1).Validate(0) != nil })
		message := encode(t, binary, with(most))
		size := len(message.Key) + len(message.Body)
		for name, value := range message.Headers {
			size += len(name) + len(value)
			assert.False(t, strings.ContainsFunc(value, unicode.IsControl), "CloudEvents allows none in %s", name)
		}
		assert.Less(t, size, kafkaDefault, "%q", filler)
		assert.Greater(t, size, envelope.DefaultMaxBytes-100, "%q", filler)
	}
}

// It is not parallel, since it counts the whole process's allocations.
func TestAnOversizedEventIsRefusedWithoutACopy(t *testing.T) {
	event := plain()
	event.Data = []byte(`"` + strings.Repeat("a", 8<<20) + `"`)
	for name, codec := range codecs {
		message := encode(t, codec, event)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		got := decode(t, codec, message)
		err := got.Validate(0)
		runtime.ReadMemStats(&after)

		requireField(t, err, "data")
		assert.Equal(t, event.Stream(), got.Stream(), name)
		assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(64<<10), name)
	}
}

func TestF57_AwkwardJSONKeepsItsBytesAndDigest(t *testing.T) {
	t.Parallel()
	event := plain()
	event.Data = []byte(awkwardJSON)
	eachCodec(t, func(t *testing.T, codec envelope.Codec) {
		text, err := json.Marshal(decode(t, codec, encode(t, codec, event)))
		require.NoError(t, err)
		var got envelope.Event
		require.NoError(t, json.Unmarshal(text, &got))
		requireSame(t, event, got)
		assert.Equal(t, event.Digest(), got.Digest())
	})
}

func TestF59_OneUTCValueInMicroseconds(t *testing.T) {
	t.Parallel()
	draft := orderAccepted.New(envelope.Key{Tenant: "tn-a", Aggregate: "ord-701"}, order{})
	draft.OccurredAt = time.Date(2026, 3, 4, 19, 6, 7, 123456789, time.FixedZone("", 14*60*60))
	event, err := draft.Seal(t.Context(), "order-service", "")
	require.NoError(t, err)
	assert.Equal(t, plain().OccurredAt, event.OccurredAt)
	assert.Equal(t, "2026-03-04T05:06:07.123456Z", encode(t, binary, event).Headers["ce_time"])
	eachCodec(t, func(t *testing.T, codec envelope.Codec) {
		handled, err := orderAccepted.Decode(decode(t, codec, encode(t, codec, event)))
		require.NoError(t, err)
		assert.Equal(t, plain().OccurredAt, handled.OccurredAt)
	})
}

func TestMessageIDs(t *testing.T) {
	t.Parallel()
	otherTenant, otherSource := plain(), plain()
	otherTenant.TenantID, otherSource.Source = "tn-b", "other"
	id := plain().Message().ID
	assert.Equal(t, id, full().Message().ID)
	for _, other := range []envelope.Event{plain().Marker(), otherTenant, otherSource} {
		assert.NotEqual(t, id, other.Message().ID)
	}
}

func BenchmarkHotPath(b *testing.B) {
	event := plain()
	event.AggregateSequence, event.TraceID, event.TraceParent = 1234, traceID, traceParent
	event.Data = []byte(`"` + strings.Repeat("a", 254) + `"`)
	run := func(name string, step func()) {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				step()
			}
		})
	}
	run("Validate", func() { _ = event.Validate(0) })
	run("Digest", func() { _ = event.Digest() })
	for name, codec := range map[string]envelope.Codec{"binary": binary, "structured": structured} {
		var message bus.Message
		run("Encode/"+name, func() { message, _ = codec.Encode(event) })
		message = encode(b, codec, event)
		run("Decode/"+name, func() { _, _ = codec.Decode(message) })
	}
}
