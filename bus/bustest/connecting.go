package bustest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/parcelflow/waybill/bus"
)

func connect(tr *trial) {
	sub, topic := tr.subscription()
	tr.record(sub)
	tr.send(topic, 1, 1)
	time.Sleep(quietPeriod)
	tr.expectRunning()
}

func reconnect(tr *trial) {
	sub, topic := tr.subscription()
	j := tr.record(sub)
	before := tr.send(topic, 10, 2)
	tr.expect(j, before)

	newSub, newTopic := tr.subscription()
	during := tr.messages(topic, 10, 2)
	var startedInOutage *journal
	func() {
		resume := tr.Interrupt()
		defer resume()
		startedInOutage = tr.record(newSub)
		tr.expectBrokerDown(during)
		time.Sleep(quietPeriod)
	}()

	tr.publish(during)
	tr.expect(j, slices.Concat(before, during))
	tr.expect(startedInOutage, tr.send(newTopic, 2, 2))
}

// expectBrokerDown publishes until the adapter says that nothing can pass. The
// first tries may end in any error that blames no message.
func (tr *trial) expectBrokerDown(messages []bus.Message) {
	tr.t.Helper()
	tr.eventually(func() error {
		results := tr.attempt(tr.t.Context(), messages)
		for i, result := range results {
			if result.Err == nil {
				tr.failf("%s was accepted, though it cannot have reached the broker", label(messages[i]))
			}
			if errors.Is(result.Err, bus.ErrRejected) {
				tr.failf("%s is a good message, but got: %v", label(messages[i]), result.Err)
			}
		}
		if !slices.ContainsFunc(results, brokerDown) {
			return fmt.Errorf("want ErrBrokerDown, got: %w", results[0].Err)
		}
		return nil
	})
}

func missingTopic(tr *trial) {
	_, existing := tr.subscription()
	tr.send(existing, 1, 1)
	topic := uniqueName()
	sub := bus.Subscription{Group: uniqueName(), Topics: []string{topic}}

	early := tr.messages(topic, 4, 2)
	results := tr.attempt(tr.t.Context(), slices.Concat(early, tr.messages(existing, 1, 1)))
	if err := results[len(early)].Err; err != nil {
		tr.failf("a message for an existing topic failed beside those for a missing one: %v", err)
	}
	if i := slices.IndexFunc(results, brokerDown); i >= 0 {
		tr.failf("a missing topic must not stop the relay, but got: %v", results[i].Err)
	}

	j := tr.record(sub)
	time.Sleep(quietPeriod)
	tr.createTopic(topic, sub.Group)
	tr.retryFailed(early, results[:len(early)])
	tr.expect(j, early)
}

func authentication(tr *trial) {
	if tr.NoLogin {
		tr.t.Skipf("not supported: the broker has no login")
	}
	sub, topic := tr.subscription()
	tr.send(topic, 1, 1)

	publisher, subscriber, err := tr.WrongLogin()
	if err != nil {
		tr.t.Logf("refused at the start: %v", err)
		return
	}
	tr.Publisher = publisher
	tr.expectBrokerDown(tr.messages(topic, 2, 2))

	ctx, cancel := context.WithTimeout(tr.t.Context(), patience)
	defer cancel()
	j := newJournal()
	if err := subscriber.Subscribe(ctx, sub, j.handle); err == nil || ctx.Err() != nil {
		tr.failf("Subscribe did not report the refused login")
	}
	if len(j.firstCopies()) > 0 {
		tr.failf("a subscriber with a wrong login received a message")
	}
}
