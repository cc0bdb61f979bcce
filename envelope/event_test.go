package envelope_test

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/parcelflow/waybill/envelope"
)

func TestTheDigestCoversIdentityAndDataAlone(t *testing.T) {
	t.Parallel()
	assert.Equal(t, plain().Digest(), full().Digest())

	seen := map[envelope.Digest]bool{plain().Digest(): true}
	for i, change := range []func(*envelope.Event){
		func(e *envelope.Event) { e.EventID += "x" },
		func(e *envelope.Event) { e.EventType += "x" },
		func(e *envelope.Event) { e.EventVersion++ },
		func(e *envelope.Event) { e.Source += "x" },
		func(e *envelope.Event) { e.Topic += "x" },
		func(e *envelope.Event) { e.TenantID += "x" },
		func(e *envelope.Event) { e.AggregateID = "x" + e.AggregateID },
		func(e *envelope.Event) { e.AggregateSequence++ },
		func(e *envelope.Event) { e.Data = append(e.Data, ' ') },
		func(e *envelope.Event) {
			e.ContentType, e.Data = "application/protobuf", append([]byte(bom), e.Data...)
		},
	} {
		event := plain()
		change(&event)
		assert.False(t, seen[event.Digest()], "change %d", i)
		seen[event.Digest()] = true
	}
}

func TestAMarkerKeepsThePlaceAndNoContent(t *testing.T) {
	t.Parallel()
	want := plain()
	want.EventType, want.EventVersion, want.ClosesStream = envelope.MarkerType, 1, true
	want.OccurredAt, want.ContentType, want.Data = want.AppendedAt, "", nil
	requireSame(t, want, full().Marker())
}

func TestTheJSONFormSurvivesIndenting(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(t *rapid.T) {
		event := validEvents().Draw(t, "event")
		text, err := json.MarshalIndent(event, "", rapid.SampledFrom([]string{"", "\t"}).Draw(t, "indent"))
		require.NoError(t, err)
		var got envelope.Event
		require.NoError(t, json.Unmarshal(text, &got))
		requireSame(t, event, got)
	})
}

func TestTypedAndEncodedEventsShareOneJSONForm(t *testing.T) {
	t.Parallel()
	typed, err := orderAccepted.Decode(full())
	require.NoError(t, err)
	want, err := json.Marshal(typed)
	require.NoError(t, err)
	got, err := json.Marshal(full())
	require.NoError(t, err)
	assert.JSONEq(t, string(want), string(got))
}
