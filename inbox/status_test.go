package inbox_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/parcelflow/waybill/inbox"
)

func (w *world) fillBacklog(consumer, tenant string, rows int, age time.Duration) {
	w.t.Helper()
	w.exec(`
		INSERT INTO $.backlog (stream, turn, id, stored_at, size, event_version, closes_stream,
			consumer, tenant_id, source, topic, aggregate_id, event_id, event_type, digest)
		SELECT gen_random_uuid(), 1, gen_random_uuid(), now() - $4::interval, 1, 1, false, $1::text, $2::text, 's', 't', n, n, '', ''
		FROM generate_series(1, $3::int4) AS n`, consumer, tenant, rows, age)
}

func (w *world) statusFor(tenant string) inbox.Status {
	w.t.Helper()
	statuses, err := w.admin.Status(w.ctx, operator.Actor, tenant)
	require.NoError(w.t, err)
	return statuses[0]
}

func TestStatusAndGaugesShowTheBacklogAndTheCalls(t *testing.T) {
	w := newWorld(t)
	w.drain(w.consumer(inbox.Config{}))
	w.fillBacklog("fulfillment", "!first", 1, time.Minute)
	w.fillBacklog("fulfillment", "tn-a", 3, time.Minute)
	w.fillBacklog("fulfillment", "tn-c", 2, time.Hour)
	w.fillBacklog("another", "tn-a", 7, 2*time.Hour)
	// A run that has expired is what a crash left.
	w.exec(`INSERT INTO $.runs SELECT stream, id, id, now() + interval '1 hour' * (aggregate_id::int - 1.5), 1, consumer, tenant_id FROM $.backlog`)

	for tenant, want := range map[string][3]int{"": {6, 60, 3}, "tn-a": {3, 1, 2}, "tn-b": {}, "tn-c": {2, 60, 1}} {
		s := w.statusFor(tenant)
		assert.Equal(t, want, [3]int{int(s.Backlog), int(s.BacklogAge.Minutes()), s.Calls}, "backlog, minutes and calls of %q", tenant)
	}

	reader := sdkmetric.NewManualReader()
	stop, err := inbox.Observe(w.pool, w.schema, sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader)))
	require.NoError(t, err)
	var collected metricdata.ResourceMetrics
	require.NoError(t, reader.Collect(w.ctx, &collected))
	require.NoError(t, stop())
	gauges := map[string]float64{}
	for _, m := range collected.ScopeMetrics[0].Metrics {
		switch gauge := m.Data.(type) {
		case metricdata.Gauge[int64]:
			gauges[m.Name] = float64(gauge.DataPoints[0].Value)
		case metricdata.Gauge[float64]:
			gauges[m.Name] = gauge.DataPoints[0].Value
		}
	}
	assert.EqualValues(t, 6, gauges["waybill.inbox.backlog"])
	assert.EqualValues(t, 3, gauges["waybill.inbox.calls"])
	assert.InDelta(t, 3600, gauges["waybill.inbox.backlog.age"], 60)
}

func TestStatusStopsCountingAHugeBacklogAndStillFindsTheOldest(t *testing.T) {
	w := newWorld(t)
	w.drain(w.consumer(inbox.Config{}))
	w.fillBacklog("fulfillment", "tn-a", 100_001, 0)
	w.fillBacklog("fulfillment", "tn-b", 1, time.Hour)
	all, small := w.statusFor(""), w.statusFor("tn-b")
	assert.EqualValues(t, 100_000, all.Backlog)
	assert.True(t, all.Approximate)
	assert.GreaterOrEqual(t, all.BacklogAge, time.Hour)
	assert.EqualValues(t, 1, small.Backlog)
	assert.False(t, small.Approximate)
}
