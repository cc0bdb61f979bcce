package nats

import (
	"cmp"
	"slices"
	"sync"

	"github.com/nats-io/nats.go/jetstream"
)

// delivery is a message and its sequence in the stream.
type delivery struct {
	msg      jetstream.Msg
	sequence uint64
}

// window holds a reader's unacknowledged messages, and knows when they are safe
// to handle.
//
// The server sends later messages while an earlier one, lost with a connection
// or a crashed member, waits to be redelivered. Handling those would break the
// order, and acknowledging them would acknowledge the lost one too. But the
// server numbers its deliveries, so a loss shows as a gap. From a gap on, and
// at the start, the window is in doubt until it holds everything that the
// server counts as unacknowledged.
type window struct {
	arrived chan struct{}

	mu   sync.Mutex
	held []delivery // sorted by sequence
	// floor is a sequence up to which everything is known to be acknowledged.
	floor        uint64
	lastDelivery uint64
	gaps         int
	complete     bool
	pin          string
}

func newWindow() *window { return &window{arrived: make(chan struct{}, 1)} }

func (w *window) add(msg jetstream.Msg) error {
	meta, err := msg.Metadata()
	if err != nil {
		return err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if meta.Sequence.Consumer != w.lastDelivery+1 {
		w.gaps++
		w.complete = false
		w.floor = 0 // The consumer may have been rewound.
	}
	w.lastDelivery, w.pin = meta.Sequence.Consumer, msg.Headers().Get(pinHeader)

	d := delivery{msg, meta.Sequence.Stream}
	if i, found := w.search(d.sequence); !found && d.sequence > w.floor {
		w.held = slices.Insert(w.held, i, d)
	}
	select {
	case w.arrived <- struct{}{}:
	default:
	}
	return nil
}

func (w *window) search(sequence uint64) (int, bool) {
	return slices.BinarySearchFunc(w.held, sequence, func(d delivery, sequence uint64) int { return cmp.Compare(d.sequence, sequence) })
}

// countUpTo says how many held messages have at most this sequence.
func (w *window) countUpTo(sequence uint64) int {
	n, _ := w.search(sequence + 1)
	return n
}

// next returns the oldest messages if they are safe to handle, and otherwise whether any are held.
func (w *window) next(limit int) (batch []delivery, inDoubt bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.complete {
		return nil, len(w.held) > 0
	}
	return slices.Clone(w.held[:min(limit, len(w.held))]), false
}

func (w *window) acknowledged(sequence uint64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.setFloor(sequence)
}

func (w *window) setFloor(sequence uint64) {
	w.floor = sequence
	w.held = slices.Delete(w.held, 0, w.countUpTo(sequence))
}

func (w *window) gapCount() int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.gaps
}

// compare ends the doubt if it can. asOf is gapCount from before info was asked
// for, since info says nothing about a later gap.
func (w *window) compare(info *jetstream.ConsumerInfo, asOf int) (complete bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if asOf != w.gaps {
		return false
	}
	w.setFloor(info.AckFloor.Stream)
	// Once another member is pinned, these messages are its to handle.
	w.complete = pinnedTo(info) == w.pin && w.countUpTo(info.Delivered.Stream) >= info.NumAckPending
	return w.complete
}

func (w *window) all() (held []delivery, pin string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.held), w.pin
}
