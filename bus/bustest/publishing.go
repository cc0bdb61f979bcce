package bustest

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"maps"
	"reflect"
	"slices"
	"sync"

	"github.com/parcelflow/waybill/bus"
)

func publish(tr *trial) {
	sub, topic := tr.subscription()
	tr.attempt(tr.t.Context(), nil)

	messages := tr.messages(topic, 20, 4)
	originals := slices.Clone(messages)
	for i, m := range messages {
		originals[i].Headers, originals[i].Body = maps.Clone(m.Headers), bytes.Clone(m.Body)
	}
	owners := map[string]string{}
	for name, id := range tr.publish(messages) {
		if id != "" && owners[id] != "" {
			tr.failf("%s and %s share the broker message ID %q", name, owners[id], id)
		}
		owners[id] = name
	}
	if !reflect.DeepEqual(messages, originals) {
		tr.failf("Publish changed the messages that it was given")
	}
	// The relay repeats a message whose answer it lost.
	tr.publish(messages[:1])

	ended, cancel := context.WithCancel(tr.t.Context())
	cancel()
	late := tr.messages(topic, 4, 2)
	tr.retryFailed(late, tr.attempt(ended, late))
	tr.expect(tr.record(sub), slices.Concat(messages, late))
}

func verbatim(tr *trial) {
	sub, topic := tr.subscription()
	messages := tr.messages(topic, 6, 6)
	messages[0].Body = make([]byte, 256)
	for i := range messages[0].Body {
		messages[0].Body[i] = byte(i)
	}
	messages[1].Body = []byte(`{ "b": 1,  "a": 1e400, "a": "\u0000" }` + "\r\n")
	messages[2].Body = nil
	messages[3].Key = ""
	messages[4].Key = " tn-ä/ord 7%01.* "
	maps.Copy(messages[5].Headers, map[string]string{
		"content-type": "application/json; charset=utf-8",
		"ce_subject":   "Zoë 📦 100% a+b%20",
		"Mixed-Case":   "Value",
		"empty":        "",
		"padded":       " both ends ",
		"lines":        "one\r\ntwo",
	})
	tr.publish(messages)
	j := tr.record(sub)
	tr.expect(j, messages)

	for _, got := range j.firstCopies() {
		want := tr.original(messages, got)
		if !bytes.Equal(got.Body, want.Body) {
			tr.failf("body is %q, want %q", got.Body, want.Body)
		}
		// A broker may add headers of its own.
		for name, value := range want.Headers {
			if have, ok := got.Headers[name]; !ok || have != value {
				tr.failf("header %q is %q (present: %t), want %q", name, have, ok, value)
			}
		}
	}
}

// original finds the published message that a delivery is a copy of.
func (tr *trial) original(published []bus.Message, got bus.Message) bus.Message {
	tr.t.Helper()
	i := slices.IndexFunc(published, func(m bus.Message) bool { return label(m) == label(got) })
	if i < 0 {
		tr.failf("got %q from topic %q, which was not published to this subscription", label(got), got.Topic)
	}
	return published[i]
}

// incompressible returns a body that compression cannot bring under a limit.
func incompressible(size int) []byte {
	body := make([]byte, size)
	_, _ = rand.Read(body) // It never fails.
	return body
}

// publishAroundOversized makes one message too large, publishes the batch,
// expects that message alone to be rejected, and then expects all the others.
func (tr *trial) publishAroundOversized(sub bus.Subscription, messages []bus.Message, oversized int) {
	tr.t.Helper()
	first := tr.send(sub.Topics[0], 1, 1) // Once this is accepted, the topic is ready.
	messages[oversized].Body = incompressible(tr.MaxMessageBytes + 1)
	results := tr.attempt(tr.t.Context(), messages)
	if err := results[oversized].Err; !errors.Is(err, bus.ErrRejected) {
		tr.failf("a body of %d bytes got error %v, want ErrRejected", tr.MaxMessageBytes+1, err)
	}
	if i := slices.IndexFunc(results, brokerDown); i >= 0 {
		tr.failf("the broker is up, but %s got: %v", label(messages[i]), results[i].Err)
	}
	messages = slices.Delete(messages, oversized, oversized+1)
	tr.retryFailed(messages, slices.Delete(results, oversized, oversized+1))
	tr.expect(tr.record(sub), slices.Concat(first, messages))
}

func brokerDown(result bus.Result) bool { return errors.Is(result.Err, bus.ErrBrokerDown) }

func failureInBatch(tr *trial) {
	sub, topic := tr.subscription()
	tr.publishAroundOversized(sub, tr.messages(topic, 30, 3), 15)
}

func oversizedMessage(tr *trial) {
	sub, topic := tr.subscription()
	messages := tr.messages(topic, 50, 50)
	messages[10].Body = incompressible(tr.MaxMessageBytes / 2)
	tr.publishAroundOversized(sub, messages, 25)
}

func load(tr *trial) {
	const publishers, batches, batchSize, keys = 4, 4, 125, 25
	sub, topic := tr.subscription()
	j := tr.record(sub)

	var all []bus.Message
	var wg sync.WaitGroup
	errs := make([]error, publishers)
	for p := range publishers {
		messages, owner := tr.messages(topic, batches*batchSize, keys), uniqueName()
		for i := range messages {
			messages[i].Key += "-" + owner
		}
		all = append(all, messages...)
		wg.Go(func() {
			for batch := range slices.Chunk(messages, batchSize) {
				if _, errs[p] = relay(tr.t.Context(), tr.Publisher, batch); errs[p] != nil {
					return
				}
			}
		})
	}
	wg.Wait()
	if err := errors.Join(errs...); err != nil {
		tr.failf("%v", err)
	}
	tr.expect(j, all)
}
