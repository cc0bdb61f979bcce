package bustest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/membus"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type (
	handler    = func(context.Context, []bus.Message) error
	publisher  func(context.Context, []bus.Message) []bus.Result
	subscriber func(context.Context, bus.Subscription, handler) error
)

func (p publisher) Publish(ctx context.Context, messages []bus.Message) []bus.Result {
	return p(ctx, messages)
}

func (s subscriber) Subscribe(ctx context.Context, sub bus.Subscription, handle handler) error {
	return s(ctx, sub, handle)
}

func failing(err error) publisher {
	return func(_ context.Context, messages []bus.Message) []bus.Result {
		return slices.Repeat([]bus.Result{{Err: err}}, len(messages))
	}
}

var refusing = subscriber(func(context.Context, bus.Subscription, handler) error { return errors.New("wrong password") })

// sound returns a broker that keeps every promise.
func sound() Broker {
	mem, faults := membus.New(), membus.Faults{MaxMessageBytes: 4096}
	mem.SetFaults(faults)
	return Broker{
		Publisher: mem, Subscriber: mem, MaxMessageBytes: faults.MaxMessageBytes,
		Interrupt: func() func() {
			mem.SetFaults(membus.Faults{Down: true})
			return func() { mem.SetFaults(faults) }
		},
		WrongLogin: func() (bus.Publisher, bus.Subscriber, error) { return failing(bus.ErrBrokerDown), refusing, nil },
	}
}

// verdict stands in for a test, and records how a check ended it.
type verdict struct {
	testing.TB
	text string
}

func (v *verdict) Failed() bool                      { return strings.HasPrefix(v.text, "FAIL") }
func (v *verdict) Fatalf(format string, args ...any) { v.end("FAIL "+format, args) }
func (v *verdict) Skipf(format string, args ...any)  { v.end("SKIP "+format, args) }

func (v *verdict) end(format string, args []any) {
	v.text += fmt.Sprintf(format, args...)
	runtime.Goexit()
}

// judge runs one check on a fake clock, so that waiting in vain takes no time.
// It returns "" for a pass.
func judge(t *testing.T, name string, damage func(*Broker)) string {
	t.Helper()
	i := slices.IndexFunc(checks, func(c check) bool { return c.name == name })
	require.GreaterOrEqual(t, i, 0)
	var v verdict
	synctest.Test(t, func(t *testing.T) {
		v.TB = t
		broker := sound()
		damage(&broker)
		var wg sync.WaitGroup
		wg.Go(func() { checks[i].try(&v, broker) })
		wg.Wait()
	})
	return v.text
}

func onPublish(wrap func(context.Context, bus.Publisher, []bus.Message) []bus.Result) func(*Broker) {
	return func(b *Broker) {
		next := b.Publisher
		b.Publisher = publisher(func(ctx context.Context, messages []bus.Message) []bus.Result { return wrap(ctx, next, messages) })
	}
}

func onSubscribe(wrap func(context.Context, bus.Subscriber, bus.Subscription, handler) error) func(*Broker) {
	return func(b *Broker) {
		next := b.Subscriber
		b.Subscriber = subscriber(func(ctx context.Context, sub bus.Subscription, handle handler) error {
			return wrap(ctx, next, sub, handle)
		})
	}
}

func onBatch(wrap func(context.Context, []bus.Message, handler) error) func(*Broker) {
	return onSubscribe(func(ctx context.Context, next bus.Subscriber, sub bus.Subscription, handle handler) error {
		return next.Subscribe(ctx, sub, func(ctx context.Context, batch []bus.Message) error { return wrap(ctx, batch, handle) })
	})
}

func altering(alter func(*bus.Message)) func(*Broker) {
	return onBatch(func(ctx context.Context, batch []bus.Message, handle handler) error {
		for i := range batch {
			alter(&batch[i])
		}
		return handle(ctx, batch)
	})
}

