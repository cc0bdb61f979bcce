package envelope_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"uuid"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/propagation"

	"github.com/parcelflow/waybill/envelope"
)

type order struct {
	OrderID string `json:"orderId"`
	Cents   int    `json:"cents"`
}

var (
	orderAccepted = envelope.Define[order]("orders", "OrderAccepted", 2)
	orderKey      = envelope.Key{Tenant: "tn-a", Aggregate: "ord-701"}
)

func seal(t *testing.T, ctx context.Context, draft envelope.Draft) envelope.Event {
	t.Helper()
	event, err := draft.Seal(ctx, "order-service", "tn-default")
	require.NoError(t, err)
	require.NoError(t, event.Validate(0))
	return event
}

func TestSealFillsInDefaults(t *testing.T) {
	t.Parallel()
	draft := orderAccepted.New(envelope.Key{Aggregate: "ord-701"}, order{OrderID: "ord-701", Cents: 1250})
	draft.Metadata = map[string]string{"a": "before"}
	event := seal(t, t.Context(), draft)
	draft.Metadata["a"] = "after"

	assert.EqualValues(t, 7, uuid.MustParse(event.EventID)[6]>>4, "the version")
	assert.False(t, event.OccurredAt.IsZero())
	assert.Equal(t, envelope.Stream{Source: "order-service", Topic: "orders", Tenant: "tn-default", Aggregate: "ord-701"}, event.Stream())
	assert.Equal(t, plain().Data, event.Data)
	assert.Equal(t, "before", event.Metadata["a"])
}

func TestCloseStreamIsAClosingMarker(t *testing.T) {
	t.Parallel()
	event := seal(t, t.Context(), envelope.CloseStream("orders", orderKey))
	assert.Equal(t, envelope.MarkerType, event.EventType)
	assert.Equal(t, plain().Stream(), event.Stream())
	assert.True(t, event.ClosesStream)
}

func TestSealRefusesWhatCannotWork(t *testing.T) {
	t.Parallel()
	expecting, closing := orderAccepted.New(orderKey, order{}), envelope.CloseStream("orders", orderKey)
	expecting.Unsequenced, expecting.ExpectedSequence, closing.Unsequenced = true, 1, true
	for field, drafts := range map[string][]envelope.Draft{
		"aggregateSequence": {expecting, closing},
		"data":              {envelope.Define[func()]("orders", "Call", 1).New(orderKey, func() {})},
		"eventType": {
			{},
			envelope.Definition[order]{}.New(orderKey, order{}),
			envelope.Define[order]("orders", envelope.MarkerType, 1).New(orderKey, order{}),
		},
	} {
		for _, draft := range drafts {
			_, err := draft.Seal(t.Context(), "order-service", "")
			requireField(t, err, field)
		}
	}
}

func TestAChainSharesCorrelationAndTrace(t *testing.T) {
	t.Parallel()
	draft := orderAccepted.New(orderKey, order{})
	traced := propagation.TraceContext{}.Extract(t.Context(), propagation.MapCarrier{"traceparent": traceParent, "tracestate": "a=b"})
	first := seal(t, traced, draft)
	second := seal(t, envelope.WithCause(t.Context(), first.Header), draft)
	third := seal(t, envelope.WithCause(t.Context(), second.Header), draft)

	assert.Equal(t, []string{first.EventID, second.EventID}, []string{third.CorrelationID, third.CausationID})
	assert.Equal(t, []string{traceID, traceParent, "a=b"}, []string{third.TraceID, third.TraceParent, third.TraceState})

	draft.CorrelationID, draft.CausationID, draft.TraceID = "own-1", "own-2", "own-3"
	own := seal(t, envelope.WithCause(t.Context(), first.Header), draft)
	assert.Equal(t, []string{"own-1", "own-2", "own-3"}, []string{own.CorrelationID, own.CausationID, own.TraceID})
}

func TestACallersHugeTraceStateFailsNoAppend(t *testing.T) {
	t.Parallel()
	var members []string
	for i := range 32 {
		members = append(members, fmt.Sprintf("vendor%d=%s", i, strings.Repeat("v", 256)))
	}
	ctx := propagation.TraceContext{}.Extract(t.Context(), propagation.MapCarrier{"traceparent": traceParent, "tracestate": strings.Join(members, ",")})
	assert.Equal(t, traceParent, seal(t, ctx, orderAccepted.New(orderKey, order{})).TraceParent)
}

func TestValidationRunsAtBothEnds(t *testing.T) {
	t.Parallel()
	errRefused := errors.New("refused")
	strict := orderAccepted.WithValidation(func(order) error { return errRefused })
	_, err := strict.New(orderKey, order{}).Seal(t.Context(), "order-service", "")
	assert.ErrorIs(t, err, errRefused)
	_, err = strict.Decode(plain())
	assert.ErrorIs(t, err, errRefused)
	requireField(t, err, "data")
}

func TestDecodeTakesOnlyItsOwnTypeAndShape(t *testing.T) {
	t.Parallel()
	_, err := envelope.Define[order]("orders", "OrderAccepted", 1).Decode(plain())
	requireField(t, err, "eventType")

	event := plain()
	for _, data := range []string{`{"cents":"many"}`, ``} {
		event.Data = []byte(data)
		_, err = orderAccepted.Decode(event)
		requireField(t, err, "data")
	}
	_, err = envelope.Define[struct{}]("orders", "OrderAccepted", 2).Decode(event)
	assert.NoError(t, err, "an event with no data")
}
