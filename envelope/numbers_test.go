package envelope_test

import (
	"encoding/json"
	"errors"
	"log/slog"
	"math/big"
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
		OrderID: "42", Cents: 9007199254740993, Lines: []order{{Cents: -1}, {Cents: 2}},
		Rates: map[string]*float64{"eur": new(1.5)}, Pair: [2]uint8{1, 2}, Quoted: 3, Level: slog.LevelWarn,
		Raw: json.RawMessage(`{ "b":"1","a":"2" }`), Parent: &invoice{Cents: 4, Lines: []order{}},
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

func TestEverySpellingOfAWholeNumberIsRead(t *testing.T) {
	t.Parallel()
	type amounts struct {
		Int    int
		Each   []uint16
		Big    *big.Int
		Quoted *int64 `json:",string"`
	}
	for _, number := range []string{"1250", "1250.0", "1250.00", "1250.000", "1.25e3", "1.25E+003", "125e1", "125000e-2"} {
		for _, text := range []string{number, `"` + number + `"`} {
			got, err := unmarshal[amounts](`{"int":` + text + `,"each":[` + text + `, 1e4, -0.0],"big":` + text + `,"quoted":` + text + `}`)
			require.NoError(t, err, text)
			assert.Equal(t, amounts{1250, []uint16{1250, 10_000, 0}, big.NewInt(1250), new(int64(1250))}, got, text)
			assert.EqualValues(t, 1250, decode(t, binary, structuredWith(t, `"7"`, text)).AggregateSequence, text)
		}
		assert.Equal(t, 1250, decode(t, binary, binaryWith(t, "ce_eventversion", number)).EventVersion, number)
	}
}

func TestANumberIsNeverRoundedOrWrapped(t *testing.T) {
	t.Parallel()
	exact, err := unmarshal[int64](`9007199254740993.00`)
	require.NoError(t, err)
	assert.Equal(t, int64(9007199254740993), exact)

	for _, text := range []string{"1250.01", "1.0000000000000000001", "125e-1", "9223372036854775808.0", "1e19", "1e999999999"} {
		_, err := unmarshal[order](`{"cents":` + text + `}`)
		assert.ErrorContains(t, err, "cents", text)
		_, err = binary.Decode(binaryWith(t, "ce_aggregatesequence", text))
		requireField(t, err, "aggregatesequence")
	}
}

func TestTextThatMayGroupThousandsIsNotGuessedAt(t *testing.T) {
	t.Parallel()
	_, err := unmarshal[order](`{"cents":"7.000"}`)
	assert.ErrorContains(t, err, "cents")

	got, err := unmarshal[order](`{"cents":7.000}`)
	require.NoError(t, err)
	assert.Equal(t, 7, got.Cents)
	requireSame(t, plain(), decode(t, binary, structuredWith(t, `"7"`, `7.000`)))
}

// FuzzJSONData requires that respelling spoils no JSON, and changes no text.
func FuzzJSONData(f *testing.F) {
	f.Add([]byte(invoiceWithStrings))
	f.Fuzz(func(t *testing.T, data []byte) {
		var strict invoice
		strictErr := json.Unmarshal(data, &strict) // it fills what it can
		got, err := envelope.JSON[invoice]{}.Unmarshal(envelope.Header{}, data)
		if json.Valid(data) {
			require.NotErrorAs(t, err, new(*json.SyntaxError))
		}
		if _, readToTheEnd := errors.AsType[*json.UnmarshalTypeError](strictErr); err == nil && (strictErr == nil || readToTheEnd) {
			require.Equal(t, []any{strict.OrderID, strict.Raw}, []any{got.OrderID, got.Raw})
		}
	})
}
