package deadletter_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/lettertest"
	"github.com/parcelflow/waybill/internal/pgtest"
)

// troubled parks, oldest first: a failure with two behind it, a gap, another tenant's failure, and junk.
func troubled(t *testing.T) *lettertest.Service {
	s := lettertest.New(t)
	s.Quarantine("tn-a", "ord-701")
	s.Deliver(s.Event("tn-a", "ord-701", 2, order{}))
	s.Deliver(s.Event("tn-a", "ord-701", 3, order{}))
	s.Deliver(s.Event("tn-a", "ord-702", 2, order{}))
	s.Quarantine("tn-b", "ord-901")
	s.DeliverMessages(bus.Message{Topic: "junk", Body: []byte("junk")})
	return s
}

func TestListFilters(t *testing.T) {
	t.Parallel()
	s := troubled(t)
	gap := evidence(t, s, s.LetterID("ord-702.2")).ParkedAt
	for _, test := range []struct {
		filter deadletter.Filter
		want   []string
	}{
		{deadletter.Filter{Tenant: deadletter.AllTenants}, []string{"", "ord-901.1", "ord-702.2", "ord-701.3", "ord-701.2", "ord-701.1"}},
		{deadletter.Filter{Tenant: "tn-b", Owner: lettertest.Consumer}, []string{"ord-901.1"}},
		{deadletter.Filter{Owner: deadletter.RelayOwner}, nil},
		{deadletter.Filter{Source: "other"}, nil},
		{deadletter.Filter{EventType: "Other"}, nil},
		{deadletter.Filter{Topic: "junk"}, []string{""}},
		{deadletter.Filter{Source: "order-service", EventType: "OrderAccepted", Aggregate: "ord-702"}, []string{"ord-702.2"}},
		{deadletter.Filter{EventID: "ord-701.3"}, []string{"ord-701.3"}},
		{deadletter.Filter{Cause: "permanent_failure"}, []string{"ord-901.1", "ord-701.1"}},
		{deadletter.Filter{States: []deadletter.State{"Waiting"}}, []string{"ord-701.3", "ord-701.2"}},
		{deadletter.Filter{Tenant: "tn-a", Since: gap}, []string{"ord-702.2"}},
		{deadletter.Filter{Until: gap}, []string{"ord-701.3", "ord-701.2", "ord-701.1"}},
	} {
		listing := must(s.Registry.List(t.Context(), operator, test.filter, deadletter.Page{}))(t)
		assert.Equal(t, test.want, eventIDs(listing.Letters), test.filter.String())
	}
	for _, filter := range []deadletter.Filter{{Cause: "GAP"}, {States: []deadletter.State{"dead"}}, {Owner: "a\x00"}} {
		assert.ErrorIs(t, errorOf(s.Registry.List(t.Context(), operator, filter, deadletter.Page{})), deadletter.ErrInvalid)
	}
	for _, page := range []deadletter.Page{{Limit: -1}, {Limit: 1001}, {After: "x"}} {
		assert.ErrorIs(t, errorOf(s.Registry.List(t.Context(), operator, deadletter.Filter{}, page)), deadletter.ErrInvalid)
		assert.ErrorIs(t, errorOf(s.Registry.Trail(t.Context(), operator, "", page)), deadletter.ErrInvalid)
	}
}

func TestPagesCoverLettersOfOneInstantOnce(t *testing.T) {
	t.Parallel()
	s := troubled(t)
	pgtest.Exec(t, s.Pool, `UPDATE `+s.Schema+`.parked SET parked_at = now()`)
	var seen []string
	page := deadletter.Page{Limit: 2}
	for range 3 {
		listing := must(s.Registry.List(t.Context(), operator, deadletter.Filter{}, page))(t)
		seen, page.After = append(seen, eventIDs(listing.Letters)...), listing.Next
	}
	assert.Empty(t, page.After)
	assert.ElementsMatch(t, []string{"", "ord-901.1", "ord-702.2", "ord-701.3", "ord-701.2", "ord-701.1"}, seen)
}

func TestTrailPages(t *testing.T) {
	t.Parallel()
	s := lettertest.New(t)
	for _, actor := range []string{"one", "two", "three"} {
		require.Error(t, errorOf(s.Registry.Erase(t.Context(), by(actor), deadletter.Erasure{Tenant: "tn-a"})))
	}
	first := must(s.Registry.Trail(t.Context(), operator, "tn-a", deadletter.Page{Limit: 2}))(t)
	second := must(s.Registry.Trail(t.Context(), operator, "", deadletter.Page{After: first.Next}))(t)
	assert.Equal(t, []string{"three erase denied", "two erase denied", "one erase denied"}, story(append(first.Entries, second.Entries...)))
	assert.Empty(t, second.Next)
}

func TestEvidence(t *testing.T) {
	t.Parallel()
	s := troubled(t)
	event := s.Event("tn-a", "ord-701", 1, order{Problem: "no depot serves ord-701"})
	e := must(s.Registry.Evidence(t.Context(), alice, s.LetterID(event.EventID)))(t)
	assert.Equal(t, event.Stream(), e.Stream)
	assert.Equal(t, []string{lettertest.Consumer, "OrderAccepted", event.TraceID, event.Digest().String(), deadletter.PermanentFailure.Advice()},
		[]string{e.Owner, e.EventType, e.TraceID, e.Digest, e.Advice})
	assert.Equal(t, event.Data, e.Message.Body)
	assert.Equal(t, "tn-a", e.Message.Headers["ce_tenantid"])
	require.Len(t, e.History, 1)
	assert.Contains(t, e.History[0].Error, "no depot serves ord-701")
	assert.Equal(t, []string{"ord-701.2", "ord-701.3"}, eventIDs(e.Behind))
	assert.EqualValues(t, 2, e.BehindCount)
	assert.True(t, e.ClosedAt.IsZero())

	assert.Equal(t, []string{"ord-701.1", "ord-701.2"}, eventIDs(evidence(t, s, s.LetterID("ord-701.3")).Ahead))
	gap := evidence(t, s, s.LetterID("ord-702.2"))
	assert.Equal(t, []int64{1, 2}, []int64{gap.ExpectedSequence, gap.Sequence})
}

