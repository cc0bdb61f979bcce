package kafka

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol"
	"github.com/segmentio/kafka-go/protocol/produce"
	"github.com/segmentio/kafka-go/protocol/rawproduce"

	"github.com/parcelflow/waybill/bus"
)

const (
	// batchLimit fits a topic's default max.message.bytes.
	batchLimit = 1_000_000
	// requestLimit is the size at which a request takes no more partitions.
	requestLimit = 4 << 20
	// A broker works through a connection's requests one by one, so a route
	// gets another connection for every so many messages, up to a limit.
	messagesPerConnection = 500
	connectionsPerRoute   = 4
)

var batchWriters = sync.Pool{New: func() any { return new(batchWriter) }}

// chunk is the head of a lane, encoded as one batch.
type chunk struct {
	*lane
	count int
	size  int // uncompressed
	batch []byte
}

// share deals the lanes of one route out to connections.
func share(lanes []*lane) [][]*lane {
	messages := 0
	for _, l := range lanes {
		messages += len(l.pending)
	}
	shares := make([][]*lane, min(1+messages/messagesPerConnection, connectionsPerRoute, len(lanes)))
	for i, l := range lanes {
		shares[i%len(shares)] = append(shares[i%len(shares)], l)
	}
	return shares
}

// produce writes lanes of one route until each is empty or has failed.
func (p *publication) produce(ctx context.Context, lanes []*lane) {
	w := batchWriters.Get().(*batchWriter)
	defer batchWriters.Put(w)
	for {
		chunks := p.encode(w, lanes)
		if len(chunks) == 0 {
			return
		}
		answers, err := p.send(ctx, chunks)
		if err != nil {
			for _, l := range lanes {
				if len(l.pending) > 0 && l.err == nil {
					l.err = err
				}
			}
			return
		}
		for _, c := range chunks {
			p.record(c, answers[c.index])
		}
	}
}

// encode builds the next request's batches.
func (p *publication) encode(w *batchWriter, lanes []*lane) []chunk {
	w.out = w.out[:0]
	chunks := make([]chunk, 0, len(lanes))
	for _, l := range lanes {
		for l.err == nil && len(l.pending) > 0 && len(w.out) < requestLimit {
			for w.count < len(l.pending) && w.add(&p.messages[l.pending[w.count]], l.limit) {
				continue
			}
			c := chunk{lane: l, count: w.count, size: w.size()}
			if c.size > maxBatchSize {
				*w = batchWriter{out: w.out}
				p.reject(c, kafkago.MessageSizeTooLarge)
				continue
			}
			if c.batch, l.err = w.finish(p.config.Compression); l.err == nil {
				chunks = append(chunks, c)
			}
			break
		}
	}
	return chunks
}

// send makes one request, and returns an answer for every chunk's partition.
func (p *publication) send(ctx context.Context, chunks []chunk) (map[int32]produce.ResponsePartition, error) {
	route := chunks[0].route()
	if route.leader == "" {
		return nil, kafkago.LeaderNotAvailable
	}
	patience := p.config.Timeout
	if deadline, ok := ctx.Deadline(); ok {
		patience = min(patience, time.Until(deadline))
	}
	var response *produce.Response
	err := p.pool.use(ctx, route.leader, func(c *conn) error {
		topic := rawproduce.RequestTopic{Topic: route.topic, Partitions: make([]rawproduce.RequestPartition, len(chunks))}
		for i, c := range chunks {
			topic.Partitions[i] = rawproduce.RequestPartition{
				Partition: c.index,
				RecordSet: protocol.RawRecordSet{Reader: bytes.NewReader(c.batch)},
			}
		}
		return roundTrip(c, &rawproduce.Request{
			Acks: int16(kafkago.RequireAll),
			// The broker gives up first, and so can say which partitions made it.
			Timeout: milliseconds(patience * 9 / 10),
			Topics:  []rawproduce.RequestTopic{topic},
		}, &response)
	})
	if err != nil {
		return nil, err
	}
	answers := make(map[int32]produce.ResponsePartition, len(chunks))
	for _, topic := range response.Topics {
		for _, answer := range topic.Partitions {
			answers[answer.Partition] = answer
		}
	}
	for _, c := range chunks {
		if _, ok := answers[c.index]; !ok {
			return nil, fmt.Errorf("broker %s left %s out of its answer", route.leader, c.partition)
		}
	}
	return answers, nil
}

// record acts on the broker's answer for one chunk.
func (p *publication) record(c chunk, answer produce.ResponsePartition) {
	err := codeError(answer.ErrorCode)
	if err != nil && answer.ErrorMessage != "" {
		err = fmt.Errorf("%w: %s", err, answer.ErrorMessage)
	}
	switch {
	case err == nil:
		ids := newMessageIDs(c.partition)
		for n, i := range c.pending[:c.count] {
			p.results[i].BrokerMessageID = ids.at(answer.BaseOffset + int64(n))
		}
		c.pending = c.pending[c.count:]
	case !blamesRecords(err):
		c.err = err
	case c.count > 1:
		c.limit = c.size / 2 // only a message that fails alone is to blame
	default:
		p.reject(c, err)
	}
}

// reject gives up on a chunk of one message, and holds back the rest of its key.
func (p *publication) reject(c chunk, cause error) {
	key := p.messages[c.pending[0]].Key
	p.fail(c.pending[:1], fmt.Errorf("%w: %d bytes for topic %q: %w", bus.ErrRejected, c.size, c.topic, cause))
	c.pending = slices.DeleteFunc(c.pending[1:], func(i int) bool {
		behind := p.messages[i].Key == key
		if behind {
			p.results[i].Err = bus.ErrNotAttempted
		}
		return behind
	})
}

func milliseconds(d time.Duration) int32 {
	return int32(max(1, d.Milliseconds()))
}
