package envelope_test

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/envelope"
)

func unmarshal[T any](text string) (T, error) {
	return envelope.JSON[T]{}.Unmarshal(envelope.Header{}, []byte(text))
}

// sealError is the error that an append of data would have.
func sealError[T any](t *testing.T, data T) error {
	t.Helper()
	_, err := envelope.Define[T]("orders", "Noted", 1).New(orderKey, data).Seal(t.Context(), "order-service", "")
	return err
}

func TestNullDataIsMalformedAsMissingDataIs(t *testing.T) {
	t.Parallel()
	event := decode(t, binary, structuredWith(t, string(plain().Data), "null"))
	assert.Equal(t, "null", string(event.Data), "the digest covers these bytes")
	_, err := orderAccepted.Decode(event)
	requireField(t, err, "data")

	type ping struct{}
	for _, text := range []string{"null", " null\r\n", bom + "null", "", "\n"} {
		_, asStruct := unmarshal[order](text)
		_, asPointer := unmarshal[*order](text)
		_, asSlice := unmarshal[[]order](text)
		_, asNumber := unmarshal[int](text)
		for _, err := range []error{asStruct, asPointer, asSlice, asNumber} {
			assert.ErrorContains(t, err, "is missing or null", "%q", text)
		}
		_, err := unmarshal[ping](text)
		assert.NoError(t, err, "%q", text)
	}
}

func TestAnAppendRefusesDataThatEncodesAsNull(t *testing.T) {
	t.Parallel()
	for _, err := range []error{
		sealError[*order](t, nil), sealError[[]order](t, nil), sealError[map[string]int](t, nil),
		sealError[any](t, nil), sealError(t, json.RawMessage(" null ")),
	} {
		requireField(t, err, "data")
		assert.ErrorContains(t, err, "would be null")
	}
	assert.NoError(t, sealError(t, []order{}))
	assert.NoError(t, sealError(t, struct{ Lines []order }{}))
}

func TestDataThatIsNotUnicodeIsMalformed(t *testing.T) {
	t.Parallel()
	for text, complaint := range map[string]string{
		"M\xfcller": "is not UTF-8", "cut \xf0\x9f": "is not UTF-8",
		`\ud83d`: "half of a surrogate pair", `\uDE00\ud83d`: "half of a surrogate pair", `\\\ud83d\u0041`: "half of a surrogate pair",
	} {
		_, err := orderAccepted.Decode(decode(t, binary, structuredWith(t, `"orderId":"ord-701"`, `"orderId":"`+text+`"`)))
		requireField(t, err, "data")
		assert.ErrorContains(t, err, complaint)
	}
	got, err := unmarshal[string](`"Müller \ud83d\uDE00 \\ud83d \ud7ff \ufffd"`)
	require.NoError(t, err)
	assert.Equal(t, "Müller 😀 \\ud83d \ud7ff \ufffd", got)
}

func TestAnAppendRefusesTextThatItWouldAlter(t *testing.T) {
	t.Parallel()
	const latin1 = "M\xfcller"
	for _, err := range []error{
		sealError(t, &invoice{OrderID: latin1}), sealError(t, invoice{Lines: []order{{OrderID: latin1}}}),
		sealError(t, map[string]int{latin1: 1}), sealError(t, []any{nil, latin1}), sealError(t, json.RawMessage(`"`+latin1+`"`)),
	} {
		requireField(t, err, "data")
		assert.ErrorContains(t, err, "not UTF-8")
	}
	assert.NoError(t, sealError(t, struct {
		Text    string
		Raw     json.RawMessage
		Bytes   []byte
		Skipped string `json:"-"`
	}{"\ufffd", json.RawMessage(`"\ufffd"`), []byte(latin1), latin1}))
}
