package store

import (
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/parcelflow/waybill/inbox/internal/schedule"
)

// A search finds stored work for one tenant and lane, and leases its streams.

// KindKey is how searches tell kinds of event apart. No name has a line feed.
func KindKey(topic, eventType string, version int) string {
	return fmt.Sprintf("%s\n%s\n%d", topic, eventType, version)
}

// inLane is the condition that a row's kind is among $8 if $9, and otherwise that it is not.
const inLane = `(cardinality($8::text[]) > 0 AND concat_ws(chr(10), topic, event_type, event_version) = ANY ($8::text[])) = $9::bool`

// searchArgs are those of both searches, of which the seventh is each one's own.
func (s *Store) searchArgs(want schedule.Want, seventh any) []any {
	kinds := append([]string{}, slices.Concat(s.config.LaneKinds...)...)
	if want.Lane > 0 {
		kinds = s.config.LaneKinds[want.Lane]
	}
	return []any{s.config.Consumer, s.holder, leaseTime, want.Tenant, uuids(want.Skip), want.Limit, seventh, kinds, want.Lane > 0}
}

// searchRows is the most that one search looks at, since other replicas wait meanwhile.
const searchRows = "5000"

// Where there are several lanes, a stream belongs to that of its first row. A topic
// that only other builds of the consumer read is left to them, for as long as a deploy may take.
var searchSQL = `
	WITH theirs AS (
		SELECT unnest(topics || ARRAY(SELECT jsonb_object_keys(topics_added))) FROM waybill.consumers WHERE name = $1::text
		EXCEPT SELECT unnest($10::text[])
	), seen AS MATERIALIZED (
		SELECT stream, turn, stored_at, topic, event_type, event_version FROM waybill.backlog
		WHERE consumer = $1::text AND tenant_id = $4::text AND stored_at >= $7::timestamptz
		ORDER BY stored_at LIMIT ` + searchRows + `
	), found AS MATERIALIZED (
		SELECT stream, stored_at FROM seen b
		WHERE CASE WHEN ` + inLane + ` AND stream NOT IN (SELECT unnest($5::uuid[]))
			AND (topic NOT IN (TABLE theirs) OR stored_at < now() - interval '1 hour')
		THEN ` + isFree("b.stream") + `
			AND (cardinality($8::text[]) = 0 OR turn = (SELECT min(turn) FROM waybill.backlog WHERE stream = b.stream)) END
		LIMIT $6::int8
	), leased AS (` + takeLeases(`SELECT stream FROM found`) + `
	), reached AS (
		SELECT max(stored_at) AS at, true AS more FROM found HAVING count(*) = $6::int8
		UNION ALL SELECT max(stored_at), count(*) = ` + searchRows + ` FROM seen
		LIMIT 1
	)
	SELECT ARRAY(SELECT DISTINCT stream FROM found), greatest(at, $7::timestamptz + interval '1 us'), more,
		clock_timestamp() - statement_timestamp()
	FROM reached`

func (s *Store) queueSearch(batch *pgx.Batch, want schedule.Want, into *[]schedule.Found) {
	batch.Queue(s.sql(searchSQL), append(s.searchArgs(want, want.From), s.config.Topics)...).QueryRow(func(row pgx.Row) error {
		var found schedule.Found
		var streams []pgtype.UUID
		err := row.Scan(&streams, &found.To, &found.More, &found.Took)
		found.Streams = column(streams, func(id pgtype.UUID) schedule.Key { return id.Bytes })
		*into = append(*into, found)
		return err
	})
}

// These are spelled as in the index parked_due_tenants. A bare due_at would let a
// plan that was made on an empty table use parked_due, and read every tenant's rows.
const (
	isRetry = `(state = 'retrying' AND request IS NULL)::int4`
	dueAt   = `coalesce(due_at, 'infinity')`
)

// scheduledRows is the FROM clause of consumer $1's rows that have a due time: its retries, or the others.
func scheduledRows(retries string) string {
	return `waybill.parked d WHERE owner = $1::text AND ` + isRetry + ` = ` + retries + ` AND ` + dueAt + ` < 'infinity'`
}

var searchDueSQL = `
	WITH found AS MATERIALIZED (
		SELECT id, coalesce(line, id) AS stream FROM ` + scheduledRows("$7::bool::int4") + `
			AND tenant_id = $4::text AND ` + dueAt + ` <= now()
			AND CASE WHEN ` + inLane + ` AND coalesce(line, id) NOT IN (SELECT unnest($5::uuid[]))
				THEN ` + isDue + ` AND ` + isFree("coalesce(d.line, d.id)") + ` END
		ORDER BY ` + dueAt + ` LIMIT $6::int8
	), leased AS (` + takeLeases(`SELECT stream FROM found`) + `)
	SELECT ARRAY(SELECT id FROM found), (
		SELECT due_at - now() FROM ` + scheduledRows("$7::bool::int4") + ` AND tenant_id = $4::text AND ` + dueAt + ` > now()
		ORDER BY ` + dueAt + ` LIMIT 1)`

func (s *Store) queueSearchDue(batch *pgx.Batch, want schedule.Want, into *[]pgtype.UUID, dueIn map[string]time.Duration) {
	batch.Queue(s.sql(searchDueSQL), s.searchArgs(want, want.Retries)...).QueryRow(func(row pgx.Row) error {
		var ids []pgtype.UUID
		var next *time.Duration
		err := row.Scan(&ids, &next)
		if *into = append(*into, ids...); next != nil && want.Retries {
			dueIn[want.Tenant] = *next
		}
		return err
	})
}
