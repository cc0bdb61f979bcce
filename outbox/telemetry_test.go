package outbox_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/codes"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/outbox"
)

func TestPublishesJoinTheTraceOfTheAppend(t *testing.T) {
	f, spans := setUp(t), tracetest.NewSpanRecorder()
	provider := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))
	writer, err := outbox.NewWriter(outbox.WriterConfig{Source: "shop", Schema: f.schema, TracerProvider: provider})
	require.NoError(t, err)
	ctx, request := provider.Tracer("test").Start(t.Context(), "POST /orders")
	tx := f.begin()
	stored, err := writer.Append(ctx, tx, note("a", "a1"))
	require.NoError(t, errors.Join(err, tx.Commit(ctx)))

	relay := f.relay(outbox.RelayConfig{TracerProvider: provider})
	f.failing(errNoTopic, "a1")
	require.NoError(t, relay.Drain(t.Context()))
	f.heal()
	require.NoError(t, relay.Drain(t.Context()))

	ended := spans.Ended()
	create, sends := ended[0], ended[1:]
	assert.Equal(t, "create orders", create.Name())
	assert.Equal(t, request.SpanContext(), create.Parent())
	for _, send := range sends {
		assert.Equal(t, "send orders", send.Name())
		assert.Equal(t, create.SpanContext().WithRemote(true), send.Parent())
	}
	assert.Equal(t, codes.Error, sends[0].Status().Code)
	assert.Equal(t, codes.Unset, sends[len(sends)-1].Status().Code)
	assert.Contains(t, stored[0].TraceParent, create.SpanContext().SpanID().String())
	assert.Equal(t, stored[0].TraceParent, f.events("orders")[0].TraceParent)
}

func TestMetricsCountAndGaugesNeedNoRelay(t *testing.T) {
	f, reader := setUp(t), sdkmetric.NewManualReader()
	provider := sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))
	stop, err := outbox.Observe(f.pool, f.schema, provider)
	require.NoError(t, err)
	f.append(note("a", "a1"), note("a", "a2"), note("b", "dead"))
	f.failing(bus.ErrRejected, "dead")
	require.NoError(t, f.relay(outbox.RelayConfig{MeterProvider: provider}).Drain(t.Context()))
	f.append(note("a", "pending"))
	f.age("1 hour")

	read := func() map[string]float64 {
		var collected metricdata.ResourceMetrics
		require.NoError(t, reader.Collect(t.Context(), &collected))
		values := map[string]float64{}
		for _, m := range collected.ScopeMetrics[0].Metrics {
			name := strings.TrimPrefix(m.Name, "waybill.outbox.")
			switch data := m.Data.(type) {
			case metricdata.Sum[int64]:
				values[name] = float64(data.DataPoints[0].Value)
			case metricdata.Gauge[float64]:
				values[name] = data.DataPoints[0].Value
			case metricdata.Histogram[float64]:
				values[name] = float64(data.DataPoints[0].Count)
			}
		}
		return values
	}
	values := read()
	assert.GreaterOrEqual(t, values["backlog.age"], 3600.0)
	assert.Subset(t, values, map[string]float64{
		"published": 2, "publish.lag": 2, "publish.duration": 1, "publish.failures": 1, "quarantined": 1,
		"backlog": 1, "parked": 1, "holes": 0, "relay.live": 0,
	})
	require.NoError(t, stop())
	assert.NotContains(t, read(), "backlog")
}

func TestAMessageHasThePlainTraceHeadersInEveryFormat(t *testing.T) {
	const parent, state = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01", "vendor=a"
	traced := envelope.WithCause(t.Context(), envelope.Header{TraceParent: parent, TraceState: state})
	f := setUp(t)
	for i, codec := range []envelope.Codec{envelope.CloudEvents{}, envelope.CloudEvents{Structured: true}, envelope.Watermill{}} {
		tx := f.begin()
		_, err := f.writer.Append(traced, tx, note("a", fmt.Sprint("traced-", i)))
		require.NoError(t, errors.Join(err, tx.Commit(traced)))
		f.append(note("a", fmt.Sprint("untraced-", i)))
		require.NoError(t, f.relay(outbox.RelayConfig{Codec: codec}).Drain(t.Context()))

		messages := f.bus.Messages("orders")[2*i:]
		require.Len(t, messages, 2)
		assert.Subset(t, messages[0].Headers, map[string]string{"traceparent": parent, "tracestate": state})
		assert.NotContains(t, messages[1].Headers, "traceparent")
	}
}
