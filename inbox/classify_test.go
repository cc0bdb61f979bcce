package inbox_test

import (
	"context"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
)

func withHeader(message bus.Message, name, value string) bus.Message {
	message.Headers[name] = value
	return message
}

func TestRedeliveryOfAParkedEventMakesNoSecondRow(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{})
	for _, message := range []bus.Message{msg("tn-a/o#2"), {Topic: "orders", Body: []byte("\x00\xff")}} {
		first := w.apply(c, message)
		assert.Equal(t, slices.Concat(first, first), w.apply(c, message, message))
	}
	assert.Equal(t, 2, w.count(`$.parked`))
	assert.Zero(t, w.count(`$.receipts`))
}

func TestF17_HostileIdentifiersAreMalformedAndTheBatchGoesOn(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{DefaultTenant: "default"})
	var messages []bus.Message
	for _, header := range []string{"ce_id", "ce_tenantid", "ce_subject", "ce_type", "ce_source"} {
		for _, value := range []string{"a\x00b", "a\xffb", strings.Repeat("x", 10_000)} {
			messages = append(messages, withHeader(msg("tn-a/o#1", withData(`"`+header+value[1:2]+`"`)), header, value))
		}
	}
	outcomes := w.apply(c, append(messages, msg("tn-b/o#1"))...)
	assert.Equal(t, append(slices.Repeat([]string{"quarantined MALFORMED"}, len(messages)), "applied"), outcomes)
	assert.Equal(t, len(messages), w.count(`$.parked`))
	assert.Equal(t, 3, w.count(`$.parked WHERE tenant_id = ''`), "an unreadable tenant is not the default one")
}

func TestMalformedEventHoldsItsStreamUntilAGoodCopyComes(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{})
	w.expect(c, withHeader(msg("tn-a/header#1"), "ce_time", "yesterday"), "quarantined MALFORMED")
	w.expect(c, msg("tn-a/data#1", withData(`{"note":`)), "quarantined MALFORMED")
	assert.Equal(t, []string{"waiting BEHIND", "waiting BEHIND"}, w.apply(c, msg("tn-a/header#2"), msg("tn-a/data#2")))

	assert.Equal(t, []string{"applied", "applied"}, w.apply(c, msg("tn-a/header#1"), msg("tn-a/data#1")))
	w.requireOrder(4)
	w.expect(c, withHeader(msg("tn-a/header#2"), "ce_time", "yesterday"), "quarantined MALFORMED")
	w.expect(c, msg("tn-a/header#3"), "applied")
}

func TestF57_BytesSurviveParkingAndReplay(t *testing.T) {
	w := newWorld(t)
	const data = "{ \"z\":1,  \"a\":\"\\u0000\", \"z\":123456789012345678901234567890 }\n"
	var got envelope.DomainEvent[[]byte]
	failure := inbox.Permanent(errBoom)
	c := w.bare(inbox.Config{})
	inbox.Handle(c, envelope.Define[[]byte]("orders", "OrderAccepted", 1).WithCodec(verbatim{}),
		func(_ context.Context, _ pgx.Tx, e envelope.DomainEvent[[]byte]) error { got = e; return failure })
	message := withHeader(msg("tn-a/o#2", withData(data)), "x-\xff", "\x00%41")
	w.apply(c, message, msg("tn-a/o#1", asMarker))

	evidence, err := w.registry.Evidence(w.ctx, "ops", w.letter("tn-a/o#2"))
	require.NoError(t, err)
	assert.Equal(t, message.Headers, evidence.Message.Headers)
	failure = nil
	w.replay("tn-a/o#2")
	w.drain(c)
	assert.Equal(t, data, string(got.Data)) //nolint:testifylint // the bytes must be the same, not only the JSON
	digest := envelope.Event(got).Digest()
	assert.Equal(t, 1, w.count(`$.receipts JOIN $.parked USING (digest) WHERE digest = $1::bytea`, digest[:]))
}

type verbatim struct{}

func (verbatim) ContentType() string                                   { return "application/json" }
func (verbatim) Marshal(_ envelope.Header, b []byte) ([]byte, error)   { return b, nil }
func (verbatim) Unmarshal(_ envelope.Header, b []byte) ([]byte, error) { return b, nil }

func TestMarkerAdvancesInItsTurn(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{})
	assert.Equal(t, []string{"quarantined SEQUENCE_GAP", "waiting BEHIND"}, w.apply(c, msg("tn-a/o#2", asMarker), msg("tn-a/o#3")))
	w.expect(c, msg("tn-a/o#1"), "applied")
	assert.Equal(t, []string{"tn-a/o#1", "tn-a/o#3"}, w.effects(""))
	assert.Equal(t, []string{"duplicate", "duplicate", "duplicate"}, w.apply(c, msg("tn-a/o#2", asMarker), msg("tn-a/o#2"), msg("tn-a/o#1", asMarker)))
	assert.Equal(t, 3, w.position("tn-a/o"))
	assert.Empty(t, w.open())
}

