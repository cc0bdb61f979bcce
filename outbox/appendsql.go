package outbox

import (
	"fmt"
	"slices"
	"strings"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/schema"
)

// countSQL bumps the counters. Only then does insertSQL insert the events, which
// draw their positions. So within a stream, position order is sequence order.
// A closed stream's counter comes back as 0, which insertSQL refuses.
const countSQL = `
	WITH counted AS (
		INSERT INTO waybill.streams AS s (stream, last_sequence, closed, source, topic, tenant_id, aggregate_id)
		SELECT stream, added, closed, $1::text, topic, tenant_id, aggregate_id
		FROM {counters} WHERE added > 0
		ON CONFLICT (stream) DO UPDATE SET closed = excluded.closed,
			last_sequence = CASE WHEN s.closed THEN 0 ELSE s.last_sequence + excluded.last_sequence END
		RETURNING last_sequence
	)`

// A repeated ID is refused before a wrong sequence, so that the retry of an
// append that did commit is told just that.
const insertSQL = `
	INSERT INTO waybill.events (sequence, occurred_at, stream, event_version, closes_stream, event_id, event_type,
		source, topic, tenant_id, aggregate_id, content_type, trace_id, trace_parent, trace_state,
		correlation_id, causation_id, metadata, data)
	SELECT CASE WHEN next < 1 OR expected NOT IN (0, next)
			THEN coalesce({refuseIDs}, waybill.refuse(NULL, ARRAY[$1::text, topic, tenant_id, aggregate_id], expected, next)) ELSE next END,
		occurred_at, stream, event_version, closes_stream, event_id, event_type,
		$1::text, topic, tenant_id, aggregate_id, content_type, trace_id, trace_parent, trace_state,
		correlation_id, causation_id, metadata, data
	FROM {events}, LATERAL ({next}) AS numbered (next)`

// The time is a number, since the caller's DateStyle may be one that pgx cannot read.
// The frontier comes from the statement's snapshot, which is older than any
// position that it draws, so a healthy sequence is never behind it.
// With synchronous_commit off, a crash could erase an event already published.
const returningSQL = `
	RETURNING coalesce(sequence, 0), (extract(epoch FROM appended_at) * 1000000)::int8, CASE
		WHEN position < (SELECT frontier FROM waybill.checkpoint WHERE waybill.by_index(id) ORDER BY id DESC LIMIT 1)
			THEN waybill.fail('WB004', 'the position sequence is behind the checkpoint') IS NULL
		WHEN current_setting('synchronous_commit') = 'off'
			THEN set_config('synchronous_commit', 'on', true) IS NULL
		END`

// appendSQL is for generated IDs, which are never taken.
const appendSQL = countSQL + insertSQL + returningSQL

// appendWithIDsSQL is for IDs that the caller gave. A unique violation would not
// say whether the stored event is the same one. So the insert skips a taken ID,
// once whoever took it has committed, and a function then looks and raises.
const appendWithIDsSQL = countSQL + `, stored AS (` + insertSQL + `
	ON CONFLICT (event_id, tenant_id, source) DO NOTHING` + returningSQL + `
	)
	SELECT * FROM stored
	UNION ALL
	SELECT coalesce({refuseIDs}, waybill.fail('WB005', 'an earlier event of this transaction has the same ID')), NULL, NULL
	FROM stored HAVING count(*) < cardinality({ids})`

// appendShape is what decides the statement of an append. For one event, most of
// the server's time goes into setting up the plan, so that takes no arrays.
type appendShape struct{ many, oneUnsequenced, givenIDs bool }

func shapeOf(drafts []envelope.Draft) appendShape {
	return appendShape{
		many:           len(drafts) > 1,
		oneUnsequenced: len(drafts) == 1 && drafts[0].Unsequenced,
		givenIDs:       slices.ContainsFunc(drafts, func(d envelope.Draft) bool { return d.EventID != "" }),
	}
}

func newAppendStatements(s *schema.Schema) map[appendShape]string {
	statements := map[appendShape]string{}
	for _, shape := range []appendShape{{}, {many: true}, {oneUnsequenced: true}} {
		for _, shape.givenIDs = range []bool{false, true} {
			statements[shape] = s.SQL(shape.spell())
		}
	}
	return statements
}

func (shape appendShape) spell() string {
	value, array, next := "$%d::%s", "ARRAY[$%d::%s]", `SELECT last_sequence FROM counted`
	if shape.many {
		// In a select list unnest streams, where in FROM it would first copy each array.
		value, array = "unnest($%d::%s[])", "$%d::%s[]"
		next = `SELECT lasts[counter] - later FROM (SELECT array_agg(last_sequence) AS lasts FROM counted) AS counted`
	} else if shape.oneUnsequenced {
		next = `SELECT NULL::int8`
	}

	placeholder, arrays := 1, map[string]string{}
	input := func(columns string) string {
		var values []string
		for column := range strings.SplitSeq(columns, ",") {
			name, sqlType, _ := strings.Cut(strings.TrimSpace(column), " ")
			placeholder++
			values = append(values, fmt.Sprintf(value+" AS %s", placeholder, sqlType, name))
			arrays[name] = fmt.Sprintf(array, placeholder, sqlType)
		}
		return "(SELECT " + strings.Join(values, ", ") + ") AS input"
	}
	counters, events := input(counterColumns), input(eventColumns)

	sql, refuseIDs := appendSQL, "NULL"
	if shape.givenIDs {
		sql, refuseIDs = appendWithIDsSQL, fmt.Sprintf("waybill.refuse_ids($1::text, %s, %s, %s, %s, %s)",
			arrays["event_id"], arrays["tenant_id"], arrays["stream"], arrays["event_type"], arrays["event_version"])
	}
	return strings.NewReplacer(
		"{counters}", counters, "{events}", events, "{next}", next, "{refuseIDs}", refuseIDs, "{ids}", arrays["event_id"],
	).Replace(sql)
}
