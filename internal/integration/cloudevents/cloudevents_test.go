// Package cloudevents_test holds the CloudEvents codec against the CloudEvents Go SDK, in its Kafka and HTTP bindings.
package cloudevents_test

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/cloudevents/sdk-go/protocol/kafka_sarama/v2"
	"github.com/cloudevents/sdk-go/v2/binding"
	"github.com/cloudevents/sdk-go/v2/event"
	cehttp "github.com/cloudevents/sdk-go/v2/protocol/http"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
)

const traceParent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"

var (
	occurred = time.Date(2026, 3, 4, 5, 6, 7, 123456000, time.UTC)
	payloads = map[string]struct{ contentType, data string }{
		"JSON":        {"application/json", `{"name":"Zoë","cents":1250}`},
		"loose JSON":  {"application/json", `{ "b":1, "a":123456789012345678901234567890, "b":"<\u0000>" }`},
		"JSON string": {"application/json", `"text"`},
		"text":        {"text/plain", "a \"line\"\n"},
		"binary":      {"application/protobuf", "\x08\x00\xff\xfe"},
		"none":        {},
	}
	modes = map[string]func(context.Context) context.Context{"binary": binding.WithForceBinary, "structured": binding.WithForceStructured}
	// writers are the SDK's bindings, each down to what a subscriber or a webhook would hand over.
	writers = map[string]func(*testing.T, context.Context, *event.Event) bus.Message{"Kafka": writeKafka, "HTTP": writeHTTP}
)

func writeKafka(t *testing.T, ctx context.Context, e *event.Event) bus.Message {
	var record sarama.ProducerMessage
	require.NoError(t, kafka_sarama.WriteProducerMessage(ctx, binding.ToMessage(e), &record))
	message := bus.Message{Topic: "orders", Headers: map[string]string{}}
	for _, header := range record.Headers {
		message.Headers[string(header.Key)] = string(header.Value)
	}
	if record.Value != nil {
		var err error
		message.Body, err = record.Value.Encode()
		require.NoError(t, err)
	}
	return message
}

func writeHTTP(t *testing.T, ctx context.Context, e *event.Event) bus.Message {
	request := httptest.NewRequest(http.MethodPost, "/", nil)
	require.NoError(t, cehttp.WriteRequest(ctx, binding.ToMessage(e), request))
	body, err := io.ReadAll(request.Body)
	require.NoError(t, err)
	message := bus.Message{Topic: "orders", Headers: map[string]string{}, Body: body}
	for name := range request.Header {
		message.Headers[name] = request.Header.Get(name)
	}
	return message
}

func readKafka(t *testing.T, message bus.Message) (*event.Event, binding.Encoding) {
	record := &sarama.ConsumerMessage{Topic: message.Topic, Key: []byte(message.Key), Value: message.Body}
	for name, value := range message.Headers {
		record.Headers = append(record.Headers, &sarama.RecordHeader{Key: []byte(name), Value: []byte(value)})
	}
	received := kafka_sarama.NewMessageFromConsumerMessage(record)
	e, err := binding.ToEvent(t.Context(), received)
	require.NoError(t, err)
	require.NoError(t, e.Validate())
	return e, received.ReadEncoding()
}