func TestF10_SourcesHaveStreamsOfTheirOwn(t *testing.T) {
	w := newWorld(t)
	other := func(e *envelope.Event) { e.Source = "returns-service" }
	assert.Equal(t, []string{"applied", "applied"}, w.apply(w.consumer(inbox.Config{}), msg("tn-a/o#1"), msg("tn-a/o#1", other)))
	assert.Equal(t, 2, w.count(`$.positions`))
}

func TestTenantsMayShareAnEventID(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{MixTenants: true, Workers: 1})
	assert.Equal(t, []string{"applied", "applied", "quarantined ID_CONFLICT"},
		w.apply(c, msg("tn-a/o#1", withID("evt")), msg("tn-b/o#1", withID("evt")), msg("tn-b/p#1", withID("evt"))))
}

func TestForkInsideOneBatch(t *testing.T) {
	w := newWorld(t)
	assert.Equal(t, []string{"applied", "quarantined SEQUENCE_FORK", "waiting BEHIND"},
		w.apply(w.consumer(inbox.Config{}), msg("tn-a/o#1"), msg("tn-a/o#1", withID("other")), msg("tn-a/o#2")))
	w.requireOrder(1)
}

func TestF11_NoTypeIsDroppedUnlessTheUserSaysSo(t *testing.T) {
	for name, deploy := range map[string]func(*world) *inbox.Consumer{
		"Ignore": func(w *world) *inbox.Consumer {
			c := w.consumer(inbox.Config{})
			inbox.Ignore(c, "orders", "OrderPacked")
			return c
		},
		"IgnoreOtherTypes": func(w *world) *inbox.Consumer { return w.consumer(inbox.Config{IgnoreOtherTypes: true}) },
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			assert.Equal(t, []string{"quarantined UNHANDLED_TYPE", "waiting BEHIND"},
				w.apply(w.consumer(inbox.Config{}), msg("tn-a/o#1", withType("OrderPacked")), msg("tn-a/o#2")))
			c := deploy(w)
			w.drain(c)
			assert.Equal(t, []string{"ignored", "applied"}, w.texts(`SELECT result FROM $.receipts ORDER BY sequence`))
			w.expect(c, msg("tn-a/o#3", withType("OrderPacked"), withVersion(7)), "ignored")
			w.expect(c, msg("tn-a/o#4", withVersion(2)), "quarantined UNSUPPORTED_VERSION")
			assert.Equal(t, 3, w.position("tn-a/o"))
		})
	}
}

func TestUnsequencedEventsWaitForNothing(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{Retry: never}, failing("bad", func() error { return errBoom }))
	assert.Equal(t, []string{"quarantined SEQUENCE_GAP", "retrying HANDLER_FAILED", "applied"},
		w.apply(c, msg("tn-a/o#2"), msg("tn-a/o#0", withID("bad")), msg("tn-a/o#0")))
	w.expect(c, msg("tn-a/o#1"), "applied")
	assert.Equal(t, []string{"tn-a/o#0", "tn-a/o#1", "tn-a/o#2"}, w.effects(""))
}

func TestNewestWins(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{NewestWins: true, Retry: never}, failing("tn-a/o#6", func() error { return errBoom }))
	w.expect(c, msg("tn-a/o#5"), "applied")
	w.expect(c, msg("tn-a/o#3"), "superseded")
	w.expect(c, msg("tn-a/o#5"), "duplicate")
	w.expect(c, msg("tn-a/o#6"), "retrying HANDLER_FAILED")
	w.expect(c, msg("tn-a/o#9"), "applied")
	assert.Equal(t, []string{"tn-a/o#5", "tn-a/o#9"}, w.effects(""))
	assert.Empty(t, w.open(), "the failed event was superseded")
}

func TestStartAtFirstSeen(t *testing.T) {
	w := newWorld(t)
	failure := errBoom
	c := w.consumer(inbox.Config{StartAtFirstSeen: true, Retry: never}, func(_ context.Context, _ pgx.Tx, e orderEvent) error {
		if e.AggregateSequence%10 == 1 {
			return failure
		}
		return nil
	})
	w.expect(c, msg("tn-a/o#5"), "applied")
	w.expect(c, msg("tn-a/o#4"), "duplicate")
	w.expect(c, msg("tn-a/o#7"), "quarantined SEQUENCE_GAP")
	for _, names := range [][2]string{{"tn-a/p#1", "tn-a/p#2"}, {"tn-a/q#11", "tn-a/q#12"}} {
		w.expect(c, msg(names[0]), "retrying HANDLER_FAILED")
		w.expect(c, msg(names[1]), "waiting BEHIND")
	}
	failure = nil
	w.retryNow(c)
	assert.Equal(t, []string{"tn-a/p#1", "tn-a/p#2"}, w.effects("tn-a/p"))
	assert.Equal(t, []string{"tn-a/q#11", "tn-a/q#12"}, w.effects("tn-a/q"))
}

