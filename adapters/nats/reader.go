package nats

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/internal/pump"
)

const (
	// pullBytes keeps one pull well below the 64 MB that a server buffers for a client.
	pullBytes = 16 << 20
	// recheckInterval paces questions to the server while messages are missing.
	recheckInterval = 200 * time.Millisecond
)

// reader reads one topic for one member of a group, until something fails.
type reader struct {
	*Bus
	stream   jetstream.Stream
	consumer jetstream.Consumer
	window   *window
}

func (r *reader) run(ctx context.Context, handle pump.Handler) error {
	pulling, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	pull, err := r.consumer.Consume(
		func(msg jetstream.Msg) {
			if err := r.window.add(msg); err != nil {
				fail(err)
			}
		},
		jetstream.PullPriorityGroup(priorityGroup),
		jetstream.PullMaxMessagesWithBytesLimit(r.maxBatch, max(pullBytes, 2*int(r.conn.MaxPayload()))),
		jetstream.PullExpiry(r.ackWait/3), // Each pull renews the pin.
		jetstream.ConsumeErrHandler(func(_ jetstream.ConsumeContext, err error) {
			if !errors.Is(err, jetstream.ErrPinIDMismatch) && !errors.Is(err, jetstream.ErrConsumerLeadershipChanged) {
				fail(err)
			}
		}),
	)
	if err != nil {
		return err
	}
	defer r.handOver(ctx, pull)
	var keeper sync.WaitGroup
	defer keeper.Wait()
	finished := make(chan struct{})
	defer close(finished)
	keeper.Go(func() { r.keepAlive(finished) })

	for pulling.Err() == nil {
		batch, inDoubt := r.window.next(r.maxBatch)
		switch {
		case len(batch) > 0:
			err = r.deliver(ctx, batch, handle)
		case inDoubt:
			err = r.resolveDoubt(pulling)
		default:
			select {
			case <-r.window.arrived:
			case <-pulling.Done():
			}
		}
		if err != nil {
			return err
		}
	}
	return context.Cause(pulling)
}

func (r *reader) deliver(ctx context.Context, batch []delivery, handle pump.Handler) error {
	stream := r.consumer.CachedInfo().Stream
	messages := make([]bus.Message, len(batch))
	for i, d := range batch {
		messages[i] = fromNATS(d.msg, brokerMessageID(stream, d.sequence))
	}
	if err := pump.Deliver(ctx, r.log, handle, messages); err != nil {
		return err
	}

	// One acknowledgement covers all before it.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), requestTimeout)
	defer cancel()
	last := batch[len(batch)-1]
	if err := last.msg.DoubleAck(ctx); err != nil {
		return fmt.Errorf("acknowledge: %w", err)
	}
	r.window.acknowledged(last.sequence)
	return nil
}

// resolveDoubt asks the server what is unacknowledged, and pauses if some of that has yet to come back.
func (r *reader) resolveDoubt(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	asOf := r.window.gapCount()
	info, err := r.consumer.Info(ctx)
	if err != nil {
		return err
	}
	if !r.window.compare(info, asOf) {
		select {
		case <-time.After(recheckInterval):
		case <-ctx.Done():
		}
	}
	return nil
}

// keepAlive stops the server from redelivering what waits for a slow handler.
// A window in doubt is left to expire: another member may need its messages.
func (r *reader) keepAlive(stop <-chan struct{}) {
	ticker := time.NewTicker(r.ackWait / 3)
	defer ticker.Stop()
	for {
		select {
		case <-stop:
			return
		case <-ticker.C:
			waiting, _ := r.window.next(2 * r.maxBatch)
			for _, d := range waiting {
				_ = d.msg.InProgress() // A failure costs only a duplicate.
			}
		}
	}
}

// handOver lets the next member start at once. Whatever fails here only makes it wait for AckWait.
func (r *reader) handOver(ctx context.Context, pull jetstream.ConsumeContext) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), requestTimeout)
	defer cancel()
	pull.Drain()
	select {
	case <-pull.Closed():
	case <-ctx.Done():
	}
	held, pin := r.window.all()
	for _, d := range held {
		_ = d.msg.Nak()
	}
	if info, err := r.consumer.Info(ctx); err == nil && pin != "" && pinnedTo(info) == pin {
		_ = r.stream.UnpinConsumer(ctx, info.Name, priorityGroup)
	}
}

func pinnedTo(info *jetstream.ConsumerInfo) string {
	if len(info.PriorityGroups) == 0 {
		return ""
	}
	return info.PriorityGroups[0].PinnedClientID
}
