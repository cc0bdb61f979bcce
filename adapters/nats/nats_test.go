package nats

import (
	"io"
	"net"
	"net/textproto"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"pgregory.net/rapid"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
)

// The tests that need a server are in internal/integration/nats.

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// received is a message as the client hands it over.
type received struct {
	jetstream.Msg
	raw      *nats.Msg
	sequence jetstream.SequencePair
}

func (r received) Subject() string      { return r.raw.Subject }
func (r received) Headers() nats.Header { return r.raw.Header }
func (r received) Data() []byte         { return r.raw.Data }
func (r received) Metadata() (*jetstream.MsgMetadata, error) {
	return &jetstream.MsgMetadata{Sequence: r.sequence}, nil
}

func TestAnyMessageSurvivesWhatTheClientDoesToHeaders(t *testing.T) {
	t.Parallel()
	text := rapid.OneOf(rapid.String(), rapid.StringOf(rapid.RuneFrom([]rune(" %+20a\r\n:"))),
		rapid.SampledFrom([]string{keyHeader, escapedHeader, jetstream.MsgIDHeader, "\xff"}))
	rapid.Check(t, func(t *rapid.T) {
		m := bus.Message{ID: text.Draw(t, "id"), Topic: "orders", Key: text.Draw(t, "key"), Headers: rapid.MapOf(text, text).Draw(t, "headers")}
		raw := toNATS(m)
		for _, values := range raw.Header {
			values[0] = strings.NewReplacer("\r", " ", "\n", " ").Replace(textproto.TrimString(values[0]))
		}
		assert.Equal(t, m, fromNATS(received{raw: raw}, ""))
	})
}

func TestAMessageWithTwoTenantsIsMalformedAndOfNoTenant(t *testing.T) {
	t.Parallel()
	for name, header := range map[string]nats.Header{
		"plain":             {"ce_tenantid": {"a", "b"}},
		"plain and escaped": {"ce_tenantid": {"a"}, escapedHeader: {"ce_tenantid=b"}},
		"escaped":           {escapedHeader: {"ce_tenantid=a", "ce_tenantid=b"}},
	} {
		header.Set("ce_specversion", "1.0")
		event, err := envelope.CloudEvents{}.Decode(fromNATS(received{raw: &nats.Msg{Subject: "orders", Header: header}}, ""))
		assert.ErrorContains(t, err, "tenantid: is given twice", name)
		assert.Equal(t, envelope.UnreadableTenant, event.TenantID, name)
	}
}

func TestConsumerNamesAreValidAndDistinct(t *testing.T) {
	t.Parallel()
	seen := map[string]bool{}
	long := strings.Repeat("x", 300)
	for _, pair := range [][2]string{{"a_b", "c"}, {"a", "b_c"}, {"a", "b.c"}, {"a/ä *", "b"}, {long, "a"}, {long, "b"}} {
		name := consumerName(pair[0], pair[1])
		assert.Regexp(t, `^[\w-]{1,255}$`, name)
		assert.False(t, seen[name], name)
		seen[name] = true
	}
}

func TestWrongConfigNamesItsField(t *testing.T) {
	t.Parallel()
	_, err := Connect("", Config{})
	require.ErrorContains(t, err, "URL")
	_, err = Connect("never dialled", Config{AckWait: time.Second})
	require.ErrorContains(t, err, "Config.AckWait")
	_, err = Connect("never dialled", Config{MaxBatch: -1})
	require.ErrorContains(t, err, "Config.MaxBatch")
}

// The model is a server that delivers, redelivers and loses messages in any order.
func TestWindowNeverPassesALostMessage(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(t *rapid.T) {
		w := newWindow()
		var acknowledged, delivered, deliveries uint64
		send := func(sequence uint64, lost bool) {
			if deliveries++; !lost {
				require.NoError(t, w.add(received{raw: &nats.Msg{}, sequence: jetstream.SequencePair{Consumer: deliveries, Stream: sequence}}))
			}
		}
		ask := func() (*jetstream.ConsumerInfo, int) {
			return &jetstream.ConsumerInfo{
				AckFloor:      jetstream.SequenceInfo{Stream: acknowledged},
				Delivered:     jetstream.SequenceInfo{Stream: delivered},
				NumAckPending: int(delivered - acknowledged),
			}, w.gapCount()
		}
		handle := func(limit int) {
			batch, _ := w.next(limit)
			for _, d := range batch {
				acknowledged++
				require.Equal(t, acknowledged, d.sequence)
				w.acknowledged(acknowledged)
			}
		}
		sendNew := func(t *rapid.T) { delivered++; send(delivered, rapid.Bool().Draw(t, "lost")) }
		t.Repeat(map[string]func(*rapid.T){
			"deliver": sendNew,
			"redeliver": func(t *rapid.T) {
				if delivered > acknowledged {
					send(rapid.Uint64Range(acknowledged+1, delivered).Draw(t, "sequence"), rapid.Bool().Draw(t, "lost"))
				}
			},
			"compare": func(t *rapid.T) {
				info, asOf := ask()
				for range rapid.IntRange(0, 2).Draw(t, "deliveries that pass the answer") {
					sendNew(t)
				}
				w.compare(info, asOf)
			},
			"handle": func(t *rapid.T) { handle(rapid.IntRange(1, 3).Draw(t, "limit")) },
		})

		for sequence := acknowledged + 1; sequence <= delivered; sequence++ {
			send(sequence, false)
		}
		w.compare(ask())
		handle(int(delivered))
		assert.Equal(t, delivered, acknowledged, "the window must open once everything is back")
	})
}

func TestCloseIsAnIOCloserAndMayBeRepeated(t *testing.T) {
	silentServer, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer silentServer.Close()
	b, err := Connect("nats://"+silentServer.Addr().String(), Config{Options: []nats.Option{nats.Timeout(50 * time.Millisecond)}})
	require.NoError(t, err)
	var closer io.Closer = b
	require.NoError(t, closer.Close())
	require.NoError(t, closer.Close())
	assert.ErrorIs(t, b.disconnected(), nats.ErrConnectionClosed)
}

func FuzzHeaders(f *testing.F) {
	f.Add("a%20key", "Nats-Rollup=all&line=a%0Ab", "name", "value")
	f.Fuzz(func(t *testing.T, key, escaped, name, value string) {
		header := nats.Header{name: {value}}
		header[keyHeader], header[escapedHeader] = []string{key}, []string{escaped}
		first := fromNATS(received{raw: &nats.Msg{Subject: "orders", Header: header}}, "")
		require.Equal(t, first, fromNATS(received{raw: toNATS(first)}, ""), "what was read must survive another trip")
	})
}

func TestOptionsThatLimitReconnectingAreRefusedByName(t *testing.T) {
	t.Parallel()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	for name, option := range map[string]nats.Option{
		"NoReconnect": nats.NoReconnect(), "MaxReconnects": nats.MaxReconnects(3),
		"RetryOnFailedConnect": nats.RetryOnFailedConnect(false), "ReconnectBufSize": nats.ReconnectBufSize(1024),
	} {
		_, err := Connect(listener.Addr().String(), Config{Options: []nats.Option{option}})
		assert.ErrorContains(t, err, "remove nats."+name)
	}
}
