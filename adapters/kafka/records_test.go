package kafka

import (
	"encoding/binary"
	"hash/crc32"
	"slices"
	"testing"

	"github.com/segmentio/kafka-go/compress"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/parcelflow/waybill/bus"
)

var orders0 = partition{"orders", 0}

// storedBatch is a batch as a broker keeps it.
func storedBatch(t require.TestingT, baseOffset uint64, compression compress.Compression, messages ...bus.Message) []byte {
	var w batchWriter
	for i := range messages {
		require.True(t, w.add(&messages[i], batchLimit))
	}
	framed, err := w.finish(compression)
	require.NoError(t, err)
	binary.BigEndian.PutUint64(framed[4:], baseOffset)
	return framed[4:]
}

func resealed(batch []byte) []byte {
	binary.BigEndian.PutUint32(batch[checksumAt:], crc32.Checksum(batch[checksumEnd:], castagnoli))
	return batch
}

func unpacked(from int64, batches ...[]byte) (delivery, error) {
	r := reply{next: offsets{}, wanted: offsets{orders0: from}}
	err := r.unpack(orders0, fetchedPartition{Batches: slices.Concat(batches...)})
	return r.delivery, err
}

func TestABatchReadsBackFromAnyOffsetBeforeACutOne(t *testing.T) {
	t.Parallel()
	message := rapid.Custom(func(t *rapid.T) bus.Message {
		return bus.Message{
			Topic: "orders", Key: rapid.String().Draw(t, "key"), Body: rapid.SliceOfN(rapid.Byte(), 1, 300).Draw(t, "body"),
			Headers: rapid.MapOfN(rapid.String(), rapid.String(), 1, 12).Draw(t, "headers"),
		}
	})
	rapid.Check(t, func(t *rapid.T) {
		messages := rapid.SliceOfN(message, 1, 10).Draw(t, "messages")
		batch := storedBatch(t, 100, compress.Compression(rapid.Int8Range(0, 4).Draw(t, "codec")), messages...)
		skip := rapid.IntRange(0, len(messages)-1).Draw(t, "skip")
		got, err := unpacked(int64(100+skip), batch, batch[:rapid.IntRange(0, len(batch)-1).Draw(t, "cut")])
		require.NoError(t, err)
		for i := range messages {
			messages[i].Origin = newMessageIDs(orders0).at(int64(100 + i))
		}
		assert.Equal(t, messages[skip:], got.messages)
		assert.Equal(t, offsets{orders0: int64(100 + len(messages))}, got.next)
	})
}

func TestABatchEmptiedByCompactionIsPassed(t *testing.T) {
	t.Parallel()
	empty := storedBatch(t, 100, compress.None)
	binary.BigEndian.PutUint32(empty[checksumEnd+2:], 49) // the last offset's delta
	got, err := unpacked(120, resealed(empty))
	require.NoError(t, err)
	assert.Empty(t, got.messages)
	assert.Equal(t, offsets{orders0: 150}, got.next)
}

func TestADamagedBatchIsNeverPassed(t *testing.T) {
	t.Parallel()
	m := bus.Message{Key: "key", Body: []byte("body"), Headers: map[string]string{"name": "value"}}
	rapid.Check(t, func(t *rapid.T) {
		damaged := storedBatch(t, 1, compress.None, m, m)
		damaged[rapid.IntRange(formatAt, len(damaged)-1).Draw(t, "at")] ^= rapid.ByteMin(1).Draw(t, "bits")
		got, err := unpacked(0, storedBatch(t, 0, compress.None, m), damaged, storedBatch(t, 3, compress.None, m))
		require.Error(t, err)
		assert.Len(t, got.messages, 1)
		assert.Equal(t, offsets{orders0: 1}, got.next)
		assert.NotPanics(t, func() { _, _ = unpacked(0, resealed(damaged)) }, "nonsense with a right checksum")
	})
}

func TestUnpackingStopsAtItsLimit(t *testing.T) {
	t.Parallel()
	m := bus.Message{Body: make([]byte, unpackLimit)}
	got, err := unpacked(0, storedBatch(t, 0, compress.Lz4, m), storedBatch(t, 1, compress.Lz4, m))
	require.NoError(t, err)
	assert.Equal(t, offsets{orders0: 1}, got.next)
}

func FuzzRecordBatch(f *testing.F) {
	m := bus.Message{Key: "k", Headers: map[string]string{"name": "value"}, Body: []byte("body")}
	f.Add(storedBatch(f, 7, compress.None, m, m))
	f.Fuzz(func(t *testing.T, data []byte) {
		if data = slices.Clone(data); len(data) >= headerSize {
			// Get past the checksum to our own reader. The unpackers are kafka-go's.
			binary.BigEndian.PutUint32(data[lengthAt:], uint32(len(data)-lengthEnd))
			data[checksumEnd+1] &^= 7
			resealed(data)
		}
		got, err := unpacked(0, data)
		if err != nil {
			return
		}
		size := 0
		for _, m := range got.messages {
			size += len(m.Key) + len(m.Body)
			require.Equal(t, "orders", m.Topic)
		}
		require.LessOrEqual(t, size+len(got.messages), len(data), "more came out than went in")
	})
}
