package bustest

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/parcelflow/waybill/bus"
)

var (
	errOnPurpose   = errors.New("bustest: this handler fails on purpose")
	errNeverCalled = errors.New("the message was accepted, but handle was never called")
)

func consume(tr *trial) {
	sub, first := tr.subscription()
	second := uniqueName()
	tr.createTopic(second, sub.Group)
	sub.Topics = append(sub.Topics, second)
	_, unrelated := tr.subscription()

	tr.send(unrelated, 2, 2)
	old := slices.Concat(tr.messages(first, 10, 3), tr.messages(second, 10, 3))
	ids := tr.publish(old)
	j := tr.record(sub)
	tr.expect(j, old)
	for _, got := range j.firstCopies() {
		if want := tr.original(old, got).ID; got.ID != "" && got.ID != want {
			tr.failf("%s has ID %q, want %q or none", label(got), got.ID, want)
		}
		if want := ids[label(got)]; got.Origin != "" && want != "" && got.Origin != want {
			tr.failf("%s has origin %q, but was stored as %q", label(got), got.Origin, want)
		}
	}
	// A lone message must not wait for a batch to fill.
	tr.expect(j, tr.send(second, 1, 1))
}

func orderPerKey(tr *trial) {
	if tr.Unordered {
		tr.t.Skipf("not supported: the broker keeps no order")
	}
	sub, topic := tr.subscription()
	j := newJournal()
	var inHand sync.Map
	var overlapped atomic.Bool
	handle := func(ctx context.Context, batch []bus.Message) error {
		call := new(int)
		for _, m := range batch {
			if holder, _ := inHand.LoadOrStore(m.Key, call); holder != call {
				overlapped.Store(true)
			}
			defer inHand.CompareAndDelete(m.Key, call)
		}
		time.Sleep(time.Millisecond) // Time for a concurrent call to show itself.
		return j.handle(ctx, batch)
	}

	messages := tr.send(topic, 150, 5)
	tr.subscribe(sub, handle)
	for range 5 {
		messages = append(messages, tr.send(topic, 30, 5)...)
	}
	tr.expect(j, messages)
	if overlapped.Load() {
		tr.failf("two calls to handle held the same key at once")
	}
}

func redelivery(tr *trial) {
	sub, topic := tr.subscription()
	messages := tr.send(topic, 12, 2)

	// What a subscriber never handled must outlive it.
	called, signal := context.WithCancel(tr.t.Context())
	defer signal()
	failing := tr.subscribe(sub, func(context.Context, []bus.Message) error {
		signal()
		return errOnPurpose
	})
	tr.await(called)
	time.Sleep(quietPeriod) // Time for an early acknowledgement to reach the broker.
	tr.stop(failing)

	// A failure must also be mended with no restart.
	j := newJournal()
	var failures atomic.Int32
	tr.subscribe(sub, func(ctx context.Context, batch []bus.Message) error {
		isThird := func(m bus.Message) bool { return label(m) == label(messages[2]) }
		if slices.ContainsFunc(batch, isThird) && failures.Add(1) <= 2 {
			return errOnPurpose
		}
		return j.handle(ctx, batch)
	})
	tr.expect(j, slices.Concat(messages, tr.send(topic, 4, 2)))
}

func gracefulShutdown(tr *trial) {
	sub, topic := tr.subscription()
	handled := tr.send(topic, 1, 1)

	called, signal := context.WithCancel(tr.t.Context())
	defer signal()
	released, release := context.WithCancel(tr.t.Context())
	defer release()
	r := tr.subscribe(sub, func(context.Context, []bus.Message) error {
		signal()
		<-released.Done()
		return nil
	})
	tr.await(called)
	r.cancel()
	time.Sleep(quietPeriod)
	if r.returned() {
		tr.failf("Subscribe returned while handle was running")
	}
	release()
	tr.stop(r)

	j := tr.record(sub)
	tr.expect(j, tr.send(topic, 1, 1))
	time.Sleep(quietPeriod)
	if j.count(handled, 1) > 0 {
		tr.failf("a batch that was handled during shutdown was delivered again")
	}
}

func competingSubscribers(tr *trial) {
	sub, topic := tr.subscription()
	j := newJournal()
	var handled [2]atomic.Int64
	var members [2]*reader
	for i := range members {
		members[i] = tr.subscribe(sub, func(ctx context.Context, batch []bus.Message) error {
			handled[i].Add(int64(len(batch)))
			return j.handle(ctx, batch)
		})
	}

	// A group that is still forming may repeat messages, but not for ever.
	const rounds = 10
	for round := 1; ; round++ {
		messages := tr.send(topic, 40, 20)
		tr.expect(j, messages)
		time.Sleep(quietPeriod)
		repeats := j.count(messages, 2)
		if repeats == 0 {
			break
		}
		if round == rounds {
			tr.failf("in round %d, %d of %d messages were still handled twice", round, repeats, len(messages))
		}
	}

	// One member may get everything while the other stands by.
	busier := members[0]
	if handled[1].Load() > handled[0].Load() {
		busier = members[1]
	}
	before := tr.send(topic, 40, 20)
	tr.stop(busier)
	tr.expect(j, slices.Concat(before, tr.send(topic, 40, 20)))
}

func independentGroups(tr *trial) {
	topic, early, late := uniqueName(), uniqueName(), uniqueName()
	tr.createTopic(topic, early, late)
	messages := tr.send(topic, 20, 4)
	for _, group := range []string{early, late} {
		tr.expect(tr.record(bus.Subscription{Group: group, Topics: []string{topic}}), messages)
	}
}
