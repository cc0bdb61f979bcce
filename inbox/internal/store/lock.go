package store

import (
	"uuid"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/parcelflow/waybill/inbox/internal/decide"
	"github.com/parcelflow/waybill/inbox/internal/work"
)

// These steps lock a group's streams and read its facts. They fit any event.

// ownSettings are for Waybill's statements alone. A cached plan may have been
// made on an empty table, and pgx reads only one spelling of bytes and times.
// A stream that is locked for longer than the timeout is left for later.
var ownSettings = struct{ names, values []string }{
	[]string{"lock_timeout", "enable_seqscan", "jit", "plan_cache_mode", "bytea_output", "DateStyle", "IntervalStyle"},
	[]string{"20ms", "off", "off", "force_generic_plan", "hex", "ISO", "postgres"},
}

// Settings are the session's values of the settings that [Store.QueueLock] changes.
type Settings []string

// QueueLock begins a transaction for handlers, and fills in the group's facts.
func (s *Store) QueueLock(batch *pgx.Batch, g *decide.Group, session *Settings) {
	batch.Queue(s.begin)
	batch.Queue(`SELECT ARRAY(SELECT current_setting(unnest($1::text[])))`, ownSettings.names).
		QueryRow(func(row pgx.Row) error { return row.Scan((*[]string)(session)) })
	s.queueFacts(batch, g)
}

// QueueHandOver follows the group's writes, and makes the transaction fit for its handlers.
func (s *Store) QueueHandOver(batch *pgx.Batch, session Settings) {
	queueSettings(batch, session)
	QueueGuard(batch)
}

func queueSettings(batch *pgx.Batch, values []string) {
	batch.Queue(`SELECT set_config(unnest($1::text[]), unnest($2::text[]), true)`, ownSettings.names, values)
}

// queueFacts locks the streams' positions, claims the receipts, and then reads all that deciding needs.
func (s *Store) queueFacts(batch *pgx.Batch, g *decide.Group) {
	queueSettings(batch, ownSettings.values)
	// The idle limit frees the locks of a replica that froze or was cut off.
	batch.Queue(`SELECT set_config('idle_in_transaction_session_timeout', $1::text, true), `+durably, s.idleLimit)
	c := columnsOf(g.Events())
	s.queuePositions(batch, g)
	s.queueReceipts(batch, g, c)
	s.queueWorkInHand(batch, g, c)
}

// queuePositions moves each position to the group's highest number as it locks
// it. That is nearly always where it ends up, which saves a second write.
func (s *Store) queuePositions(batch *pgx.Batch, g *decide.Group) {
	var lasts []*work.Event
	byLine := make(map[uuid.UUID]*decide.Stream, len(g.Streams))
	for _, stream := range g.Streams {
		if stream.Last.Sequence() != 0 {
			lasts, byLine[stream.Line] = append(lasts, stream.Last), stream
		}
	}
	if len(lasts) == 0 {
		return
	}
	c := columnsOf(lasts)
	batch.Queue(s.sql(`
		INSERT INTO waybill.positions AS p (line, last_sequence, source, topic, tenant_id, aggregate_id, consumer, unknown_through)
		SELECT unnest($2::uuid[]), unnest($3::int8[]), unnest($4::text[]), unnest($5::text[]), unnest($6::text[]), unnest($7::text[]),
			$1::text, (SELECT pruned_through FROM waybill.consumers WHERE name = $1::text)
		ON CONFLICT (line) DO UPDATE
		SET previous_sequence = p.last_sequence, last_sequence = greatest(p.last_sequence, excluded.last_sequence)
		RETURNING line, previous_sequence, unknown_through`),
		s.config.Consumer, c.lines, c.sequences, c.sources, c.topics, c.tenants, c.aggregates,
	).Query(func(rows pgx.Rows) error {
		var line pgtype.UUID
		var position int64
		var unknownThrough pgtype.Timestamptz
		_, err := pgx.ForEachRow(rows, []any{&line, &position, &unknownThrough}, func() error {
			stream := byLine[line.Bytes]
			stream.LockedAt, stream.Position, stream.UnknownThrough = position, position, unknownThrough.Time
			return nil
		})
		return err
	})
}