// reporting makes a publisher report one class of error as another.
func reporting(class, as error) func(*Broker) {
	return onPublish(func(ctx context.Context, next bus.Publisher, messages []bus.Message) []bus.Result {
		results := next.Publish(ctx, messages)
		for i := range results {
			if errors.Is(results[i].Err, class) {
				results[i].Err = as
			}
		}
		return results
	})
}

func inGroup(name func() string) func(*Broker) {
	return onSubscribe(func(ctx context.Context, next bus.Subscriber, sub bus.Subscription, handle handler) error {
		sub.Group = name()
		return next.Subscribe(ctx, sub, handle)
	})
}

// beforeCreation answers for a topic that CreateTopic has not made yet.
func beforeCreation(err error) func(*Broker) {
	return func(b *Broker) {
		created := map[string]bool{}
		b.CreateTopic = func(topic string, _ []string) error { created[topic] = true; return nil }
		onPublish(func(ctx context.Context, next bus.Publisher, messages []bus.Message) (results []bus.Result) {
			for _, m := range messages {
				to := next
				if !created[m.Topic] {
					to = failing(err)
				}
				results = append(results, to.Publish(ctx, []bus.Message{m})...)
			}
			return results
		})(b)
	}
}

func wrongLogin(p bus.Publisher, s bus.Subscriber) func(*Broker) {
	return func(b *Broker) {
		b.WrongLogin = func() (bus.Publisher, bus.Subscriber, error) { return p, s, nil }
	}
}

var (
	dropping = onBatch(func(ctx context.Context, batch []bus.Message, handle handler) error {
		return handle(ctx, batch[1:])
	})
	reordering = onBatch(func(ctx context.Context, batch []bus.Message, handle handler) error {
		slices.Reverse(batch)
		return handle(ctx, batch)
	})
)

