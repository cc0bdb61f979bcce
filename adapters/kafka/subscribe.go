package kafka

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/parcelflow/waybill/bus"
)

const (
	// watchInterval is how soon a subscriber learns of new topics, partitions
	// and leaders, and how often it tries a failing partition again.
	watchInterval = time.Second
	// refusalsToGiveUp is above one because kafka-go takes a broker that dies
	// during a login for one that refuses it.
	refusalsToGiveUp = 3
)

var errTopicsChanged = errors.New("topics or partitions changed")

// subscription is one call to Subscribe.
type subscription struct {
	*Bus
	bus.Subscription
	log      *slog.Logger
	handle   func([]bus.Message) error
	layouts  chan layout // the newest layout that the fetcher has not seen
	memberID string      // ours in the latest generation
	warned   bool        // of something that kept us from reading
}

// Subscribe implements [bus.Subscriber] with a Kafka consumer group. It calls
// handle with one batch at a time, which spans all its partitions, while the
// next is fetched. Records of open or aborted transactions are left out.
func (b *Bus) Subscribe(ctx context.Context, sub bus.Subscription, handle func(context.Context, []bus.Message) error) error {
	if sub.Group == "" || len(sub.Topics) == 0 {
		return errors.New("kafka: a subscription needs a Group and at least one topic")
	}
	for _, topic := range sub.Topics {
		if err := checkTopic(topic); err != nil {
			return fmt.Errorf("kafka: %w", err)
		}
	}
	sub.Topics = slices.Compact(slices.Sorted(slices.Values(sub.Topics)))
	s := &subscription{
		Bus: b, Subscription: sub,
		log: b.config.Logger.With("group", sub.Group),
		// A rebalance lets the batch in hand finish, so handle gets this context.
		handle: func(messages []bus.Message) error { return handle(ctx, messages) },
	}

	pauses, refusals := newBackOff(), 0
	for {
		began := time.Now()
		err := s.session(ctx)
		if ctx.Err() != nil {
			return nil
		}
		if time.Since(began) > b.config.Timeout+b.config.SessionTimeout {
			refusals = 0 // It outlasted any join, so it had been let in.
		}
		if refusals++; !refused(err) {
			refusals = 0
		}
		if refusals == refusalsToGiveUp {
			return fmt.Errorf("kafka: group %q was refused; check the Config and the client's permissions: %w", sub.Group, err)
		}
		if errors.Is(err, errTopicsChanged) {
			continue
		}
		if time.Since(began) > pauses.MaxInterval {
			pauses.Reset()
		}
		s.warn(ctx, "kafka: subscription interrupted, trying again", err)
		sleep(ctx, pauses.NextBackOff())
	}
}

// session reads the topics that exist now, until that changes or it fails.
// Missing topics are left out, since asking for one empties every assignment
// and may create it.
func (s *subscription) session(ctx context.Context) error {
	initial, err := s.look(ctx)
	if err != nil {
		return err
	}
	s.layouts = make(chan layout, 1)
	existing := maps.Clone(initial)
	for topic, found := range initial {
		if found.err != nil {
			s.warn(ctx, "kafka: waiting for a topic", found.err)
			delete(existing, topic)
		}
	}
	if len(existing) == 0 {
		return s.watch(ctx, initial)
	}

	var watching sync.WaitGroup
	defer watching.Wait()
	ctx, stop := context.WithCancelCause(ctx)
	watching.Go(func() { stop(s.watch(ctx, initial)) })
	stop(s.participate(ctx, existing))
	return context.Cause(ctx)
}

// watch passes fresh layouts to the fetcher while the partitions stay the same.
func (s *subscription) watch(ctx context.Context, initial layout) error {
	sameCount := func(a, b topicLayout) bool { return len(a.leaders) == len(b.leaders) }
	for sleep(ctx, watchInterval) {
		current, err := s.look(ctx)
		switch {
		case refused(err):
			return err
		case err != nil: // heartbeats decide whether an outage ends the membership
			continue
		case !maps.EqualFunc(initial, current, sameCount):
			return errTopicsChanged
		}
		select {
		case <-s.layouts:
		default:
		}
		s.layouts <- current
	}
	return ctx.Err()
}

// look is a lookup that fails if a topic is forbidden.
func (s *subscription) look(ctx context.Context) (layout, error) {
	found, err := s.cluster.lookup(ctx, s.Topics)
	for _, topic := range found {
		if refused(topic.err) {
			return nil, topic.err
		}
	}
	return found, err
}

func (s *subscription) warn(ctx context.Context, message string, err error) {
	s.warned = true
	s.log.WarnContext(ctx, message, "error", err)
}

// recovered keeps a warning from being the log's last word once it is over.
func (s *subscription) recovered(ctx context.Context, topics layout) {
	if s.warned {
		s.warned = false
		s.log.InfoContext(ctx, "kafka: joined the group, and reading", "topics", slices.Sorted(maps.Keys(topics)))
	}
}

func newBackOff() *backoff.ExponentialBackOff {
	pauses := backoff.NewExponentialBackOff()
	pauses.InitialInterval, pauses.MaxInterval = 50*time.Millisecond, 3*time.Second
	return pauses
}
