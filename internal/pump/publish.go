// Package pump holds the loops shared by adapters whose clients send one
// message per call and read one topic per subscription.
package pump

import (
	"context"
	"errors"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/parcelflow/waybill/bus"
)

// Publish sends each key's messages one after another, and stops a key at its
// first failure. Up to width keys of each topic go at once, so that a topic
// that hangs holds up no other. send must return soon after its context ends.
func Publish(ctx context.Context, messages []bus.Message, width int, send func(context.Context, bus.Message) bus.Result) []bus.Result {
	topics := map[string]map[string][]int{}
	for i, m := range messages {
		if topics[m.Topic] == nil {
			topics[m.Topic] = map[string][]int{}
		}
		topics[m.Topic][m.Key] = append(topics[m.Topic][m.Key], i)
	}

	// Once the broker is known to be down, no other key waits to find out.
	starting, stopStarting := context.WithCancelCause(ctx)
	defer stopStarting(nil)
	results := make([]bus.Result, len(messages))
	sendKey := func(indexes []int) {
		for n, i := range indexes {
			if results[i].Err = context.Cause(starting); results[i].Err == nil {
				results[i] = send(ctx, messages[i])
			}
			if err := results[i].Err; err != nil {
				if errors.Is(err, bus.ErrBrokerDown) {
					stopStarting(err)
				}
				for _, later := range indexes[n+1:] {
					results[later].Err = bus.ErrNotAttempted
				}
				return
			}
		}
	}

	var all sync.WaitGroup
	for _, keys := range topics {
		all.Go(func() {
			var topic errgroup.Group
			topic.SetLimit(width)
			for _, indexes := range keys {
				topic.Go(func() error { sendKey(indexes); return nil })
			}
			_ = topic.Wait() // The errors are in results.
		})
	}
	all.Wait()
	return results
}