// queueReceipts gets no rows if there is nothing to tell.
func (s *Store) queueReceipts(batch *pgx.Batch, g *decide.Group, c *columns) {
	results := column(g.Steps, func(step *decide.Step) string { return string(step.LikelyResult()) })
	batch.Queue(s.sql(`
		SELECT claimed, receipt_digest, receipt_waived, number_taken, postdates, letter_revision, letter_state, letter_cause,
			letter_blocks, first_parked, has_line, has_rival, paused, erased, expired
		FROM waybill.claim_receipts($1::text, $2::uuid[], $3::uuid[], $4::int8[], $5::text[], $6::text[],
			$7::text[], $8::text[], $9::bytea[], $10::timestamptz[], $11::text[])`),
		s.config.Consumer, c.letters, c.lines, c.sequences, c.ids, c.sources, c.tenants, c.aggregates, c.digests, c.appended, results,
	).Query(func(rows pgx.Rows) error {
		for i := 0; rows.Next(); i++ {
			f := &g.Steps[i].Facts
			if err := rows.Scan(&f.Claimed, &f.ReceiptDigest, &f.ReceiptWaived, &f.NumberTaken, &f.Postdates,
				&f.LetterRevision, (*string)(&f.LetterState), (*string)(&f.LetterCause), &f.LetterBlocks,
				&f.FirstParked, &f.HasLine, &f.HasRival, &f.Paused, &f.Erased, &f.Expired); err != nil {
				return err
			}
		}
		return nil
	})
}

// queueWorkInHand adds the facts of the backlog, the runs, the tombstones and
// the topics that are too new to have lost a receipt.
func (s *Store) queueWorkInHand(batch *pgx.Batch, g *decide.Group, c *columns) {
	firsts := make([]bool, len(g.Steps))
	for i, step := range g.Steps {
		firsts[i] = step.Sequence() != 0 && (i == 0 || g.Steps[i-1].Key() != step.Key())
	}
	batch.Queue(s.sql(`
		WITH anywhere AS MATERIALIZED (
			SELECT EXISTS (SELECT FROM waybill.backlog WHERE stream = ANY ($3::uuid[])) AS stored,
				EXISTS (SELECT FROM waybill.runs WHERE stream = ANY ($3::uuid[]) AND holder <> $2::uuid) AS running,
				EXISTS (SELECT FROM waybill.erasures WHERE tenant_id = ANY ($6::text[]) AND erased_at >= ANY ($10::timestamptz[])) AS erased,
				(SELECT ARRAY(SELECT key FROM jsonb_each_text(topics_added) WHERE value::timestamptz > now() - keep_receipts)
					FROM waybill.consumers WHERE name = $1::text AND pruned_through >= ANY ($10::timestamptz[])) AS new_topics
		)
		SELECT coalesce(CASE WHEN stored AND e.first THEN (
				SELECT turn FROM waybill.backlog
				WHERE stream = e.stream AND turn > (SELECT previous_sequence FROM waybill.positions WHERE line = e.stream)
					AND id NOT IN (SELECT unnest($4::uuid[]))
				ORDER BY turn LIMIT 1) END, 0),
			running AND (SELECT true FROM waybill.runs WHERE stream = e.stream AND holder <> $2::uuid AND expires_at > now() LIMIT 1) IS TRUE,
			coalesce(CASE WHEN running THEN (
				SELECT deaths FROM waybill.runs WHERE stream = e.stream AND id = e.letter AND holder <> $2::uuid) END, 0),
			erased AND waybill.is_erased(e.tenant, e.aggregate, e.source, e.topic, e.appended_at)
				OR stored AND e.appended_at IS NULL AND (
					SELECT message IS NULL FROM waybill.backlog WHERE stream = e.stream AND turn = e.turn AND id = e.letter) IS TRUE,
			(e.topic = ANY (new_topics)) IS TRUE
		FROM anywhere, unnest($3::uuid[], $4::uuid[], $5::bool[], $6::text[], $7::text[], $8::text[], $9::text[], $10::timestamptz[], $11::int8[])
			WITH ORDINALITY AS e(stream, letter, first, tenant, aggregate, source, topic, appended_at, turn, n)
		WHERE stored OR running OR erased OR new_topics <> '{}' ORDER BY e.n`),
		s.config.Consumer, s.holder, c.keys, c.letters, firsts, c.tenants, c.aggregates, c.sources, c.topics, c.appended, c.sequences,
	).Query(func(rows pgx.Rows) error {
		for i := 0; rows.Next(); i++ {
			f := &g.Steps[i].Facts
			var isNewTopic bool
			if err := rows.Scan(&f.FirstStored, &f.CalledElsewhere, &f.Deaths, &f.Erased, &isNewTopic); err != nil {
				return err
			}
			f.Expired = f.Expired && !isNewTopic
		}
		return nil
	})
}
