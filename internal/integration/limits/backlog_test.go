//go:build linux

package limits_test

import (
	"flag"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/devserver/devkafka"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

const maxResidentBytes = 100_000_000

var full = flag.Bool("full", false, "use the full sizes, such as five million events for the backlog")

func sized(small, large int) int {
	if *full {
		return large
	}
	return small
}

// site is a database with an outbox and an inbox, and a broker between them.
type site struct {
	t      *testing.T
	pool   *pgxpool.Pool
	broker *kfake.Cluster
	job    job
}

func newSite(t *testing.T) *site {
	t.Parallel()
	broker, err := devkafka.Start(devkafka.Config{Topics: []string{noted.Topic()}, Partitions: 12}, kfake.NumBrokers(3))
	require.NoError(t, err)
	t.Cleanup(broker.Close)
	dsn := pgtest.Database(t)
	s := &site{t: t, pool: pgtest.Connect(t, dsn), broker: broker, job: job{DSN: dsn, Brokers: broker.ListenAddrs()}}
	require.NoError(t, outbox.Migrate(t.Context(), s.pool, outbox.DefaultSchema))
	require.NoError(t, inbox.Migrate(t.Context(), s.pool, inbox.DefaultSchema))
	pgtest.Exec(t, s.pool, `CREATE TABLE effects (event_id text, bytes int)`)
	return s
}

// fill adds events that take turns among new streams, or continue the stuck one.
func (s *site) fill(name string, events, streams, dataBytes int) {
	s.t.Helper()
	s.fillTopic(noted.Topic(), name, events, streams, dataBytes)
}

func (s *site) fillTopic(topic, name string, events, streams, dataBytes int) {
	s.t.Helper()
	_, err := s.pool.Exec(s.t.Context(), `
		INSERT INTO waybill.events (sequence, occurred_at, stream, event_version, closes_stream, event_id, event_type, source, topic,
			tenant_id, aggregate_id, content_type, trace_id, trace_parent, trace_state, correlation_id, causation_id, metadata, data)
		SELECT before + n / $3::int + 1, now(), md5(aggregate)::uuid, 1, false, $1::text || '-' || lpad((before + n)::text, 9, '0'),
			'Noted', 'shop', $5::text, 'tn-a', aggregate, 'application/json', '', '', '', '', '', '', $4::bytea
		FROM (SELECT coalesce(max(sequence), 0) AS before FROM waybill.events WHERE stream = md5($1::text)::uuid) AS so_far,
			generate_series(0, $2::int - 1) AS n,
			LATERAL (SELECT CASE WHEN $3::int = 1 THEN $1::text ELSE $1::text || '-' || n % $3::int END AS aggregate) AS named`,
		name, events, streams, []byte(`"`+strings.Repeat("x", dataBytes-2)+`"`), topic)
	require.NoError(s.t, err)
}

func (s *site) count(from string) int {
	s.t.Helper()
	var n int
	require.NoError(s.t, s.pool.QueryRow(s.t.Context(), `SELECT count(*) FROM `+from).Scan(&n))
	return n
}

// rowsRead waits for other sessions to end, which is when they have surely reported.
func (s *site) rowsRead() int {
	s.pool.Reset()
	pgtest.Eventually(s.t, func() bool {
		return s.count(`pg_stat_activity WHERE datname = current_database() AND backend_type = 'client backend'`) == 1
	})
	return pgtest.Value[int](s.t, s.pool, `
		SELECT sum(seq_tup_read + coalesce((SELECT sum(idx_tup_read) FROM pg_stat_user_indexes i WHERE i.relid = t.relid), 0))::int8
		FROM pg_stat_user_tables t`)
}

// measure runs a job within the memory limit, and returns how many rows it read. Unlike its time, that does not
// depend on what else the machine is doing.
func (s *site) measure(what string, events int, j job) int {
	s.t.Helper()
	before := s.rowsRead()
	used := j.run(s.t)
	rows := s.rowsRead() - before
	s.t.Logf("%s: %d events in %s, %.1f rows read per event, peak %d MB",
		what, events, used.Took.Round(time.Millisecond), float64(rows)/float64(events), used.PeakBytes/1e6)
	if !raceDetector { // whose shadow memory would count
		assert.Less(s.t, used.PeakBytes, int64(maxResidentBytes), what)
	}
	return rows
}

func (s *site) relay(what string, events int) int { return s.measure("relay, "+what, events, s.job) }

func (s *site) consume(what string, events int) int {
	j := s.job
	j.Consumer, j.Acknowledge = true, int64(events)
	return s.measure("consumer, "+what, events, j)
}

func TestBacklogDrainsInBoundedMemory(t *testing.T) {
	s, events := newSite(t), sized(50_000, 5_000_000)
	s.fill("order", events, events/50, 100)
	s.relay("backlog", events)
	s.consume("backlog", events)
	assert.Equal(t, events, s.count(`effects`))
}

func TestBacklogOfLargeEventsDrainsInBoundedMemory(t *testing.T) {
	s, events := newSite(t), sized(150, 1_000)
	s.fill("order", events, events/5, 900_000)
	s.relay("large events", events)
	s.consume("large events", events)
	assert.Equal(t, events, s.count(`effects`))
}

// setAside has a consumer with slow handlers take all events off the broker, and then has a quick one apply them.
func (s *site) setAside(what string, events, dataBytes int, j job) {
	s.t.Helper()
	s.job.run(s.t)
	j.Consumer, j.Acknowledge = true, int64(events)
	s.measure("consumer, setting aside "+what, events, j)
	left := events - s.count(`effects`)
	require.Greater(s.t, left, events/2, "the broker's events should have been set aside")
	j.Acknowledge, j.Stall = 0, 0
	s.measure("consumer, applying "+what, left, j)
	assert.Equal(s.t, events, s.count(`effects`))
	assert.Equal(s.t, events, s.count(fmt.Sprintf(`(SELECT DISTINCT event_id FROM effects WHERE bytes = %d) AS whole`, dataBytes-2)))
}

func TestBurstIsSetAsideInBoundedMemory(t *testing.T) {
	t.Parallel()
	for _, dataBytes := range []int{100, 2_000} {
		what := fmt.Sprintf("a burst of %d bytes each", dataBytes)
		t.Run(what, func(t *testing.T) {
			s, events := newSite(t), sized(30_000, 200_000)
			s.fill("order", events, events/5, dataBytes)
			j := s.job
			j.Stall = 20 * time.Millisecond
			s.setAside(what, events, dataBytes, j)
		})
	}
}

func TestLargeEventsWaitBehindHangingHandlersInBoundedMemory(t *testing.T) {
	t.Parallel()
	const events, dataBytes = 130, 900_000
	for name, c := range map[string]struct {
		streams int
		outside bool
	}{
		"one stream":                      {streams: 1},
		"an outside call for each stream": {streams: events, outside: true},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			s.fill("order", events, c.streams, dataBytes)
			j := s.job
			j.Stall, j.Outside = time.Hour, c.outside
			s.setAside("large events", events, dataBytes, j)
		})
	}
}