func TestTheSDKReadsWhatWeWrite(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		codec envelope.Codec
		mode  binding.Encoding
	}{
		"binary":     {envelope.CloudEvents{}, binding.EncodingBinary},
		"structured": {envelope.CloudEvents{Structured: true}, binding.EncodingStructured},
		"Watermill":  {envelope.Watermill{}, binding.EncodingBinary},
	} {
		for kind, payload := range payloads {
			t.Run(name+"/"+kind, func(t *testing.T) {
				t.Parallel()
				ours := envelope.Event{
					EventID: "evt-1", EventType: "OrderAccepted", EventVersion: 2, Source: "order-service", Topic: "orders",
					TenantID: "tn-ä", AggregateID: "ord-701", AggregateSequence: 1<<53 + 1, ClosesStream: true,
					OccurredAt: occurred, AppendedAt: occurred.Add(time.Second), TraceID: "trace-1", TraceParent: traceParent,
					TraceState: "a=b", CorrelationID: "cart-9", CausationID: "evt-0", Metadata: map[string]string{"Actor": "zoe"},
					ContentType: payload.contentType, Data: []byte(payload.data),
				}
				message, err := test.codec.Encode(ours)
				require.NoError(t, err)
				theirs, mode := readKafka(t, message)

				assert.Equal(t, test.mode, mode)
				assert.Equal(t, []string{"1.0", "evt-1", "OrderAccepted", "order-service", "ord-701", payload.contentType, payload.data},
					[]string{theirs.SpecVersion(), theirs.ID(), theirs.Type(), theirs.Source(), theirs.Subject(), theirs.DataContentType(), string(theirs.Data())})
				assert.Equal(t, occurred, theirs.Time().UTC())
				extensions := map[string]any{}
				for name, value := range theirs.Extensions() {
					if !strings.HasPrefix(name, "kafka") { // the SDK adds the record's place
						extensions[name] = value
						assert.Regexp(t, `^[a-z0-9]{1,20}$`, name, "the specification is stricter than the SDK")
					}
				}
				assert.Equal(t, map[string]any{
					"tenantid": "tn-ä", "eventversion": "2", "aggregatesequence": "9007199254740993", "closesstream": "true",
					"appendedat": "2026-03-04T05:06:08.123456Z", "traceid": "trace-1", "traceparent": traceParent, "tracestate": "a=b",
					"correlationid": "cart-9", "causationid": "evt-0", "metadata": `{"Actor":"zoe"}`,
				}, extensions)

				// A service that passes the event on, in either mode, leaves it the same event. Without Base64, the
				// SDK's structured mode would respell JSON and write other bytes as text.
				theirs.DataBase64 = kind == "binary" || kind == "loose JSON"
				for mode, force := range modes {
					back, err := envelope.CloudEvents{}.Decode(writeKafka(t, force(t.Context()), theirs))
					require.NoError(t, err, mode)
					assert.Equal(t, ours.Header, back.Header, mode)
					assert.Equal(t, ours.Digest(), back.Digest(), mode)
				}
			})
		}
	}
}

func TestWeReadWhatTheSDKWrites(t *testing.T) {
	t.Parallel()
	for transport, write := range writers {
		for mode, force := range modes {
			for kind, payload := range payloads {
				t.Run(transport+"/"+mode+"/"+kind, func(t *testing.T) {
					t.Parallel()
					theirs := event.New()
					theirs.SetID("evt-1")
					theirs.SetType("com.example.order.accepted")
					theirs.SetSource("https://shop.example/orders")
					theirs.SetSubject("ord-701")
					theirs.SetDataSchema("https://shop.example/schema")
					theirs.SetTime(occurred.Add(789).In(time.FixedZone("", -8*60*60)))
					for name, value := range map[string]any{
						"tenantid": "tn-a", "eventversion": 2, "aggregatesequence": 7, "closesstream": true,
						"appendedat": occurred, "traceparent": traceParent, "unknown": []byte{0xff},
					} {
						theirs.SetExtension(name, value)
					}
					if payload.data != "" {
						theirs.SetDataContentType(payload.contentType)
						theirs.DataEncoded, theirs.DataBase64 = []byte(payload.data), kind == "binary"
					}
					require.NoError(t, theirs.Validate())

					ours, err := envelope.CloudEvents{}.Decode(write(t, force(t.Context()), &theirs))
					require.NoError(t, err)
					require.NoError(t, ours.Validate(0))
					assert.Equal(t, envelope.Header{
						EventID: "evt-1", EventType: "com.example.order.accepted", EventVersion: 2, Source: "https://shop.example/orders",
						Topic: "orders", TenantID: "tn-a", AggregateID: "ord-701", AggregateSequence: 7, ClosesStream: true,
						OccurredAt: occurred, AppendedAt: occurred, TraceID: traceParent[3:35], TraceParent: traceParent,
						ContentType: payload.contentType,
					}, ours.Header)
					if kind == "loose JSON" && mode == "structured" { // the SDK compacts it
						assert.JSONEq(t, payload.data, string(ours.Data))
					} else {
						assert.Equal(t, payload.data, string(ours.Data))
					}
				})
			}
		}
	}
}