var defects = []struct {
	name, check, complaint string
	damage                 func(*Broker)
}{
	{"acknowledges whatever handle says", "Redelivery", "never handled", onBatch(func(ctx context.Context, batch []bus.Message, handle handler) error {
		_ = handle(ctx, batch)
		return nil
	})},
	{"acknowledges early and retries from memory", "Redelivery", "never handled", onBatch(func(ctx context.Context, batch []bus.Message, handle handler) error {
		if handle(ctx, batch) != nil {
			<-ctx.Done()
		}
		return nil
	})},
	{"drops deliveries", "Consume", "never handled", dropping},
	{"drops deliveries under load", "Load", "never handled", dropping},
	{"reorders", "OrderPerKey", "out of order", reordering},
	{"handles one key concurrently", "OrderPerKey", "at once", onBatch(func(ctx context.Context, batch []bus.Message, handle handler) error {
		var wg sync.WaitGroup
		defer wg.Wait()
		wg.Go(func() { _ = handle(ctx, batch) })
		return handle(ctx, batch)
	})},
	{"accepts before the broker answers", "Reconnect", "cannot have reached the broker", reporting(bus.ErrBrokerDown, nil)},
	{"accepts what it never sent", "Publish", "never handled", reporting(context.Canceled, nil)},
	{"takes an outage for poison", "Reconnect", "good message", reporting(bus.ErrBrokerDown, bus.ErrRejected)},
	{"hides an outage", "Reconnect", "want ErrBrokerDown", reporting(bus.ErrBrokerDown, errOnPurpose)},
	{"goes on after a failure", "FailureInBatch", "accepted after an earlier", reporting(bus.ErrNotAttempted, nil)},
	{"rejects the messages behind a bad one", "FailureInBatch", "good message", reporting(bus.ErrNotAttempted, bus.ErrRejected)},
	{"retries an oversized message", "OversizedMessage", "want ErrRejected", reporting(bus.ErrRejected, errOnPurpose)},
	{"gives too few results", "Publish", "results for", onPublish(func(context.Context, bus.Publisher, []bus.Message) []bus.Result { return nil })},
	{"changes its input", "Publish", "changed the messages", onPublish(func(ctx context.Context, next bus.Publisher, messages []bus.Message) []bus.Result {
		for _, m := range messages {
			m.Headers["key"] = m.Key
		}
		return next.Publish(ctx, messages)
	})},
	{"treats bodies as text", "Verbatim", "body is", altering(func(m *bus.Message) { m.Body = bytes.ToValidUTF8(m.Body, nil) })},
	{"trims headers", "Verbatim", `header "padded"`, altering(func(m *bus.Message) { m.Headers["padded"] = strings.TrimSpace(m.Headers["padded"]) })},
	{"loses keys", "Consume", "topic and key", altering(func(m *bus.Message) { m.Key = "" })},
	{"invents origins", "Consume", "origin", altering(func(m *bus.Message) { m.Origin = "elsewhere" })},
	{"broadcasts within a group", "CompetingSubscribers", "handled twice", inGroup(uniqueName)},
	{"has one group for all", "IndependentGroups", "never handled", inGroup(func() string { return "all" })},
	{"forgets acknowledgements at shutdown", "GracefulShutdown", "delivered again", onBatch(func(ctx context.Context, batch []bus.Message, handle handler) error {
		return errors.Join(handle(ctx, batch), ctx.Err())
	})},
	{"abandons its handler", "GracefulShutdown", "while handle was running", onSubscribe(func(ctx context.Context, next bus.Subscriber, sub bus.Subscription, handle handler) error {
		go func() { _ = next.Subscribe(ctx, sub, handle) }()
		<-ctx.Done()
		return nil
	})},
	{"reports shutdown as an error", "Connect", "want nil", onSubscribe(func(ctx context.Context, next bus.Subscriber, sub bus.Subscription, handle handler) error {
		return errors.Join(next.Subscribe(ctx, sub, handle), ctx.Err())
	})},
	{"gives up", "Connect", "before its context ended", func(b *Broker) { b.Subscriber = refusing }},
	{"drops messages for a missing topic", "MissingTopic", "never handled", beforeCreation(nil)},
	{"takes a missing topic for poison", "MissingTopic", "good message", beforeCreation(bus.ErrRejected)},
	{"takes a missing topic for an outage", "MissingTopic", "must not stop the relay", beforeCreation(bus.ErrBrokerDown)},
	{"takes a refused login for poison", "Authentication", "good message", wrongLogin(failing(bus.ErrRejected), refusing)},
	{"hides a refused login", "Authentication", "did not report", wrongLogin(failing(bus.ErrBrokerDown), membus.New())},
	{"leaves out the outage", "Connect", "set Broker.Interrupt", func(b *Broker) { b.Interrupt = nil }},
	{"leaves out the login", "Connect", "Broker.NoLogin", func(b *Broker) { b.WrongLogin = nil }},
}

func TestKitFailsAnAdapterThat(t *testing.T) {
	t.Parallel()
	for _, d := range defects {
		t.Run(d.name, func(t *testing.T) {
			t.Parallel()
			got := judge(t, d.check, d.damage)
			assert.Regexp(t, "^FAIL", got)
			assert.Contains(t, got, d.complaint)
		})
	}
}

func TestEveryCheckPassesASoundAdapterAndIsSeenToFail(t *testing.T) {
	t.Parallel()
	proven := map[string]bool{}
	for _, d := range defects {
		proven[d.check] = true
	}
	for _, c := range checks {
		assert.Empty(t, judge(t, c.name, func(*Broker) {}), c.name)
		assert.True(t, proven[c.name], "no defect above fails %s", c.name)
	}
}

func TestWhatABrokerLacksIsReportedAsNotSupported(t *testing.T) {
	t.Parallel()
	lacking := func(b *Broker) {
		reordering(b)
		b.Unordered, b.NoLogin, b.WrongLogin = true, true, nil
	}
	for _, c := range checks {
		want := "^$"
		if c.name == "OrderPerKey" || c.name == "Authentication" {
			want = "^SKIP not supported"
		}
		assert.Regexp(t, want, judge(t, c.name, lacking), c.name)
	}
}
