package kafka

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"slices"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol"
	"github.com/segmentio/kafka-go/protocol/fetch"
	"github.com/segmentio/kafka-go/protocol/listoffsets"
)

const (
	// fetchWait is how long a broker holds a fetch while there is nothing new.
	// It adds no latency: the first byte ends the wait.
	fetchWait = 500 * time.Millisecond
	// Brokers exceed these limits only to send one batch that is larger.
	fetchLimit          = 1 << 20 // shared among the leaders
	partitionFetchLimit = 1 << 20
	// unpackLimit is where decoding a reply stops; the rest is fetched again.
	unpackLimit = 3 << 20
	// messageOverhead is about what a message and its map of headers take in memory.
	messageOverhead = 1024
)

// reply is the outcome of one fetch.
type reply struct {
	delivery
	leader   string
	wanted   offsets
	failures map[partition]error
	// otherLeaders share the limits, so that a large cluster takes no more memory.
	otherLeaders int
}

// fetchResponse is kafka-go's, with the record batches left as bytes.
type fetchResponse struct {
	CorrelationID  int32 `kafka:"min=v4,max=v11"`
	ThrottleTimeMs int32 `kafka:"min=v4,max=v11"`
	ErrorCode      int16 `kafka:"min=v7,max=v11"`
	SessionID      int32 `kafka:"min=v7,max=v11"`
	Topics         []struct {
		Topic      string             `kafka:"min=v4,max=v11"`
		Partitions []fetchedPartition `kafka:"min=v4,max=v11"`
	} `kafka:"min=v4,max=v11"`
}

type fetchedPartition struct {
	Partition            int32                       `kafka:"min=v4,max=v11"`
	ErrorCode            int16                       `kafka:"min=v4,max=v11"`
	HighWatermark        int64                       `kafka:"min=v4,max=v11"`
	LastStableOffset     int64                       `kafka:"min=v4,max=v11"`
	LogStartOffset       int64                       `kafka:"min=v5,max=v11"`
	Aborted              []fetch.ResponseTransaction `kafka:"min=v4,max=v11"`
	PreferredReadReplica int32                       `kafka:"min=v11,max=v11"`
	Batches              []byte                      `kafka:"min=v4,max=v11"`
}

// fetch reads from one leader. If a partition has no offset yet, it finds the
// oldest instead.
func (b *Bus) fetch(ctx context.Context, leader string, wanted offsets, otherLeaders int) *reply {
	r := &reply{next: offsets{}, leader: leader, wanted: wanted, failures: map[partition]error{}, otherLeaders: otherLeaders}
	exchange := func(c *conn) error { return r.fetchRecords(c, min(fetchWait, b.config.Timeout/2)) }
	for _, offset := range wanted {
		if offset < 0 {
			exchange = r.findOldest
		}
	}
	if err := b.pool.use(ctx, leader, exchange); err != nil {
		for p := range wanted {
			r.failures[p] = err
		}
	}
	return r
}

// byTopic lists partitions in random order, so that a full reply starves none.
func byTopic[T any](wanted offsets, item func(index int32, offset int64) (T, bool)) map[string][]T {
	topics := map[string][]T{}
	for p, offset := range wanted {
		if item, ok := item(p.index, offset); ok {
			topics[p.topic] = append(topics[p.topic], item)
		}
	}
	return topics
}

func (r *reply) findOldest(c *conn) error {
	request := &listoffsets.Request{ReplicaID: -1}
	for topic, partitions := range byTopic(r.wanted, func(index int32, offset int64) (listoffsets.RequestPartition, bool) {
		return listoffsets.RequestPartition{Partition: index, CurrentLeaderEpoch: -1, Timestamp: kafkago.FirstOffset}, offset < 0
	}) {
		request.Topics = append(request.Topics, listoffsets.RequestTopic{Topic: topic, Partitions: partitions})
	}
	var response *listoffsets.Response
	if err := roundTrip(c, request, &response); err != nil {
		return err
	}
	for _, topic := range response.Topics {
		for _, answer := range topic.Partitions {
			p := partition{topic.Topic, answer.Partition}
			if r.failures[p] = codeError(answer.ErrorCode); r.failures[p] == nil {
				r.next[p] = answer.Offset
			}
		}
	}
	return nil
}

func (r *reply) fetchRecords(c *conn, wait time.Duration) error {
	request := &fetch.Request{
		ReplicaID: -1, SessionEpoch: -1, IsolationLevel: int8(kafkago.ReadCommitted),
		MaxWaitTime: milliseconds(wait), MinBytes: 1, MaxBytes: int32(fetchLimit / (1 + r.otherLeaders)),
	}
	for topic, partitions := range byTopic(r.wanted, func(index int32, offset int64) (fetch.RequestPartition, bool) {
		return fetch.RequestPartition{
			Partition: index, FetchOffset: offset, PartitionMaxBytes: partitionFetchLimit, CurrentLeaderEpoch: -1, LogStartOffset: -1,
		}, true
	}) {
		request.Topics = append(request.Topics, fetch.RequestTopic{Topic: topic, Partitions: partitions})
	}
	response, err := c.fetch(request)
	if err != nil {
		return err
	}
	for _, topic := range response.Topics {
		for _, answer := range topic.Partitions {
			p := partition{topic.Topic, answer.Partition}
			if err := r.unpack(p, answer); err != nil {
				r.failures[p] = err
			}
		}
	}
	return nil
}

func (c *conn) fetch(request *fetch.Request) (*fetchResponse, error) {
	if err := protocol.WriteRequest(c, c.fetchVersion, 0, c.clientID, request); err != nil {
		return nil, err
	}
	var size uint32
	if err := binary.Read(c, binary.BigEndian, &size); err != nil {
		return nil, err
	}
	if size > maxBatchSize+fetchLimit {
		return nil, fmt.Errorf("a reply of %d bytes is over the limit of %d MiB for a record batch", size, maxBatchSize>>20)
	}
	data := make([]byte, size)
	if _, err := io.ReadFull(c, data); err != nil {
		return nil, err
	}
	response := new(fetchResponse)
	if err := protocol.Unmarshal(data, c.fetchVersion, response); err != nil {
		return nil, err
	}
	return response, codeError(response.ErrorCode)
}

// unpack adds one partition's committed messages. Brokers send aborted records
// too, with a list of where each aborted transaction begins; it runs to that
// producer's next marker.
func (r *reply) unpack(p partition, answer fetchedPartition) error {
	if err := codeError(answer.ErrorCode); err != nil {
		return err
	}
	aborted, aborting := answer.Aborted, map[int64]bool{}
	slices.SortFunc(aborted, func(a, b fetch.ResponseTransaction) int { return cmp.Compare(a.FirstOffset, b.FirstOffset) })
	for data := answer.Batches; r.size < unpackLimit/(1+r.otherLeaders); {
		b, rest, err := cutBatch(data)
		if b == nil {
			return err
		}
		data = rest
		for ; len(aborted) > 0 && aborted[0].FirstOffset <= b.lastOffset(); aborted = aborted[1:] {
			aborting[aborted[0].ProducerID] = true
		}
		switch {
		case b.Attributes.Control():
			delete(aborting, b.ProducerID)
		case b.Attributes.Transactional() && aborting[b.ProducerID]:
		default:
			messages, size, err := b.appendMessages(r.messages, p, r.wanted[p])
			if err != nil {
				return err
			}
			r.size += size + messageOverhead*(len(messages)-len(r.messages))
			r.messages = messages
		}
		r.next[p] = max(r.wanted[p], b.lastOffset()+1)
	}
	return nil
}
