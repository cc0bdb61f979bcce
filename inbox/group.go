package inbox

import (
	"strconv"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/parcelflow/waybill/internal/parked"
)

// groupLockWait is how long a group waits for any lock. Groups take many locks
// in no agreed order, so one that meets another soon gives up. Much less, and a
// busy server's wait to extend a table would count as a conflict.
const groupLockWait = "20ms"

// group is the events of one transaction. It goes through queueLock, plan,
// runHandlers and queueCommit. A group of one event is a lone run.
type group struct {
	*Consumer
	steps   []step
	streams map[uuid.UUID]*stream
	// leases means that a handler's run is recorded before it begins.
	leases bool
	mode   mode

	role string
	// done is how many steps count. The rest ran out of time, and are undone.
	done int
	// held is how many steps are not back in the worker's queue.
	held      int
	committed bool
	// woken has the streams in which parked rows may have become due.
	woken []uuid.UUID
}

func (c *Consumer) newGroup(deliveries []*delivery, leases bool) *group {
	g := &group{Consumer: c, leases: leases, held: len(deliveries), steps: make([]step, len(deliveries)), streams: make(map[uuid.UUID]*stream, len(deliveries))}
	for i, d := range deliveries {
		s := g.streams[d.line]
		if s == nil {
			s = &stream{}
			g.streams[d.line] = s
		}
		s.written = max(s.written, d.sequence())
		g.steps[i] = step{delivery: d, stream: s, facts: facts{claimed: true}}
	}
	return g
}

func (g *group) isLone() bool { return len(g.steps) == 1 }

// queueLock follows BEGIN. It locks the streams' positions, claims the
// receipts, and then reads everything that classify needs.
func (g *group) queueLock(batch *pgx.Batch) {
	lockWait := groupLockWait
	if g.isLone() {
		lockWait = ""
	}
	// The idle limit frees the locks of a replica that froze or was cut off. An
	// acknowledged event must survive a crash, whatever the database's default.
	batch.Queue(`
		SELECT current_setting('role'),
			CASE WHEN $1::text <> '' THEN set_config('lock_timeout', $1::text, true) END,
			set_config('idle_in_transaction_session_timeout', $2::text, true),
			CASE WHEN current_setting('synchronous_commit') = 'off' THEN set_config('synchronous_commit', 'on', true) END`,
		lockWait, strconv.FormatInt(min(g.routes.longestTimeout+5*time.Second, 24*time.Hour).Milliseconds(), 10),
	).QueryRow(func(row pgx.Row) error { return row.Scan(&g.role, nil, nil, nil) })
	batch.Queue(g.schema.SQL(`DECLARE waybill_commit_guard CURSOR WITH HOLD FOR SELECT waybill.refuse_commit()`))
	g.queuePositions(batch)
	g.queueClaims(batch)
	g.queueOtherRuns(batch)
}

// queuePositions moves each position to the group's highest number as it locks
// it. That is nearly always where it ends up, which saves a second write.
func (g *group) queuePositions(batch *pgx.Batch) {
	n := len(g.streams)
	lines, highest := make([]pgtype.UUID, 0, n), make([]int64, 0, n)
	sources, topics, tenants, aggregates := make([]string, 0, n), make([]string, 0, n), make([]string, 0, n), make([]string, 0, n)
	for i := range g.steps {
		if !g.endsStream(i) {
			continue
		}
		s := &g.steps[i]
		lines, highest = append(lines, parked.UUID(s.line)), append(highest, s.stream.written)
		sources, topics = append(sources, s.event.Source), append(topics, s.event.Topic)
		tenants, aggregates = append(tenants, s.event.TenantID), append(aggregates, s.event.AggregateID)
	}
	if len(lines) == 0 {
		return
	}
	batch.Queue(g.schema.SQL(`
		INSERT INTO waybill.positions AS p (line, last_sequence, source, topic, tenant_id, aggregate_id, consumer, unknown_through)
		SELECT unnest($2::uuid[]), unnest($3::int8[]), unnest($4::text[]), unnest($5::text[]), unnest($6::text[]), unnest($7::text[]),
			$1::text, (SELECT pruned_through FROM waybill.consumers WHERE name = $1::text)
		ON CONFLICT (line) DO UPDATE
		SET previous_sequence = p.last_sequence, last_sequence = greatest(p.last_sequence, excluded.last_sequence)
		RETURNING line, previous_sequence, unknown_through`),
		g.config.Name, lines, highest, sources, topics, tenants, aggregates,
	).Query(func(rows pgx.Rows) error {
		var line pgtype.UUID
		var position int64
		var unknownThrough pgtype.Timestamptz
		_, err := pgx.ForEachRow(rows, []any{&line, &position, &unknownThrough}, func() error {
			s := g.streams[line.Bytes]
			s.position, s.lockedAt, s.written, s.unknownThrough = position, position, max(s.written, position), unknownThrough.Time
			return nil
		})
		return err
	})
}

