package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol"
	"github.com/segmentio/kafka-go/protocol/findcoordinator"
	"github.com/segmentio/kafka-go/protocol/leavegroup"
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
	if err := s.retire(ctx); err != nil {
		return fmt.Errorf("rejoin the group: %w", err)
	}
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
		s.memberID = generation.MemberID
		s.recovered(ctx, topics)
		if err := errors.Join(s.consume(ctx, generation, hangUp), ctx.Err()); err != nil {
			return err
		}
	}
}

// retire takes our previous self out of the group. After a failure kafka-go
// joins as a new member, and the group would wait SessionTimeout for the old one.
func (s *subscription) retire(ctx context.Context) error {
	if s.memberID == "" {
		return nil
	}
	var found *findcoordinator.Response
	err := s.pool.use(ctx, s.cluster.addresses()[0], func(c *conn) error {
		return roundTrip(c, &findcoordinator.Request{Key: s.Group}, &found)
	})
	if err == nil {
		err = codeError(found.ErrorCode)
	}
	if err != nil {
		return err
	}
	var verdict error
	err = s.pool.use(ctx, hostPort(found.Host, found.Port), func(c *conn) error {
		// kafka-go misreads the error code of later versions.
		const version = 0
		answer, err := protocol.RoundTrip(c, version, 0, c.clientID, &leavegroup.Request{GroupID: s.Group, MemberID: s.memberID})
		if left, ok := answer.(*leavegroup.Response); ok {
			verdict = codeError(left.ErrorCode)
		}
		return err
	})
	if err != nil || hasCode(verdict, kafkago.GroupLoadInProgress, kafkago.GroupCoordinatorNotAvailable, kafkago.NotCoordinatorForGroup) {
		return cmp.Or(err, verdict)
	}
	s.memberID = ""
	return nil
}

// consume handles one generation's partitions and commits what was handled.
// It returns nil when ctx or the generation ends.
func (s *subscription) consume(ctx context.Context, generation *kafkago.Generation, hangUp func()) error {
	ctx, stop := context.WithCancel(ctx)
	finished := make(chan struct{})
	defer close(finished)
	// The group rejoins only when this function has returned.
	generation.Start(func(assigned context.Context) {
		defer context.AfterFunc(assigned, stop)()
		<-finished
	})

	progress := newProgress(generation)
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