func TestSummary(t *testing.T) {
	t.Parallel()
	s := troubled(t)
	pgtest.Exec(t, s.Pool, `UPDATE `+s.Schema+`.parked SET parked_at = now() - interval '2 days' WHERE event_id = 'ord-901.1'`)
	failures := func(summary deadletter.Summary) (total int64) {
		require.Len(t, summary.Failures, 24)
		for _, hour := range summary.Failures {
			total += hour.Count
		}
		return total
	}

	all := must(s.Registry.Summary(t.Context(), operator, ""))(t)
	assert.Equal(t, []int64{4, 0, 2, 3}, []int64{all.Quarantined, all.Retrying, all.Waiting, failures(all)})
	assert.Len(t, all.Groups, 5)
	assert.Equal(t, evidence(t, s, s.LetterID("ord-901.1")).ParkedAt, all.OldestQuarantined)

	own := must(s.Registry.Summary(t.Context(), alice, "tn-a"))(t)
	group := func(state deadletter.State, cause deadletter.Cause, count int64, oldest string) deadletter.Group {
		return deadletter.Group{
			Owner: lettertest.Consumer, Tenant: "tn-a", State: state, Cause: cause, Count: count,
			Oldest: evidence(t, s, s.LetterID(oldest)).ParkedAt,
		}
	}
	assert.Equal(t, []deadletter.Group{
		group(deadletter.Quarantined, deadletter.PermanentFailure, 1, "ord-701.1"),
		group(deadletter.Quarantined, deadletter.SequenceGap, 1, "ord-702.2"),
		group(deadletter.Waiting, deadletter.Behind, 2, "ord-701.2"),
	}, own.Groups)
	assert.EqualValues(t, 2, failures(own))
	assert.Equal(t, own.At.Truncate(time.Hour), own.Failures[23].Hour)
}

func TestMissingTablesNameTheCure(t *testing.T) {
	t.Parallel()
	registry := must(deadletter.NewRegistry(pgtest.Pool(t), deadletter.Config{Schema: pgtest.Schema(t), Authorizer: lettertest.Authorize}))(t)
	assert.ErrorContains(t, errorOf(registry.Summary(t.Context(), operator, "")), "waybill migrate")
	assert.ErrorIs(t, errorOf(registry.Summary(t.Context(), operator, "")), deadletter.ErrNotMigrated)
}

func TestObserve(t *testing.T) {
	t.Parallel()
	s := troubled(t)
	pgtest.Exec(t, s.Pool, `UPDATE `+s.Schema+`.parked SET parked_at = now() - interval '2 days' WHERE event_id = 'ord-901.1'`)
	reader := sdkmetric.NewManualReader()
	stop := must(deadletter.Observe(s.Pool, s.Schema, sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))))(t)
	collect := func() (counts map[string]int64, oldest float64) {
		var collected metricdata.ResourceMetrics
		require.NoError(t, reader.Collect(t.Context(), &collected))
		counts = map[string]int64{}
		for _, scope := range collected.ScopeMetrics {
			for _, m := range scope.Metrics {
				switch gauge := m.Data.(type) {
				case metricdata.Gauge[int64]:
					for _, point := range gauge.DataPoints {
						cause, _ := point.Attributes.Value("waybill.cause")
						counts[strings.TrimSpace(m.Name+" "+cause.AsString())] = point.Value
					}
				case metricdata.Gauge[float64]:
					for _, point := range gauge.DataPoints {
						oldest = max(oldest, point.Value)
					}
				}
			}
		}
		return counts, oldest
	}

	counts, oldest := collect()
	assert.Equal(t, map[string]int64{
		"waybill.deadletter.quarantined":            4,
		"waybill.deadletter.open PERMANENT_FAILURE": 2,
		"waybill.deadletter.open SEQUENCE_GAP":      1,
		"waybill.deadletter.open MALFORMED":         1,
		"waybill.deadletter.open BEHIND":            2,
	}, counts)
	assert.InDelta(t, (48 * time.Hour).Seconds(), oldest, 600)

	pgtest.Exec(t, s.Pool, `DELETE FROM `+s.Schema+`.parked`)
	counts, _ = collect()
	assert.Equal(t, map[string]int64{"waybill.deadletter.quarantined": 0}, counts)
	require.NoError(t, stop())
	counts, _ = collect()
	assert.Empty(t, counts)
}

func TestEveryCauseHasAdvice(t *testing.T) {
	t.Parallel()
	var declared []deadletter.Cause
	ast.Inspect(must(parser.ParseFile(token.NewFileSet(), "../internal/letter/letter.go", nil, 0))(t), func(node ast.Node) bool {
		if spec, ok := node.(*ast.ValueSpec); ok {
			if name, ok := spec.Type.(*ast.Ident); ok && name.Name == "Cause" {
				declared = append(declared, deadletter.Cause(strings.Trim(spec.Values[0].(*ast.BasicLit).Value, `"`)))
			}
		}
		return true
	})
	slices.Sort(declared)
	assert.Equal(t, declared, deadletter.Causes())
	for _, cause := range declared {
		assert.NotEmpty(t, cause.Meaning(), cause)
		assert.NotEmpty(t, cause.Advice(), cause)
	}
}
