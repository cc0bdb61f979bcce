package pump

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v5"
	"golang.org/x/sync/errgroup"

	"github.com/parcelflow/waybill/bus"
)

// Handler is the function that [bus.Subscriber] calls.
type Handler = func(context.Context, []bus.Message) error

// Subscribe runs read for every topic until ctx ends, and runs it again
// whenever it fails. An error marked by [backoff.Permanent] ends them all.
func Subscribe(ctx context.Context, sub bus.Subscription, log *slog.Logger, read func(ctx context.Context, topic string) error) error {
	if sub.Group == "" || len(sub.Topics) == 0 {
		return errors.New("a subscription needs a Group and at least one of Topics")
	}
	readers, ctx := errgroup.WithContext(ctx)
	for _, topic := range slices.Compact(slices.Sorted(slices.Values(sub.Topics))) {
		readers.Go(func() error {
			log := log.With("group", sub.Group, "topic", topic)
			err := retry(ctx, log, "cannot read from the broker; will retry", func() error { return read(ctx, topic) })
			if ctx.Err() != nil {
				return nil
			}
			return err
		})
	}
	return readers.Wait()
}

// Deliver calls handle until it returns nil or ctx ends. Giving the batch back
// to the broker instead would let later messages pass it, and would count
// towards a delivery limit past which some brokers drop it.
func Deliver(ctx context.Context, log *slog.Logger, handle Handler, batch []bus.Message) error {
	return retry(ctx, log, "cannot handle messages; will retry", func() error {
		if err := handle(ctx, slices.Clone(batch)); err != nil {
			// Flattened, so that no mark inside a handler's error stops the retries.
			return errors.New(err.Error())
		}
		return nil
	})
}

func retry(ctx context.Context, log *slog.Logger, warning string, try func() error) error {
	pauses := backoff.NewExponentialBackOff()
	pauses.InitialInterval, pauses.MaxInterval = 50*time.Millisecond, 2*time.Second
	_, err := backoff.Retry(ctx, func() (struct{}, error) { return struct{}{}, try() },
		backoff.WithBackOff(pauses),
		backoff.WithMaxElapsedTime(0),
		backoff.WithNotify(func(err error, _ time.Duration) { log.WarnContext(ctx, warning, "error", err) }))
	return err
}
