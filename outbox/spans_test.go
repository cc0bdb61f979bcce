package outbox

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestSpansAgreeWithASet(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(t *rapid.T) {
		const size = 40
		pending, gone := spans{{1, endless}}, map[int64]bool{0: true}
		for range rapid.IntRange(1, 4).Draw(t, "steps") {
			read := rapid.SliceOfDistinct(rapid.Int64Range(0, size-1), rapid.ID).Draw(t, "read")
			final := rapid.Int64Range(0, size/2).Draw(t, "final")
			slices.Sort(read)
			pending = pending.without(spansOf(read)).from(final)
			for position := range int64(size) {
				gone[position] = gone[position] || position < final || slices.Contains(read, position)
			}
		}
		var left []int64
		for position := range int64(size + 1) {
			if !gone[position] {
				left = append(left, position)
			}
		}
		want := spansOf(left)
		want[len(want)-1].to = endless
		require.Equal(t, want, pending)
	})
	require.Equal(t, "{[17,18),[40,)}", spans{{17, 18}, {40, endless}}.String())
}
