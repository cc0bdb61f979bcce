package membus

import (
	"math/rand/v2"

	"github.com/parcelflow/waybill/bus"
)

// Faults says how a [Bus] misbehaves. The zero value is a healthy broker.
// Its functions are called with no lock held, from every goroutine that
// publishes.
type Faults struct {
	// Down fails every publish with [bus.ErrBrokerDown], delivers nothing, and
	// loses the acknowledgements of batches in flight.
	Down bool
	// PublishError is asked about each message before it is stored. An error
	// becomes that message's result, and the message is not stored.
	PublishError func(bus.Message) error
	// LoseAck is asked about each message that is stored. If it says true,
	// the publisher gets an error all the same, as after a timeout.
	LoseAck func(bus.Message) bool
	// MaxMessageBytes fails a message with [bus.ErrRejected] if its key,
	// headers and body together are larger. Zero means no limit.
	MaxMessageBytes int
	// Duplicate delivers every batch twice.
	Duplicate bool
	// Shuffle delivers each batch in random order, cut into smaller batches,
	// so that a message can be handled before an earlier one of its key.
	Shuffle bool
	// Seed decides the order that Shuffle gives.
	Seed uint64
}

// SetFaults replaces the bus's faults. SetFaults(Faults{}) heals it.
func (b *Bus) SetFaults(faults Faults) {
	b.change(func() {
		b.faults = faults
		b.random = rand.New(rand.NewPCG(faults.Seed, 0))
	})
}

// Rewind makes a group receive all its topics again from the oldest message.
// Its subscribers may be running.
func (b *Bus) Rewind(group string) {
	b.change(func() {
		for _, t := range b.topics {
			g := t.group(group)
			g.acknowledged = [partitions]int{}
			g.rewinds++
		}
	})
}

// deliveries returns the calls to a handler that one batch becomes.
func (b *Bus) deliveries(batch []*bus.Message) [][]*bus.Message {
	var calls [][]*bus.Message
	if b.faults.Shuffle {
		b.random.Shuffle(len(batch), func(i, j int) { batch[i], batch[j] = batch[j], batch[i] })
		for len(batch) > 1 {
			cut := 1 + b.random.IntN(len(batch)-1)
			calls, batch = append(calls, batch[:cut]), batch[cut:]
		}
	}
	calls = append(calls, batch)
	if b.faults.Duplicate {
		calls = append(calls, calls...)
	}
	return calls
}
