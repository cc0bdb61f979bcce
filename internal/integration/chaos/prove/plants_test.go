package main

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestEveryPlantStillFitsTheLibrary(t *testing.T) {
	t.Parallel()
	for _, p := range plants {
		t.Run(p.name, func(t *testing.T) {
			t.Parallel()
			require.NoError(t, p.build(t.Context(), t.TempDir(), library+p.pkg))
		})
	}
}

func TestAPlantThatDoesNotFitFails(t *testing.T) {
	t.Parallel()
	renamed, broken := plants[0], plants[0]
	renamed.method, broken.source = "gone", "var _ = gone"
	require.ErrorContains(t, renamed.build(t.Context(), t.TempDir(), library+renamed.pkg), "no longer fits")
	require.ErrorContains(t, broken.build(t.Context(), t.TempDir(), library+broken.pkg), "no longer compiles")
}
