package outbox

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/ident"
)

const maxTopicsAtOnce = 16

// errBehind is the result of an event that must wait for an earlier one of its stream.
var errBehind = fmt.Errorf("%w: an earlier event of its stream is not published", bus.ErrNotAttempted)

// unavailable reports whether err is a real try that may pass later.
func unavailable(err error) bool {
	return err != nil && !errors.Is(err, bus.ErrRejected) && !errors.Is(err, bus.ErrNotAttempted)
}

// sending is one round of publishing.
type sending struct {
	// records that already have an error in their result are not sent.
	records []*record
	// repeat, if not empty, makes the message IDs differ from earlier ones.
	repeat string
	// stalled is called for a topic that took long to fail.
	stalled func(topic string)
}

// publish gives each record its result. Each topic has a call of its own, so
// that one which hangs does not make the others fail. The error is for a round
// whose failures say nothing about their events: nothing may be parked for it.
func (r *Relay) publish(ctx context.Context, s sending) error {
	var calls errgroup.Group
	calls.SetLimit(maxTopicsAtOnce)
	for topic, records := range byTopic(s.records) {
		calls.Go(func() error {
			began := time.Now()
			r.publishTopic(ctx, records, s.repeat)
			slow := time.Since(began) >= min(time.Second, r.config.PublishTimeout/2)
			for _, record := range records {
				switch err := record.result.Err; {
				case err == nil:
				case errors.Is(err, bus.ErrBrokerDown):
					return err
				case ctx.Err() != nil:
					return ctx.Err()
				case slow && s.stalled != nil && unavailable(err):
					s.stalled(topic)
				}
			}
			return nil
		})
	}
	return calls.Wait()
}

func byTopic(records []*record) map[string][]*record {
	topics := map[string][]*record{}
	for len(records) > 0 {
		topic, run := records[0].Topic, 1
		for run < len(records) && records[run].Topic == topic {
			run++
		}
		topics[topic], records = append(topics[topic], records[:run]...), records[run:]
	}
	return topics
}

func (r *Relay) publishTopic(ctx context.Context, records []*record, repeat string) {
	messages, sent := make([]bus.Message, 0, len(records)), make([]*record, 0, len(records))
	if keeper, ok := r.config.Codec.(envelope.IDKeeper); ok && keeper.KeepsMessageID() {
		repeat = ""
	}
	failed := failedStreams{}
	for _, record := range records {
		if failed.holds(record) {
			continue
		}
		message, err := r.config.Codec.Encode(record.Event)
		if err != nil {
			record.result.Err = fmt.Errorf("%w by the codec: %w", bus.ErrRejected, err)
			failed.holds(record)
			continue
		}
		message.Headers = withPlainTrace(message.Headers, &record.Header)
		if repeat != "" {
			message.ID = ident.Of(message.ID, repeat).String()
		}
		messages, sent = append(messages, message), append(sent, record)
	}
	if len(messages) == 0 {
		return
	}

	ctx, cancel := context.WithTimeout(ctx, r.config.PublishTimeout)
	defer cancel()
	began := time.Now()
	var results []bus.Result
	if r.route != nil {
		results = r.db.publishDirectly(ctx, sent)
	} else {
		results = r.publisher.Publish(ctx, messages)
	}
	for i, record := range sent {
		if len(results) == len(sent) {
			record.result = results[i]
		} else {
			record.result.Err = fmt.Errorf("%w: the publisher gave %d results for %d messages", bus.ErrBrokerDown, len(results), len(sent))
		}
	}
	r.telemetry.published(ctx, sent, began)

	clear(failed)
	for _, record := range records {
		failed.holds(record)
	}
}

// failedStreams is the streams in which an event has failed, so far in a round.
type failedStreams map[envelope.Stream]struct{}

// holds reports whether a record has failed, or is behind one that has. In the
// second case its result says so, whatever the publisher said.
func (f failedStreams) holds(r *record) bool {
	if len(f) == 0 && r.result.Err == nil || !r.sequenced() {
		return r.result.Err != nil
	}
	if _, behind := f[r.Stream()]; behind && !errors.Is(r.result.Err, bus.ErrBrokerDown) {
		r.result = bus.Result{Err: errBehind}
	}
	if r.result.Err != nil {
		f[r.Stream()] = struct{}{}
	}
	return r.result.Err != nil
}
