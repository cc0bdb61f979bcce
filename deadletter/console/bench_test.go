package console_test

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/internal/pgtest"
)

// BenchmarkPages renders pages over a million open letters.
func BenchmarkPages(b *testing.B) {
	s := newSite(b)
	s.Quarantine("tn-a", "ord-a")
	fill, err := os.ReadFile("testdata/million.sql")
	require.NoError(b, err)
	_, err = s.Pool.Exec(b.Context(), strings.ReplaceAll(string(fill), "waybill.", s.Schema+"."))
	require.NoError(b, err)
	pgtest.Exec(b, s.Pool, `VACUUM ANALYZE `+s.Schema+`.parked`)

	for _, page := range []struct{ name, target string }{
		{"overview", ""},
		{"overview of the largest tenant", "?tenantId=tn-0"},
		{"overview of a small tenant", "?tenantId=tn-7"},
		{"list", "letters"},
		{"list of one group", "letters?tenantId=tn-7&owner=consumer-1&cause=PERMANENT_FAILURE"},
		{"list that matches nothing", "letters?state=all&eventType=None"},
		{"search by aggregate", "letters?state=all&aggregateId=ord-5"},
		{"letter", "letter?id=" + pgtest.Value[string](b, s.Pool, `SELECT md5('0')::uuid::text`)},
	} {
		b.Run(page.name, func(b *testing.B) {
			for b.Loop() {
				require.NotContains(b, s.ok(s.get(operator, page.target)), "Cannot read")
			}
		})
	}
}
