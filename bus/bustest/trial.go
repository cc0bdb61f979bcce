package bustest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/parcelflow/waybill/bus"
)

const (
	// patience bounds every wait. It covers a slow broker's restart.
	patience = 2 * time.Minute
	// quietPeriod is how long the kit watches for what must not happen.
	quietPeriod  = 300 * time.Millisecond
	pollInterval = 10 * time.Millisecond
	// labelHeader identifies a message, since a subscriber may drop its ID.
	labelHeader = "bustest"
)

// trial is one run of one check.
type trial struct {
	Broker
	t       testing.TB
	promise string
	readers []*reader
	made    int
}

func (tr *trial) failf(format string, args ...any) {
	tr.t.Helper()
	tr.t.Fatalf("%s\nbroken promise: %s", fmt.Sprintf(format, args...), tr.promise)
}

// eventually polls until unmet returns nil, and fails with its last answer.
func (tr *trial) eventually(unmet func() error) {
	tr.t.Helper()
	deadline := time.Now().Add(patience)
	for err := unmet(); err != nil; err = unmet() {
		if time.Now().After(deadline) {
			tr.failf("after %v: %v", patience, err)
		}
		time.Sleep(pollInterval)
	}
}

func uniqueName() string {
	return "bustest-" + strings.ToLower(rand.Text()[:12])
}

// subscription creates a topic, and returns a new group's subscription to it.
func (tr *trial) subscription() (sub bus.Subscription, topic string) {
	group, topic := uniqueName(), uniqueName()
	tr.createTopic(topic, group)
	return bus.Subscription{Group: group, Topics: []string{topic}}, topic
}

func (tr *trial) createTopic(topic string, groups ...string) {
	if tr.CreateTopic == nil {
		return
	}
	if err := tr.CreateTopic(topic, groups); err != nil {
		tr.t.Fatalf("bustest: Broker.CreateTopic: %v", err)
	}
}

// messages makes n messages that take turns among the given number of keys.
func (tr *trial) messages(topic string, n, keys int) []bus.Message {
	messages := make([]bus.Message, n)
	for i := range messages {
		tr.made++
		name := fmt.Sprintf("message-%d", tr.made)
		messages[i] = bus.Message{
			ID:      topic + "/longer-than-a-uuid/" + name,
			Topic:   topic,
			Key:     fmt.Sprintf("key-%d", i%keys),
			Headers: map[string]string{labelHeader: name},
			Body:    []byte(name),
		}
	}
	return messages
}

func label(m bus.Message) string { return m.Headers[labelHeader] }

type stream struct{ topic, key string }

func streamOf(m bus.Message) stream { return stream{m.Topic, m.Key} }

// attempt publishes once, and checks what must hold for every answer.
func attempt(ctx context.Context, publisher bus.Publisher, messages []bus.Message) ([]bus.Result, error) {
	ctx, cancel := context.WithTimeout(ctx, patience/4)
	defer cancel()
	answer := make(chan []bus.Result, 1)
	go func() { answer <- publisher.Publish(ctx, messages) }()

	var results []bus.Result
	select {
	case results = <-answer:
	case <-time.After(patience):
		return nil, errors.New("the call to Publish did not return after its context ended")
	}
	if len(results) != len(messages) {
		return nil, fmt.Errorf("got %d results for %d messages", len(results), len(messages))
	}
	failed := map[stream]error{}
	for i, m := range messages {
		if err := results[i].Err; err != nil {
			failed[streamOf(m)] = err
		} else if earlier := failed[streamOf(m)]; earlier != nil {
			return nil, fmt.Errorf("%s was accepted after an earlier message of its key failed: %w", label(m), earlier)
		}
	}
	return results, nil
}

func (tr *trial) attempt(ctx context.Context, messages []bus.Message) []bus.Result {
	tr.t.Helper()
	results, err := attempt(ctx, tr.Publisher, messages)
	if err != nil {
		tr.failf("%v", err)
	}
	return results
}

// relay publishes good messages as the relay does, retrying those that fail.
// It returns their broker message IDs by label.
func relay(ctx context.Context, publisher bus.Publisher, messages []bus.Message) (map[string]string, error) {
	ids := map[string]string{}
	for deadline := time.Now().Add(patience); ; time.Sleep(10 * pollInterval) {
		results, err := attempt(ctx, publisher, messages)
		if err != nil {
			return nil, err
		}
		var failed []bus.Message
		for i, result := range results {
			switch {
			case result.Err == nil:
				ids[label(messages[i])] = result.BrokerMessageID
			case errors.Is(result.Err, bus.ErrRejected):
				return nil, fmt.Errorf("%s is a good message, but got: %w", label(messages[i]), result.Err)
			case time.Now().After(deadline):
				return nil, fmt.Errorf("%s was never accepted: %w", label(messages[i]), result.Err)
			default:
				failed = append(failed, messages[i])
			}
		}
		if messages = failed; len(messages) == 0 {
			return ids, nil
		}
	}
}

func (tr *trial) publish(messages []bus.Message) map[string]string {
	tr.t.Helper()
	ids, err := relay(tr.t.Context(), tr.Publisher, messages)
	if err != nil {
		tr.failf("%v", err)
	}
	return ids
}

// send publishes new messages, and returns them.
func (tr *trial) send(topic string, n, keys int) []bus.Message {
	tr.t.Helper()
	messages := tr.messages(topic, n, keys)
	tr.publish(messages)
	return messages
}

// retryFailed publishes the messages whose results are errors.
func (tr *trial) retryFailed(messages []bus.Message, results []bus.Result) {
	tr.t.Helper()
	var failed []bus.Message
	for i, result := range results {
		if errors.Is(result.Err, bus.ErrRejected) {
			tr.failf("%s is a good message, but got: %v", label(messages[i]), result.Err)
		}
		if result.Err != nil {
			failed = append(failed, messages[i])
		}
	}
	tr.publish(failed)
}
