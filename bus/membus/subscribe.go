package membus

import (
	"context"
	"errors"
	"time"

	"github.com/parcelflow/waybill/bus"
)

const (
	maxBatch = 4096
	// redeliveryDelay keeps a handler that always fails from spinning.
	redeliveryDelay = 10 * time.Millisecond
)

// group is one group's progress in one topic.
type group struct {
	topic        *topic
	members      int
	acknowledged [partitions]int
	// claimed marks partitions with a batch in flight.
	claimed [partitions]bool
	// rewinds tells a batch in flight that its acknowledgement is stale.
	rewinds int
}

// claim is a batch in flight.
type claim struct {
	group   *group
	rewinds int
	taken   [partitions]int
	calls   [][]*bus.Message
}

// Subscribe implements [bus.Subscriber]. It calls handle with up to 4096
// messages of one topic, and one call at a time.
func (b *Bus) Subscribe(ctx context.Context, sub bus.Subscription, handle func(context.Context, []bus.Message) error) error {
	if sub.Group == "" || len(sub.Topics) == 0 {
		return errors.New("membus: a subscription needs a Group and at least one of Topics")
	}
	groups := make([]*group, len(sub.Topics))
	b.change(func() {
		for i, name := range sub.Topics {
			groups[i] = b.topic(name).group(sub.Group)
			groups[i].members++
		}
	})
	defer b.change(func() {
		for _, g := range groups {
			g.members--
		}
	})
	defer context.AfterFunc(ctx, func() { b.change(func() {}) })()

	for turn := 0; ; turn++ {
		c := b.next(ctx, groups, turn)
		if c == nil {
			return nil
		}
		if !b.deliver(ctx, c, handle) {
			select {
			case <-ctx.Done():
			case <-time.After(redeliveryDelay):
			}
		}
	}
}

// next waits for a batch, and returns nil when ctx ends. Topics take turns to
// be asked first, so that a busy one starves no other.
func (b *Bus) next(ctx context.Context, groups []*group, turn int) *claim {
	b.mu.Lock()
	defer b.mu.Unlock()
	for ; ctx.Err() == nil; b.changed.Wait() {
		if b.faults.Down {
			continue
		}
		for i := range groups {
			g := groups[(turn+i)%len(groups)]
			if batch, taken := g.take(); len(batch) > 0 {
				return &claim{group: g, rewinds: g.rewinds, taken: taken, calls: b.deliveries(batch)}
			}
		}
	}
	return nil
}

// take claims the oldest waiting messages of one member's share of the free
// partitions, and says how many it took from each.
func (g *group) take() (batch []*bus.Message, taken [partitions]int) {
	share := (partitions + g.members - 1) / g.members
	for len(batch) < maxBatch {
		oldest, offset := -1, len(g.topic.log)
		for p := range partitions {
			if taken[p] == 0 && (g.claimed[p] || share == 0) {
				continue
			}
			if waiting := g.topic.offsets[p][g.acknowledged[p]+taken[p]:]; len(waiting) > 0 && waiting[0] < offset {
				oldest, offset = p, waiting[0]
			}
		}
		if oldest < 0 {
			break
		}
		if taken[oldest] == 0 {
			g.claimed[oldest] = true
			share--
		}
		taken[oldest]++
		batch = append(batch, &g.topic.log[offset])
	}
	return batch, taken
}

// deliver hands a claim to handle, and frees it even if handle panics.
func (b *Bus) deliver(ctx context.Context, c *claim, handle func(context.Context, []bus.Message) error) (handled bool) {
	defer b.change(func() { c.release(handled && !b.faults.Down) })
	for _, call := range c.calls {
		messages := make([]bus.Message, len(call))
		for i, m := range call {
			messages[i] = clone(*m)
		}
		if handle(ctx, messages) != nil {
			return false
		}
	}
	return true
}

func (c *claim) release(acknowledge bool) {
	for p, n := range c.taken {
		if n == 0 {
			continue
		}
		c.group.claimed[p] = false
		if acknowledge && c.rewinds == c.group.rewinds {
			c.group.acknowledged[p] += n
		}
	}
}
