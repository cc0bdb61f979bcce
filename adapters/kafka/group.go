package kafka

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	kafkago "github.com/segmentio/kafka-go"
)

const (
	// heartbeatInterval is also how soon a member notices a rebalance.
	heartbeatInterval = 500 * time.Millisecond
	// commitInterval is how much handled work a crash can deliver again.
	commitInterval = 100 * time.Millisecond
	// farewellTimeout bounds the last commit, and then leaving the group.
	farewellTimeout = 3 * time.Second
)

// participate is a member of the group, through any number of rebalances,
// until ctx ends or it fails.
func (s *subscription) participate(ctx context.Context, topics layout) error {
	// ConsumerGroup takes no context: closing its sockets is the one way to stop
	// it waiting. They outlive ctx, for the last commit.
	connected, hangUp := context.WithCancel(context.WithoutCancel(ctx))
	defer hangUp()
	group, err := kafkago.NewConsumerGroup(kafkago.ConsumerGroupConfig{
		ID:                s.Group,
		Brokers:           s.cluster.addresses(),
		Dialer:            s.groupDialer(connected),
		Topics:            slices.Sorted(maps.Keys(topics)),
		GroupBalancers:    []kafkago.GroupBalancer{balancer{topics: topics}},
		StartOffset:       kafkago.FirstOffset,
		HeartbeatInterval: heartbeatInterval,
		SessionTimeout:    s.config.SessionTimeout,
		RebalanceTimeout:  s.config.SessionTimeout,
		Timeout:           s.config.Timeout,
	})
	if err != nil {
		return err
	}
	defer func() {
		defer time.AfterFunc(farewellTimeout, hangUp).Stop()
		_ = group.Close() // always nil
	}()

	for {
		generation, err := group.Next(ctx)
		if errors.Is(err, kafkago.RebalanceInProgress) {
			continue
		}
		if err != nil {
			return fmt.Errorf("join the group: %w", err)
		}
		// The group rejoins only when this function has returned.
		done := make(chan error, 1)
		generation.Start(func(assigned context.Context) {
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			defer context.AfterFunc(assigned, cancel)()
			done <- s.consume(ctx, generation, hangUp)
		})
		if err := errors.Join(<-done, ctx.Err()); err != nil {
			return err
		}
	}
}

// consume handles one generation's partitions and commits what was handled.
// It returns nil when ctx ends.
func (s *subscription) consume(ctx context.Context, generation *kafkago.Generation, hangUp func()) error {
	progress := newProgress(generation)
	ctx, stop := context.WithCancel(ctx)
	var committing sync.WaitGroup
	committing.Go(func() {
		for sleep(ctx, commitInterval) {
			_ = progress.commit() // the next one makes up for it, and the last is checked
		}
	})
	defer func() {
		defer time.AfterFunc(farewellTimeout, hangUp).Stop()
		stop()
		committing.Wait()
		if err := progress.commit(); err != nil {
			s.log.WarnContext(ctx, "kafka: offsets not committed, so handled messages will come again", "error", err)
		}
	}()

	pauses := newBackOff()
	for ctx.Err() == nil {
		// After a failure the messages are fetched anew: handle may have changed them.
		var failure error
		err := s.fetchWhile(ctx, progress.offsets(), func(d delivery) bool {
			if len(d.messages) > 0 {
				if failure = s.handle(d.messages); failure != nil {
					return false
				}
				pauses.Reset()
			}
			progress.advance(d.next)
			return true
		})
		if err != nil {
			return err
		}
		if failure != nil && ctx.Err() == nil {
			s.log.WarnContext(ctx, "kafka: handler failed, delivering the batch again", "error", failure)
			sleep(ctx, pauses.NextBackOff())
		}
	}
	return nil
}

// offsets holds the next offset to read for each partition.
type offsets map[partition]int64

// progress is how far the handler has come.
type progress struct {
	generation *kafkago.Generation
	committed  offsets // belongs to the caller of commit

	mu      sync.Mutex
	handled offsets
}

func newProgress(generation *kafkago.Generation) *progress {
	start := offsets{}
	for topic, assignments := range generation.Assignments {
		for _, a := range assignments {
			start[partition{topic, int32(a.ID)}] = a.Offset
		}
	}
	return &progress{generation: generation, committed: start, handled: maps.Clone(start)}
}

func (p *progress) offsets() offsets {
	p.mu.Lock()
	defer p.mu.Unlock()
	return maps.Clone(p.handled)
}

func (p *progress) advance(next offsets) {
	p.mu.Lock()
	defer p.mu.Unlock()
	maps.Copy(p.handled, next)
}

func (p *progress) commit() error {
	handled := p.offsets()
	changed := map[string]map[int]int64{}
	for part, offset := range handled {
		if offset == p.committed[part] {
			continue
		}
		if changed[part.topic] == nil {
			changed[part.topic] = map[int]int64{}
		}
		changed[part.topic][int(part.index)] = offset
	}
	if err := p.generation.CommitOffsets(changed); err != nil {
		return err
	}
	p.committed = handled
	return nil
}

// balancer assigns the partitions that the session watches. kafka-go looks for
// itself, at a broker that may lag, and a partition it missed would stay unread.
type balancer struct {
	kafkago.RoundRobinGroupBalancer
	topics layout
}

func (b balancer) AssignGroups(members []kafkago.GroupMember, partitions []kafkago.Partition) kafkago.GroupMemberAssignments {
	partitions = slices.DeleteFunc(partitions, func(p kafkago.Partition) bool { return len(b.topics[p.Topic].leaders) > 0 })
	for topic, found := range b.topics {
		for i := range found.leaders {
			partitions = append(partitions, kafkago.Partition{Topic: topic, ID: i})
		}
	}
	return b.RoundRobinGroupBalancer.AssignGroups(members, partitions)
}

// groupDialer opens sockets that close when connected ends.
func (s *subscription) groupDialer(connected context.Context) *kafkago.Dialer {
	return s.pool.dialer(func(ctx context.Context, address string) (net.Conn, error) {
		dialing, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(connected, cancel)()
		socket, err := s.pool.dial(dialing, address)
		if err != nil {
			return nil, err
		}
		// kafka-go's login ignores ctx, but ends it on return. So only a login
		// that hangs lets it reach its deadline.
		context.AfterFunc(ctx, func() {
			if timedOut(ctx.Err()) {
				_ = socket.Close()
			}
		})
		return boundSocket{socket, context.AfterFunc(connected, func() { _ = socket.Close() })}, nil
	})
}

type boundSocket struct {
	net.Conn
	unbind func() bool
}

func (s boundSocket) Close() error {
	s.unbind()
	return s.Conn.Close()
}
