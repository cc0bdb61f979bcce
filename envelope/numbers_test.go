package envelope_test

import (
	"encoding/json"
	"log/slog"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/envelope"
)

type invoice struct {
	order
	Lines  []order
	Rates  map[string]*float64
	Pair   [2]uint8
	Quoted int `json:",string"`
	Level  slog.Level
	Raw    json.RawMessage
	Parent *invoice
}

const invoiceWithStrings = ` {"orderId":"42", "CENTS":"9007199254740993", "lines":[{"cents":"-1"}, {"cents":2.0}], "rates":{"eur":"1.5e0"},
	"pair":["1" , "2.0"], "quoted":"3", "level":"WARN", "raw":{ "b":"1","a":"2" }, "parent":{"lines":[ ],"cents":"4"}, "other":"5"} `

func TestANumberInTheDataMayBeAString(t *testing.T) {
	t.Parallel()
	data := []byte(invoiceWithStrings)
	got, err := envelope.JSON[invoice]{}.Unmarshal(envelope.Header{}, data)
	require.NoError(t, err)
	assert.Equal(t, invoice{
		order: order{OrderID: "42", Cents: 9007199254740993}, Lines: []order{{Cents: -1}, {Cents: 2}},
		Rates: map[string]*float64{"eur": new(1.5)}, Pair: [2]uint8{1, 2}, Quoted: 3, Level: slog.LevelWarn,
		Raw: json.RawMessage(`{ "b":"1","a":"2" }`), Parent: &invoice{order: order{Cents: 4}, Lines: []order{}},
	}, got)
	assert.Equal(t, []byte(invoiceWithStrings), data, "the bytes must not change") //nolint:testifylint // JSONEq would overlook a change
}

func TestAStringThatIsNoNumberIsNamed(t *testing.T) {
	t.Parallel()
	for _, text := range []string{``, `null`, `1,250`, `12.5`, `0x10`, `007`, `true`, `1,\"orderId\":\"x`} {
		_, err := envelope.JSON[order]{}.Unmarshal(envelope.Header{}, []byte(`{"cents":"`+text+`"}`))
		assert.ErrorContains(t, err, "cents", text)
	}
}

// FuzzJSONData requires that tidying numbers spoils no JSON, and changes no text.
func FuzzJSONData(f *testing.F) {
	f.Add([]byte(invoiceWithStrings))
	f.Fuzz(func(t *testing.T, data []byte) {
		var strict invoice
		_ = json.Unmarshal(data, &strict) // it fills what it can
		got, err := envelope.JSON[invoice]{}.Unmarshal(envelope.Header{}, data)
		if json.Valid(data) {
			require.NotErrorAs(t, err, new(*json.SyntaxError))
			require.Equal(t, []any{strict.OrderID, strict.Quoted, strict.Raw}, []any{got.OrderID, got.Quoted, got.Raw})
		}
	})
}
