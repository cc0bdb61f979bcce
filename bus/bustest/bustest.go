package bustest

import (
	"errors"
	"testing"

	"github.com/parcelflow/waybill/bus"
)

// Broker is an adapter under test, and the kit's controls over its broker.
type Broker struct {
	Publisher bus.Publisher
	// Subscriber must allow several calls to Subscribe at once.
	Subscriber bus.Subscriber

	// CreateTopic makes a topic ready for the given groups. It must succeed
	// if the topic exists. Names are unique to a check, and hold lower-case
	// letters, digits and hyphens. Nil means that first use creates a topic.
	CreateTopic func(topic string, groups []string) error
	// Interrupt returns once the broker is out of the adapter's reach: stop
	// it, or cut a proxy. The kit calls resume to bring it back with its data.
	// No other check of the same [Run] is running meanwhile. Required.
	Interrupt func() (resume func())
	// WrongLogin builds the adapter with credentials that the broker refuses.
	// It may return that refusal as its error. Required unless NoLogin is set.
	WrongLogin func() (bus.Publisher, bus.Subscriber, error)
	// MaxMessageBytes is the size limit: a larger body must be rejected, and
	// one of half the size must pass. Required, and at least 4096.
	MaxMessageBytes int

	// Unordered declares that the broker keeps no order.
	Unordered bool
	// NoLogin declares that the broker asks for no credentials.
	NoLogin bool
}

func (b Broker) validate() error {
	switch {
	case b.Publisher == nil || b.Subscriber == nil:
		return errors.New("set Broker.Publisher and Broker.Subscriber")
	case b.Interrupt == nil:
		return errors.New("set Broker.Interrupt: every adapter must ride out an outage")
	case b.MaxMessageBytes < 4096:
		return errors.New("set Broker.MaxMessageBytes to the size limit, of at least 4096")
	case (b.WrongLogin == nil) != b.NoLogin:
		return errors.New("set one of Broker.WrongLogin and Broker.NoLogin")
	}
	return nil
}

type check struct {
	name, promise string
	run           func(*trial)
	// alone is for a check that disturbs the whole broker.
	alone bool
}

var checks = []check{
	{"Reconnect", "an outage is reported as ErrBrokerDown, loses nothing, and needs no restart", reconnect, true},
	{"Connect", "a message is accepted, and Subscribe blocks until its context ends", connect, false},
	{"Publish", "Publish answers for each message, changes none, and accepts only what it stored", publish, false},
	{"Consume", "a new group gets its topics, and no others, from the oldest message", consume, false},
	{"Verbatim", "keys, headers and bodies arrive unchanged", verbatim, false},
	{"OrderPerKey", "a key's messages are handled in order, and never concurrently", orderPerKey, false},
	{"FailureInBatch", "once a message fails, no later one with its topic and key is accepted", failureInBatch, false},
	{"Redelivery", "a batch is delivered again until handle returns nil", redelivery, false},
	{"GracefulShutdown", "Subscribe waits for handle, and acknowledges its batch, after its context ends", gracefulShutdown, false},
	{"CompetingSubscribers", "subscribers in one group share the messages, and take over from each other", competingSubscribers, false},
	{"IndependentGroups", "every group gets every message", independentGroups, false},
	{"OversizedMessage", "a message over the limit is rejected, and no other is", oversizedMessage, false},
	{"MissingTopic", "a missing topic loses nothing, and holds up no other topic", missingTopic, false},
	{"Authentication", "a refused login is reported, and is never blamed on a message", authentication, false},
	{"Load", "concurrent publishers lose nothing", load, false},
}

// Run runs every check as a subtest of t, most of them in parallel. It calls
// open once for each, with that subtest's t, on which open registers its
// cleanup. The brokers that open returns may all be one server.
func Run(t *testing.T, open func(t *testing.T) Broker) {
	t.Helper()
	for _, c := range checks {
		t.Run(c.name, func(t *testing.T) {
			if !c.alone {
				t.Parallel()
			}
			c.try(t, open(t))
		})
	}
}

func (c check) try(t testing.TB, broker Broker) {
	if err := broker.validate(); err != nil {
		t.Fatalf("bustest: %v", err)
	}
	tr := &trial{t: t, Broker: broker, promise: c.promise}
	defer tr.stopReaders()
	c.run(tr)
}
