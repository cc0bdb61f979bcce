package kafka

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	kafkago "github.com/segmentio/kafka-go"

	"github.com/parcelflow/waybill/bus"
)

// reroutePauses are the waits before each new try at a partition whose leader
// has moved. They cover an orderly handover; the relay retries after that.
var reroutePauses = []time.Duration{0, 50 * time.Millisecond, 200 * time.Millisecond, 500 * time.Millisecond, time.Second}

// publication is one call to Publish.
type publication struct {
	*Bus
	messages []bus.Message
	results  []bus.Result // each is written by the one goroutine that has its lane
}

// lane is the messages of one call for one partition. They go out one batch
// after another, and a failure stops the rest: that is what keeps their order.
type lane struct {
	partition
	leader  string
	pending []int // indexes of the messages without a result
	limit   int   // bytes in a batch
	err     error // what stopped the lane
}

// route is the unit of isolation: no request mixes two routes.
type route struct{ topic, leader string }

func (l *lane) route() route { return route{l.topic, l.leader} }

// Publish implements [bus.Publisher]. A message is accepted once all in-sync
// replicas have it, and its BrokerMessageID is topic/partition/offset.
func (b *Bus) Publish(ctx context.Context, messages []bus.Message) []bus.Result {
	p := &publication{b, messages, make([]bus.Result, len(messages))}
	// Keep some time back, to tell a hanging topic from a hanging cluster.
	sendCtx := ctx
	if deadline, ok := ctx.Deadline(); ok {
		var cancel context.CancelFunc
		sendCtx, cancel = context.WithTimeout(ctx, time.Until(deadline)*3/4)
		defer cancel()
	}

	byTopic := p.byTopic()
	layout, err := b.cluster.cached(sendCtx, slices.Collect(maps.Keys(byTopic)))
	if err != nil {
		for _, indexes := range byTopic {
			p.fail(indexes, outage(ctx, err))
		}
		return p.results
	}
	lanes := p.skipStalled(p.plan(byTopic, layout))
	p.deliver(sendCtx, lanes, reroutePauses)
	p.settle(ctx, lanes)
	return p.results
}

func (p *publication) fail(indexes []int, err error) {
	err = fmt.Errorf("kafka: %w", err)
	for _, i := range indexes {
		p.results[i].Err = err
	}
}

// outage is the error for a cluster that did not answer.
func outage(ctx context.Context, err error) error {
	if errors.Is(ctx.Err(), context.Canceled) {
		return ctx.Err()
	}
	return fmt.Errorf("%w: %w", bus.ErrBrokerDown, err)
}

// byTopic groups the messages, and rejects those whose topic cannot exist.
func (p *publication) byTopic() map[string][]int {
	byTopic := map[string][]int{}
	for i := range p.messages {
		topic := p.messages[i].Topic
		byTopic[topic] = append(byTopic[topic], i)
	}
	for topic, indexes := range byTopic {
		if err := checkTopic(topic); err != nil {
			p.fail(indexes, fmt.Errorf("%w: %w", bus.ErrRejected, err))
			delete(byTopic, topic)
		}
	}
	return byTopic
}

// plan gives each message the partition that the Java client would.
func (p *publication) plan(byTopic map[string][]int, layout layout) []*lane {
	var lanes []*lane
	var key []byte
	for topic, indexes := range byTopic {
		if err := layout[topic].err; err != nil {
			p.fail(indexes, err)
			continue
		}
		leaders := layout[topic].leaders
		all, byIndex := make([]int, len(leaders)), make([]*lane, len(leaders))
		for i := range all {
			all[i] = i
		}
		for _, i := range indexes {
			key = append(key[:0], p.messages[i].Key...)
			n := kafkago.Murmur2Balancer{Consistent: true}.Balance(kafkago.Message{Key: key}, all...)
			if byIndex[n] == nil {
				byIndex[n] = &lane{partition: partition{topic, int32(n)}, leader: leaders[n], limit: batchLimit}
				lanes = append(lanes, byIndex[n])
			}
			byIndex[n].pending = append(byIndex[n].pending, i)
		}
	}
	return lanes
}

// skipStalled fails the lanes whose route hung lately, so that the others need
// not wait for it again. With no others to hold up, they are tried.
func (p *publication) skipStalled(lanes []*lane) []*lane {
	healthy := slices.DeleteFunc(slices.Clone(lanes), func(l *lane) bool {
		l.err = p.stalls.cause(l.route())
		return l.err != nil
	})
	if len(healthy) == 0 {
		return lanes
	}
	for _, l := range lanes {
		if l.err != nil {
			p.fail(l.pending, fmt.Errorf("%s skipped, since it failed a moment ago: %w", l.partition, l.err))
		}
	}
	return healthy
}

// deliver writes all routes at once, and follows leaders that move.
func (p *publication) deliver(ctx context.Context, lanes []*lane, pauses []time.Duration) {
	byRoute := map[route][]*lane{}
	for _, l := range lanes {
		l.err = nil
		byRoute[l.route()] = append(byRoute[l.route()], l)
	}
	concurrently(slices.Collect(maps.Values(byRoute)), func(lanes []*lane) {
		concurrently(share(lanes), func(lanes []*lane) { p.produce(ctx, lanes) })

		moved := slices.DeleteFunc(lanes, func(l *lane) bool { return !misrouted(l.err) })
		if len(moved) == 0 || len(pauses) == 0 || !sleep(ctx, pauses[0]) {
			return
		}
		topic := moved[0].topic
		layout, err := p.cluster.lookup(ctx, []string{topic})
		if err != nil || layout[topic].err != nil {
			return
		}
		for _, l := range moved {
			l.leader = layout.leader(l.partition)
		}
		p.deliver(ctx, moved, pauses[1:])
	})
}

// settle gives the messages that are left their error.
func (p *publication) settle(ctx context.Context, lanes []*lane) {
	var down error
	if slices.ContainsFunc(lanes, func(l *lane) bool { return unanswered(l.err) }) {
		down = p.cluster.ping(ctx)
	}
	stalled := map[route]error{}
	for _, l := range lanes {
		switch {
		case l.err == nil:
		case down != nil:
			p.fail(l.pending, outage(ctx, down))
		default:
			p.fail(l.pending, fmt.Errorf("%s: %w", l.partition, l.err))
			if timedOut(l.err) || misrouted(l.err) {
				stalled[l.route()] = l.err
			}
		}
	}
	for _, l := range lanes {
		p.stalls.set(l.route(), stalled[l.route()], 3*p.config.Timeout)
	}
}

// concurrently calls do for all items at once, and waits.
func concurrently[T any](items []T, do func(T)) {
	if len(items) == 0 {
		return
	}
	var others sync.WaitGroup
	for _, item := range items[1:] {
		others.Go(func() { do(item) })
	}
	do(items[0])
	others.Wait()
}

// sleep reports false if ctx has ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err() == nil
}
