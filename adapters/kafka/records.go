package kafka

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"strconv"
	"time"

	"github.com/segmentio/kafka-go/compress"
	"github.com/segmentio/kafka-go/protocol"

	"github.com/parcelflow/waybill/bus"
)

// This file reads and writes Kafka's record batch, format 2. kafka-go's own
// codec drops a batch's last offset, without which a reader cannot pass what
// compaction removed, and it allocates twice for every header.

// batchHeader is laid out as on the wire.
type batchHeader struct {
	BaseOffset      int64
	Length          int32 // of all that follows it
	LeaderEpoch     int32
	Format          int8
	Checksum        uint32 // of all that follows it
	Attributes      protocol.Attributes
	LastOffsetDelta int32
	FirstTimestamp  int64
	MaxTimestamp    int64
	ProducerID      int64
	ProducerEpoch   int16
	BaseSequence    int32
	Count           int32
}

const (
	batchFormat = 2

	// Places in a batchHeader.
	lengthAt, lengthEnd     = 8, 12
	formatAt                = 16
	checksumAt, checksumEnd = 17, 21
	headerSize              = 61

	// maxBatchSize bounds a batch once uncompressed. It is under the size at
	// which a broker drops a request with no answer.
	maxBatchSize = 64 << 20
)

var (
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
	errCorrupt = errors.New("corrupt record batch")
)

// batchWriter builds batches one after another in a buffer that can be reused.
type batchWriter struct {
	out     []byte // finished batches, each behind its length
	records []byte // the records of the open batch
	record  []byte
	count   int
}

// add puts m in the open batch, unless that has a record already and would grow
// past limit bytes.
func (w *batchWriter) add(m *bus.Message, limit int) bool {
	r := w.record[:0]
	r = append(r, 0, 0) // no attributes, and the batch's timestamp
	r = binary.AppendVarint(r, int64(w.count))
	r = appendField(r, m.Key)
	r = appendField(r, m.Body) // never null, which would be a tombstone
	r = binary.AppendVarint(r, int64(len(m.Headers)))
	for name, value := range m.Headers {
		r = appendField(appendField(r, name), value)
	}
	w.record = r
	if w.count > 0 && w.size()+binary.MaxVarintLen32+len(r) > limit {
		return false
	}
	w.records = appendField(w.records, r)
	w.count++
	return true
}

// size is that of the open batch, uncompressed.
func (w *batchWriter) size() int { return headerSize + len(w.records) }

// finish closes the open batch and returns it as a request carries it.
func (w *batchWriter) finish(compression compress.Compression) ([]byte, error) {
	records, count := w.records, int32(w.count)
	w.records, w.count = w.records[:0], 0
	if codec := compression.Codec(); codec != nil {
		var packed bytes.Buffer
		packer := codec.NewWriter(&packed)
		_, err := packer.Write(records)
		if err = errors.Join(err, packer.Close()); err != nil {
			return nil, fmt.Errorf("compress with %s: %w", compression, err)
		}
		records = packed.Bytes()
	}
	// Brokers expire records by this time, so it is not the event's.
	now := time.Now().UnixMilli()
	size := int32(headerSize + len(records))
	start := len(w.out)
	out, err := binary.Append(w.out, binary.BigEndian, struct {
		Size   int32
		Header batchHeader
	}{size, batchHeader{
		Length: size - lengthEnd, LeaderEpoch: -1, Format: batchFormat, Attributes: protocol.Attributes(compression),
		LastOffsetDelta: count - 1, FirstTimestamp: now, MaxTimestamp: now,
		ProducerID: -1, ProducerEpoch: -1, BaseSequence: -1, Count: count,
	}})
	if err != nil {
		return nil, err
	}
	out = append(out, records...)
	w.out = out
	batch := w.out[len(w.out)-int(size):]
	binary.BigEndian.PutUint32(batch[checksumAt:], crc32.Checksum(batch[checksumEnd:], castagnoli))
	return w.out[start:], nil
}

func appendField[T string | []byte](b []byte, field T) []byte {
	return append(binary.AppendVarint(b, int64(len(field))), field...)
}

// batch is a record batch whose checksum is right.
type batch struct {
	batchHeader
	payload []byte
}

func (b *batch) lastOffset() int64 { return b.BaseOffset + int64(b.LastOffsetDelta) }

