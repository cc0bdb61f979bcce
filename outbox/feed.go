package outbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"time"
	"uuid"

	"github.com/jackc/pgx/v5/pgtype"
	"golang.org/x/sync/errgroup"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/internal/direct"
	"github.com/parcelflow/waybill/internal/escaped"
	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/retry"
)

// errLeasesChanged ends a feed's reading, so that it starts again with the topics that it now has.
var errLeasesChanged = errors.New("the subscriptions' leases have changed hands")

// feed hands one consumer its events straight from the log, when there is no
// broker. It does not depend on the relay's lease, or on any other consumer.
type feed struct {
	relay    *Relay
	consumer *direct.Consumer
	topics   []string
	handle   direct.Handler
	// storesOnly is set for the relay's own feed of a consumer, which stands by
	// while any process is subscribed for it.
	storesOnly bool
	// id outlasts an outage, so that the feed never waits for its own lease.
	id     pgtype.UUID
	logger *slog.Logger
}

// serve is the [direct.Feed] of this relay's outbox.
func (r *Relay) serve(ctx context.Context, consumer *direct.Consumer, topics []string, handle direct.Handler) error {
	return r.newFeed(consumer, topics, handle).run(ctx)
}

func (r *Relay) newFeed(consumer *direct.Consumer, topics []string, handle direct.Handler) *feed {
	return &feed{
		relay: r, consumer: consumer, topics: topics, handle: handle,
		id: parked.UUID(uuid.New()), logger: r.config.Logger.With("consumer", consumer.Name),
	}
}

// storingFeeds returns a feed into the database of each of the relay's consumers.
func (r *Relay) storingFeeds() (feeds []*feed, err error) {
	if r.route == nil {
		return nil, nil
	}
	for _, consumer := range r.route.Consumers {
		topics, err := consumer.Topics()
		if err != nil {
			return nil, fmt.Errorf("outbox: consumer %q: %w", consumer.Name, err)
		}
		f := r.newFeed(consumer, topics, consumer.Store)
		f.storesOnly = true
		feeds = append(feeds, f)
	}
	return feeds, nil
}

// run returns nil once ctx has ended, and an error only for wrong wiring.
func (f *feed) run(ctx context.Context) error {
	for failures := 1; ; failures++ {
		began := time.Now()
		err := f.attend(ctx)
		_, atConsumer := errors.AsType[inboxError](err)
		switch {
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, direct.ErrSameName), errors.Is(err, ErrNotMigrated) && !atConsumer:
			return err
		case pg.Code(err) == "42501" && !atConsumer && failures == 1 && !f.storesOnly:
			return fmt.Errorf("outbox: the relay's role lacks a grant that `waybill migrate --grants` prints: %w", err)
		case errors.Is(err, errLeasesChanged):
			continue
		case pg.IsReadOnly(err) && !atConsumer:
			f.relay.db.pool.Reset() // they all lead to a demoted primary
		}
		if time.Since(began) > time.Minute {
			failures = 1
		}
		delay := retry.Delay(failures, firstOutageDelay, maxOutageDelay)
		f.logger.WarnContext(ctx, "outbox could not feed a consumer", "error", escaped.Text(err.Error()), "retryIn", delay)
		if !retry.Sleep(ctx, delay) {
			return nil
		}
	}
}

// attend stands by until it has the lease of some topics, and then reads those.
func (f *feed) attend(ctx context.Context) error {
	marks, err := f.relay.subscribe(ctx, f.consumer, f.topics)
	if err != nil {
		return err
	}
	marks.reader, marks.storesOnly = f.id, f.storesOnly
	// Cancelled halfway, a renewal could land after the release.
	graced, cancel := retry.WithGrace(ctx, f.relay.config.ShutdownTimeout)
	defer cancel()
	for {
		if !f.storesOnly || !f.consumer.Subscribed() {
			held, err := marks.save(graced)
			if err != nil {
				return err
			}
			if len(held.unread) > 0 {
				err := f.follow(ctx, graced, marks, held)
				// Its own time, since the handler may have used up the shutdown's.
				ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), f.relay.leasePeriod()+time.Second)
				defer cancel()
				return cmp.Or(err, marks.release(ctx))
			}
		}
		if !retry.Sleep(ctx, f.relay.leasePeriod()) {
			return ctx.Err()
		}
	}
}