// endsStream reports whether step i is the last of a stream that has a position.
// A stream's steps are next to each other, in order of sequence.
func (g *group) endsStream(i int) bool {
	s := &g.steps[i]
	return s.sequence() != 0 && (i+1 == len(g.steps) || g.steps[i+1].stream != s.stream)
}

func (g *group) queueClaims(batch *pgx.Batch) {
	n := len(g.steps)
	topics := make([]string, n)
	letters, lines, sequences := make([]pgtype.UUID, n), make([]pgtype.UUID, n), make([]int64, n)
	ids, sources, tenants, aggregates := make([]string, n), make([]string, n), make([]string, n), make([]string, n)
	digests, appended, results := make([][]byte, n), make([]pgtype.Timestamptz, n), make([]string, n)
	for i := range g.steps {
		d := g.steps[i].delivery
		topics[i] = d.event.Topic
		letters[i], lines[i], sequences[i] = parked.UUID(d.letterID), parked.UUID(d.line), d.sequence()
		ids[i], sources[i], tenants[i], aggregates[i] = d.event.EventID, d.event.Source, d.event.TenantID, d.event.AggregateID
		digests[i], appended[i], results[i] = d.digest[:], parked.AppendedAt(&d.event.Header), string(d.likelyResult())
	}
	batch.Queue(g.schema.SQL(`
		SELECT * FROM waybill.claim_events($1::text, $2::uuid[], $3::uuid[], $4::int8[], $5::text[], $6::text[],
			$7::text[], $8::text[], $9::bytea[], $10::timestamptz[], $11::text[])`),
		g.config.Name, letters, lines, sequences, ids, sources, tenants, aggregates, digests, appended, results,
	).Query(func(rows pgx.Rows) error {
		for i := 0; rows.Next(); i++ {
			f := &g.steps[i].facts
			if err := rows.Scan(&f.claimed, &f.receiptDigest, &f.receiptWaived, &f.numberTaken, &f.postdates,
				&f.letterRevision, (*string)(&f.letterState), (*string)(&f.letterCause), &f.letterBlocks,
				&f.firstParked, &f.hasLine, &f.hasRival, &f.paused, &f.erased, &f.expired); err != nil {
				return err
			}
		}
		return nil
	})
	// claim_events knows no topics, and so no tombstones.
	batch.Queue(g.schema.SQL(`
		SELECT n - 1
		FROM unnest($1::text[], $2::text[], $3::text[], $4::text[], $5::timestamptz[]) WITH ORDINALITY AS e (tenant, aggregate, source, topic, at, n)
		WHERE waybill.is_erased(tenant, aggregate, source, topic, at)`),
		tenants, aggregates, sources, topics, appended,
	).Query(func(rows pgx.Rows) error {
		var i int
		_, err := pgx.ForEachRow(rows, []any{&i}, func() error {
			g.steps[i].facts.erased = true
			return nil
		})
		return err
	})
}