// passStuckStream has one process deal with other streams, then one park a stream's events, then one deal with other
// streams again while the stuck one still grows.
func (s *site) passStuckStream(firstBytes int, pass func(what string, events int) int) (live int) {
	live, behind := sized(2_000, 50_000), sized(10_000, 1_000_000)
	s.fill("before", live, live/10, 100)
	before := pass("other streams before", live)

	s.fill(stuck, 1, 1, firstBytes)
	s.fill(stuck, behind, 1, 100)
	pass("parking", 1+behind)

	s.fill(stuck, 10, 1, 100)
	s.fill("after", live, live/10, 100)
	after := pass("other streams after", 10+live)
	assert.Less(s.t, after, 2*before+behind/2, "other streams must not pay for the parked events")
	assert.Equal(s.t, 1, s.count(`waybill.parked WHERE state = 'quarantined'`))
	assert.Equal(s.t, behind+10, s.count(`waybill.parked WHERE state <> 'quarantined' AND closed_at IS NULL`))
	return 2 * live
}

func TestStreamStuckInTheRelayCostsOthersNothing(t *testing.T) {
	s := newSite(t)
	live := s.passStuckStream(2_000_000, s.relay) // too large for the broker
	assert.Equal(t, live, s.count(`waybill.publications, unnest(offsets)`))
}

func TestStreamStuckInAConsumerCostsOthersNothing(t *testing.T) {
	s := newSite(t)
	live := s.passStuckStream(100, func(what string, events int) int {
		s.job.run(t)
		return s.consume(what, events)
	})
	assert.Equal(t, live, s.count(`effects`))
}

func TestF46_MissingTopicCostsOthersNothingAndThenDrainsInOrder(t *testing.T) {
	const otherTopic = "bills"
	s, live, waiting := newSite(t), sized(2_000, 50_000), sized(10_000, 100_000)
	require.NoError(t, s.broker.DeleteTopic(noted.Topic()))
	require.NoError(t, s.broker.CreateTopic(otherTopic, 12, nil))
	s.fillTopic(otherTopic, "before", live, live/10, 100)
	before := s.relay("other topic before", live)

	s.fill("order", waiting, waiting/50, 100)
	s.relay("parking", waiting)
	require.Equal(t, waiting, s.count(`waybill.parked WHERE closed_at IS NULL AND state <> 'quarantined'`))

	s.fillTopic(otherTopic, "after", live, live/10, 100)
	after := s.relay("other topic after", live)
	assert.Less(t, after, 2*before+waiting/2, "other topics must not pay for the parked events")
	assert.Equal(t, 2*live, s.count(`waybill.publications, unnest(offsets)`))

	require.NoError(t, s.broker.CreateTopic(noted.Topic(), 12, nil))
	s.job.Unpark = true
	s.relay("unparking", waiting)
	s.consume("unparked events", waiting)
	assert.Equal(t, waiting, s.count(`effects`))
	assert.Zero(t, s.count(`waybill.parked WHERE owner <> 'relay'`), "the consumer parks what comes out of order")
}