// follow reads, hands over and saves side by side, until one of them fails or stop ends.
func (f *feed) follow(stop, ctx context.Context, marks *bookmarks, held standing) error {
	s := &following{
		feed: f, marks: marks, held: held, reader: f.newTopicReader(marks, held),
		parcels: make(chan parcel), noted: make(chan struct{}, 1), redeliveryDue: make(chan struct{}, 1),
	}
	group, stop := errgroup.WithContext(stop)
	group.Go(func() error { return s.reader.follow(stop, s.parcels) })
	group.Go(func() error { return s.keepHandingOver(stop) })
	group.Go(func() error { return s.keepSaving(stop, ctx) })
	return group.Wait()
}

// following is one stretch in which a feed has the same leases.
type following struct {
	feed   *feed
	marks  *bookmarks
	held   standing
	reader *topicReader

	parcels              chan parcel
	noted, redeliveryDue chan struct{}
}

// keepHandingOver is the only caller of the consumer, so it never has two batches at once.
func (s *following) keepHandingOver(stop context.Context) error {
	for {
		select {
		case <-stop.Done():
			return stop.Err()
		case p := <-s.parcels:
			if err := s.feed.handOver(stop, s.marks, p.records); err != nil {
				return err
			}
			s.marks.note(p.rest)
			signal(s.noted)
		case <-s.redeliveryDue:
			found, err := s.feed.redeliver(stop, s.marks, s.held.unread)
			if err != nil {
				return err
			}
			if found {
				signal(s.redeliveryDue)
			}
		}
	}
}

// keepSaving writes progress as often as the relay writes checkpoints, and renews the leases.
func (s *following) keepSaving(stop, ctx context.Context) error {
	period := s.feed.relay.leasePeriod()
	for now := s.held; ; {
		if now.redeliveryDue {
			signal(s.redeliveryDue)
		}
		holes := slices.Max(mapped(slices.Collect(maps.Values(now.unread)), spans.holes))
		rest := min(checkpointPeriod+time.Duration(holes)*checkpointPerHole, period)
		if !pause(stop, rest, nil) || !pause(stop, period-rest, s.noted) {
			return stop.Err()
		}
		var err error
		if now, err = s.marks.save(ctx); err != nil {
			return err
		}
		if !maps.EqualFunc(now.unread, s.held.unread, func(_, _ spans) bool { return true }) {
			return errLeasesChanged
		}
		s.reader.relayFrontier.Store(now.relayFrontier)
	}
}

// drain hands over all that the consumer lacks up to a position. It takes no
// lease: beside a reader that has one, it can only repeat a delivery.
func (f *feed) drain(ctx context.Context, last int64) error {
	marks, err := f.relay.subscribe(ctx, f.consumer, f.topics)
	if err != nil {
		return err
	}
	now, err := marks.save(ctx)
	if err != nil {
		return err
	}
	for reader, reached := f.newTopicReader(marks, now), int64(0); reached < last; {
		var p parcel
		if reached, _, err = reader.next(ctx, &p); err != nil {
			return err
		}
		if err := f.handOver(ctx, marks, p.records); err != nil {
			return err
		}
		marks.note(p.rest)
		if now, err = marks.save(ctx); err != nil {
			return err
		}
	}
	for more := now.redeliveryDue; more && err == nil; {
		more, err = f.redeliver(ctx, marks, now.unread)
	}
	return err
}

// handOver gives the consumer the records as messages. One that cannot be encoded is
// tried again later. The relay finds the same and quarantines it, for an operator to see.
func (f *feed) handOver(ctx context.Context, marks *bookmarks, records []*record) error {
	messages, failed := make([]bus.Message, 0, len(records)), failedStreams{}
	var postponed []*record
	for _, r := range records {
		var message bus.Message
		if r.result.Err == nil {
			message, r.result.Err = f.relay.config.Codec.Encode(r.Event)
		}
		if failed.holds(r) {
			postponed = append(postponed, r)
		} else {
			messages = append(messages, message)
		}
	}
	if len(messages) > 0 {
		if err := f.handle(ctx, messages); err != nil {
			return inboxError{err}
		}
	}
	return marks.postpone(ctx, postponed)
}
