package kafka

import (
	"context"
	"fmt"
	"maps"
	"sync"

	kafkago "github.com/segmentio/kafka-go"

	"github.com/parcelflow/waybill/bus"
)

// readAhead is how many bytes may wait for the handler before fetching pauses.
const readAhead = 2 << 20

// delivery is fetched messages and the offsets that follow them. There may be
// offsets without messages: transaction markers and compacted records have some.
type delivery struct {
	messages []bus.Message
	next     offsets
	size     int
}

func (d *delivery) add(more delivery) {
	if len(d.next) == 0 {
		*d = more
		return
	}
	d.messages = append(d.messages, more.messages...)
	maps.Copy(d.next, more.next)
	d.size += more.size
}

// fetcher keeps one fetch waiting at each leader, and gathers what they bring.
// One goroutine owns its state.
type fetcher struct {
	*subscription
	cursors map[partition]*cursor
	busy    map[string]bool // by leader
	leaders int
	ready   delivery
}

type cursor struct {
	offset   int64
	leader   string // empty after a failure, until the next layout
	inFlight bool
	failing  bool
}

// fetchWhile calls deliver with whatever has arrived from start on, until that
// returns false or ctx ends. Its error is a refusal: it rides out all others.
func (s *subscription) fetchWhile(ctx context.Context, start offsets, deliver func(delivery) bool) error {
	f := &fetcher{subscription: s, cursors: map[partition]*cursor{}, busy: map[string]bool{}}
	for p, offset := range start {
		f.cursors[p] = &cursor{offset: offset}
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	deliveries := make(chan delivery)
	var err error
	go func() {
		defer close(deliveries)
		err = f.run(ctx, deliveries)
	}()
	for d := range deliveries {
		if ctx.Err() != nil || !deliver(d) {
			stop()
		}
	}
	return err
}

func (f *fetcher) run(ctx context.Context, deliveries chan<- delivery) error {
	var fetching sync.WaitGroup
	defer fetching.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()

	if layout, err := f.cluster.lookup(ctx, f.Topics); err == nil { // else the watch brings one
		f.follow(layout)
	}
	replies := make(chan *reply)
	for {
		for leader, wanted := range f.claim() {
			others := f.leaders - 1
			fetching.Go(func() {
				select {
				case replies <- f.fetch(ctx, leader, wanted, others):
				case <-ctx.Done():
				}
			})
		}
		var handler chan<- delivery
		if len(f.ready.next) > 0 {
			handler = deliveries
		}
		select {
		case <-ctx.Done():
			return nil
		case handler <- f.ready:
			f.ready = delivery{}
		case layout := <-f.layouts:
			f.follow(layout)
		case r := <-replies:
			if err := f.accept(ctx, r); err != nil {
				return err
			}
		}
	}
}

func (f *fetcher) follow(layout layout) {
	leaders := map[string]bool{}
	for p, c := range f.cursors {
		c.leader = layout.leader(p)
		leaders[c.leader] = true
	}
	f.leaders = len(leaders)
}

// claim returns what to fetch now from each idle leader, and marks it in flight.
func (f *fetcher) claim() map[string]offsets {
	if f.ready.size >= readAhead {
		return nil
	}
	wanted := map[string]offsets{}
	for p, c := range f.cursors {
		if c.inFlight || c.leader == "" || f.busy[c.leader] {
			continue
		}
		if wanted[c.leader] == nil {
			wanted[c.leader] = offsets{}
		}
		wanted[c.leader][p], c.inFlight = c.offset, true
	}
	for leader := range wanted {
		f.busy[leader] = true
	}
	return wanted
}

func (f *fetcher) accept(ctx context.Context, r *reply) error {
	delete(f.busy, r.leader)
	f.ready.add(r.delivery)
	for p := range r.wanted {
		c, err := f.cursors[p], r.failures[p]
		if next, ok := r.next[p]; ok {
			c.offset = next
		}
		switch {
		case err == nil || ctx.Err() != nil:
		case unauthorized(err):
			return fmt.Errorf("read %s: %w", p, err)
		case hasCode(err, kafkago.OffsetOutOfRange):
			// Starting from the oldest can repeat messages, but skips none that exist.
			f.log.ErrorContext(ctx, "kafka: offset is out of range, so unread messages may have expired; going on from the oldest",
				"partition", p.String(), "offset", c.offset)
			c.offset = kafkago.FirstOffset
		default:
			if !c.failing {
				f.log.WarnContext(ctx, "kafka: cannot read a partition, trying again", "partition", p.String(), "offset", c.offset, "error", err)
			}
			c.leader = ""
		}
		c.inFlight, c.failing = false, err != nil
	}
	return nil
}
