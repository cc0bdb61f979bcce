package bus_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/parcelflow/waybill/bus"
)

func TestARepeatedHeaderKeepsItsFirstTwoValuesThatDiffer(t *testing.T) {
	t.Parallel()
	for want, values := range map[string][]string{
		"a":                             {"", "a", "a", ""},
		"a" + bus.HeaderSeparator + "b": {"a", "a", "b", "a", "c"},
	} {
		var kept string
		for _, value := range values {
			kept = bus.JoinHeader(kept, value)
		}
		assert.Equal(t, want, kept)
	}
}
