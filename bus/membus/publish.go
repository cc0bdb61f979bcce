package membus

import (
	"context"
	"errors"
	"fmt"
	"strconv"

	"github.com/parcelflow/waybill/bus"
)

var errAckLost = errors.New("membus: no answer from the broker")

// Publish implements [bus.Publisher]. A broker message ID is the topic and the
// message's index in [Bus.Messages], such as "orders/0".
func (b *Bus) Publish(ctx context.Context, messages []bus.Message) []bus.Result {
	b.mu.Lock()
	faults := b.faults
	b.mu.Unlock()

	type stream struct{ topic, key string }
	failed := map[stream]bool{}
	results := make([]bus.Result, len(messages))
	for i, m := range messages {
		s := stream{m.Topic, m.Key}
		switch {
		case faults.Down:
			results[i].Err = fmt.Errorf("membus: %w", bus.ErrBrokerDown)
		case failed[s]:
			results[i].Err = bus.ErrNotAttempted
		default:
			results[i] = b.publish(ctx, m, faults)
		}
		if results[i].Err != nil {
			failed[s] = true
		}
	}
	// Waking subscribers only now lets them take the call as one batch.
	b.changed.Broadcast()
	return results
}

func (b *Bus) publish(ctx context.Context, m bus.Message, faults Faults) bus.Result {
	if err := ctx.Err(); err != nil {
		return bus.Result{Err: err}
	}
	if limit := faults.MaxMessageBytes; limit > 0 && size(m) > limit {
		return bus.Result{Err: fmt.Errorf("membus: %w: %d bytes is over the limit of %d", bus.ErrRejected, size(m), limit)}
	}
	if faults.PublishError != nil {
		if err := faults.PublishError(m); err != nil {
			return bus.Result{Err: err}
		}
	}
	id := b.store(clone(m))
	if faults.LoseAck != nil && faults.LoseAck(m) {
		return bus.Result{Err: errAckLost}
	}
	return bus.Result{BrokerMessageID: id}
}

func (b *Bus) store(m bus.Message) string {
	p := partitionOf(m.Key)
	b.mu.Lock()
	defer b.mu.Unlock()
	t := b.topic(m.Topic)
	m.Origin = m.Topic + "/" + strconv.Itoa(len(t.log))
	t.offsets[p] = append(t.offsets[p], len(t.log))
	t.log = append(t.log, m)
	return m.Origin
}

func size(m bus.Message) int {
	n := len(m.Key) + len(m.Body)
	for name, value := range m.Headers {
		n += len(name) + len(value)
	}
	return n
}
