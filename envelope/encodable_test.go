package envelope_test

import (
	"math/big"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/envelope"
)

type (
	money struct{ cents int }
	tree  struct{ Children []tree }
	Price struct{ Amount money }
	Total struct{ Sum big.Int }
)

func marshal[T any](data T) func() ([]byte, error) {
	return func() ([]byte, error) { return envelope.JSON[T]{}.Marshal(envelope.Header{}, data) }
}

func TestJSONRefusesATypeWhoseContentWouldBeLost(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		marshal func() ([]byte, error)
		lost    string
	}{
		"the data":              {marshal(money{cents: 5}), "envelope_test.money"},
		"a field":               {marshal(Price{}), "envelope_test.money"},
		"a promoted field":      {marshal(struct{ Price }{}), "envelope_test.money"},
		"in a list still empty": {marshal([]*money{}), "envelope_test.money"},
		"all that is embedded":  {marshal(struct{ money }{}), "struct { envelope_test.money }"},
		"a map's value":         {marshal(map[string]big.Int{}), "big.Int"},
	} {
		for range 2 { // the second answer is remembered
			_, err := test.marshal()
			assert.ErrorContains(t, err, test.lost+" would be written as {}", name)
		}
	}
}

func TestJSONWritesWhatItCanReadBack(t *testing.T) {
	t.Parallel()
	type guarded struct {
		sync.Mutex
		Price  `json:"-"`
		Cache  money `json:"-"`
		hidden money
		N      int
	}
	five := Total{Sum: *big.NewInt(5)}
	for want, encode := range map[string]func() ([]byte, error){
		`{}`:                     marshal(struct{}{}),
		`{"Children":null}`:      marshal(tree{}),
		`{"N":1}`:                marshal(&guarded{N: 1, hidden: money{}}),
		`{"Sum":5}`:              marshal(five), // big.Int's MarshalJSON has a pointer receiver
		`{"a":{"Sum":5}}`:        marshal(map[string]struct{ *Total }{"a": {&five}}),
		`"0001-01-01T00:00:00Z"`: marshal(time.Time{}),
	} {
		got, err := encode()
		require.NoError(t, err, want)
		assert.Equal(t, want, string(got))
	}
}