// cutBatch takes the first batch off data. It returns none if data ends inside
// it, as a reply does that reached its size limit.
func cutBatch(data []byte) (first *batch, rest []byte, err error) {
	if len(data) <= formatAt {
		return nil, nil, nil
	}
	if format := data[formatAt]; format != batchFormat {
		return nil, nil, fmt.Errorf("record format %d is not supported, only that of Kafka 0.11 and later", format)
	}
	size := lengthEnd + int64(binary.BigEndian.Uint32(data[lengthAt:]))
	if size > int64(len(data)) {
		return nil, nil, nil
	}
	first = new(batch)
	if _, err := binary.Decode(data[:size], binary.BigEndian, &first.batchHeader); err != nil ||
		first.Checksum != crc32.Checksum(data[checksumEnd:size], castagnoli) {
		return nil, nil, errCorrupt
	}
	first.payload = data[headerSize:size]
	return first, data[size:], nil
}

// records returns the batch's records, uncompressed.
func (b *batch) records() ([]byte, error) {
	compression := b.Attributes.Compression()
	if compression == compress.None || b.Count == 0 {
		return b.payload, nil
	}
	codec := compression.Codec()
	if codec == nil {
		return nil, fmt.Errorf("compression codec %d is not supported", compression)
	}
	unpacker := codec.NewReader(bytes.NewReader(b.payload))
	records, err := io.ReadAll(io.LimitReader(unpacker, maxBatchSize+1))
	if err = errors.Join(err, unpacker.Close()); err != nil {
		return nil, fmt.Errorf("%w: %w", errCorrupt, err)
	}
	if len(records) > maxBatchSize {
		return nil, fmt.Errorf("record batch unpacks to more than %d MiB", maxBatchSize>>20)
	}
	return records, nil
}

// appendMessages adds the batch's messages from offset on, and returns the
// size of its records. Bodies point into the batch.
func (b *batch) appendMessages(messages []bus.Message, p partition, offset int64) ([]bus.Message, int, error) {
	records, err := b.records()
	if err != nil {
		return nil, 0, err
	}
	all, ids := fieldReader{data: records}, newMessageIDs(p)
	for range b.Count {
		r := fieldReader{data: all.field()}
		r.take(1)  // attributes
		r.varint() // timestamp
		at := b.BaseOffset + r.varint()
		m := bus.Message{Topic: p.topic, Key: string(r.field()), Body: r.field(), Headers: r.headers()}
		if all.bad || r.bad {
			return nil, 0, errCorrupt
		}
		if at >= offset { // brokers send whole batches
			m.Origin = ids.at(at)
			messages = append(messages, m)
		}
	}
	return messages, len(records), nil
}

// fieldReader reads a record. Once bad is set, its results mean nothing.
type fieldReader struct {
	data []byte
	bad  bool
}

func (r *fieldReader) take(n int64) []byte {
	if n > int64(len(r.data)) {
		r.bad = true
		return nil
	}
	taken := r.data[:n:n]
	r.data = r.data[n:]
	return taken
}

func (r *fieldReader) varint() int64 {
	v, n := binary.Varint(r.data)
	if n <= 0 {
		r.bad = true
		return 0
	}
	r.data = r.data[n:]
	return v
}

func (r *fieldReader) field() []byte {
	if n := r.varint(); n >= 0 {
		return r.take(n)
	}
	return nil
}

// headers reads the rest of the record.
func (r *fieldReader) headers() map[string]string {
	count := r.varint()
	if count == 0 {
		return nil
	}
	text := string(r.data) // one copy, which all names and values share
	next := func() string {
		n := len(r.field())
		end := len(text) - len(r.data)
		return text[end-n : end]
	}
	headers := make(map[string]string, max(0, min(count, 64)))
	for ; count > 0 && !r.bad; count-- {
		name := next()
		headers[name] = bus.JoinHeader(headers[name], next())
	}
	return headers
}

// messageIDs writes topic/partition/offset for the offsets of one partition.
type messageIDs []byte

func newMessageIDs(p partition) messageIDs {
	const maxDigits = 20
	prefix := p.String() + "/"
	return append(make([]byte, 0, len(prefix)+maxDigits), prefix...)
}

func (prefix messageIDs) at(offset int64) string {
	return string(strconv.AppendInt(prefix, offset, 10))
}