func TestWaiveMovesThePositionOnlyInItsTurn(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{})
	w.apply(c, msg("tn-a/o#2"), msg("tn-a/o#3"))
	w.waive("tn-a/o#2")
	w.drain(c)
	assert.Zero(t, w.position("tn-a/o"))
	assert.Equal(t, []string{"tn-a/o#3 quarantined SEQUENCE_GAP"}, w.open(), "the gap stays visible")

	w.expect(c, msg("tn-a/o#1"), "applied")
	w.expect(c, msg("tn-a/o#2"), "duplicate")
	assert.Equal(t, []string{"tn-a/o#1", "tn-a/o#3"}, w.effects(""))
	assert.Zero(t, w.count(`$.parked WHERE line IS NOT NULL OR due_at IS NOT NULL`))
}

func TestWaiveLeavesTheNumberToAnotherEventThatHoldsIt(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{})
	w.apply(c, msg("tn-a/o#2", withID("bogus")))
	w.waive("bogus")
	w.drain(c)
	w.apply(c, msg("tn-a/o#2"))
	w.apply(c, msg("tn-a/o#1"))
	w.requireOrder(2)
	assert.Empty(t, w.open())
}

func TestWaivingAReusedIDFreesItsStream(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{})
	assert.Equal(t, []string{"applied", "quarantined ID_CONFLICT", "waiting BEHIND"},
		w.apply(c, msg("tn-a/o#1"), msg("tn-a/o#2", withID("tn-a/o#1")), msg("tn-a/o#3")))
	w.waive("tn-a/o#1")
	w.drain(c)
	assert.Equal(t, []string{"tn-a/o#1", "tn-a/o#3"}, w.effects(""))
}

func TestRepairMustKeepTheEventsIdentity(t *testing.T) {
	w := newWorld(t)
	c := w.consumer(inbox.Config{})
	original := withHeader(msg("tn-a/o#1"), "ce_time", "yesterday")
	w.apply(c, original)
	repair := func(headers map[string]string) {
		_, err := w.registry.Repair(w.ctx, operator, w.letter("tn-a/o#1"), deadletter.Repair{Headers: headers})
		require.NoError(t, err)
		w.drain(c)
	}
	repair(map[string]string{"ce_time": "2027-01-01T00:00:00Z", "ce_tenantid": "tn-b"})
	assert.Equal(t, []string{"tn-a/o#1 quarantined MALFORMED"}, w.open())
	repair(map[string]string{"CE_TIME": "2027-01-01T00:00:00Z"})
	w.expect(c, original, "duplicate")
	w.requireOrder(1)
}

func TestShuffledAndDoubledDeliveriesApplyInOrder(t *testing.T) {
	w, broker := newWorld(t), membus.New()
	broker.SetFaults(membus.Faults{Shuffle: true, Duplicate: true, Seed: 7})
	w.publish(broker, slices.Concat(grid("tn-a", 1, 400), grid("tn-b", 20, 10))...)
	w.run(w.consumer(inbox.Config{}), broker)
	w.run(w.consumer(inbox.Config{}), broker)
	w.await(600, `$.effects`)
	w.requireOrder(600)
	w.await(0, `$.parked WHERE closed_at IS NULL`)
}

func TestSettingStartAtFirstSeenReleasesTheStreamsThatWait(t *testing.T) {
	for _, how := range []string{"Run", "Drain"} {
		t.Run(how, func(t *testing.T) {
			w := newWorld(t)
			w.apply(w.consumer(inbox.Config{}), msg("tn-a/late#7"), msg("tn-a/late#8"), msg("tn-a/begun#1"), msg("tn-a/begun#3"))
			if c := w.consumer(inbox.Config{StartAtFirstSeen: true}); how == "Run" {
				w.run(c, nil)
			} else {
				w.drain(c)
			}
			w.await(3, `$.effects`)
			assert.Equal(t, []string{"tn-a/late#7", "tn-a/late#8"}, w.effects("tn-a/late"))
			assert.Equal(t, []string{"tn-a/begun#3 quarantined SEQUENCE_GAP"}, w.open())
		})
	}
}
