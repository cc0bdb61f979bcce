CREATE TABLE waybill.consumers (
  name                text COLLATE "C" PRIMARY KEY,
  topics              text[] NOT NULL,
  keep_receipts       interval NOT NULL,
  keep_closed_letters interval NOT NULL,
  pruned_through      timestamptz, -- the latest appended_at of any pruned receipt
  -- Running replicas report these about once a second.
  duplicates          int8 NOT NULL DEFAULT 0,
  last_applied_at     timestamptz,
  lag                 interval
);

-- One row per Run. A row that stops beating was left by a process that died.
CREATE TABLE waybill.replicas (
  id       uuid PRIMARY KEY,
  consumer text COLLATE "C" NOT NULL,
  seen_at  timestamptz NOT NULL
);

CREATE TABLE waybill.pauses (
  consumer  text COLLATE "C" NOT NULL,
  tenant_id text COLLATE "C" NOT NULL, -- '*' for the whole consumer
  paused_at timestamptz NOT NULL DEFAULT now(),
  PRIMARY KEY (consumer, tenant_id)
);

-- How far each consumer is in each stream. Its row lock puts a stream's work in order.
CREATE TABLE waybill.positions (
  line              uuid PRIMARY KEY, -- a hash of consumer and stream
  last_sequence     int8 NOT NULL,
  -- Locking already moves last_sequence to where it should end up. This is where it was.
  previous_sequence int8 NOT NULL DEFAULT 0,
  -- pruned_through when this row was made: an earlier row for the stream may have been pruned too.
  unknown_through   timestamptz,
  closed_at         timestamptz,
  moved_at          timestamptz, -- when an operator last moved it forward
  consumer          text COLLATE "C" NOT NULL,
  source            text COLLATE "C" NOT NULL,
  topic             text COLLATE "C" NOT NULL,
  tenant_id         text COLLATE "C" NOT NULL,
  aggregate_id      text COLLATE "C" NOT NULL
) WITH (fillfactor = 80);
CREATE INDEX positions_closed ON waybill.positions (consumer, closed_at) WHERE closed_at IS NOT NULL;

CREATE TABLE waybill.receipts (
  line        uuid NOT NULL,
  sequence    int8 NOT NULL, -- 0 if unsequenced
  appended_at timestamptz,   -- null if the event told no time; such a receipt is never pruned
  applied_at  timestamptz NOT NULL DEFAULT now(),
  event_id    text COLLATE "C" NOT NULL,
  consumer    text COLLATE "C" NOT NULL,
  tenant_id   text COLLATE "C" NOT NULL,
  source      text COLLATE "C" NOT NULL,
  digest      bytea NOT NULL,
  result      text NOT NULL, -- applied, ignored, rejected or waived
  PRIMARY KEY (event_id, consumer, tenant_id, source)
);
CREATE INDEX receipts_number ON waybill.receipts (line, sequence) WHERE sequence > 0;
CREATE INDEX receipts_age ON waybill.receipts (consumer, applied_at) WHERE appended_at IS NOT NULL;

-- Claims a receipt for each event, then reads what else is known of them, in
-- their order. The caller holds the streams' positions. It returns no rows in
-- the usual case: all claimed and new, and nothing parked, paused, erased or expired.
CREATE FUNCTION waybill.claim_events(
  me text, letters uuid[], lines uuid[], sequences int8[], ids text[], sources text[],
  tenants text[], aggregates text[], digests bytea[], appended timestamptz[], results text[]
) RETURNS TABLE (
  claimed bool, receipt_digest bytea, receipt_waived bool, number_taken bool, postdates bool,
  letter_revision int8, letter_state text, letter_cause text, letter_blocks bool,
  first_parked int8, has_line bool, has_rival bool, paused bool, erased bool, expired bool
) LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $waybill$
DECLARE
  claims bytea[];
BEGIN
  -- In a select list unnest streams, where in FROM it would first copy each array.
  WITH inserted AS (
    INSERT INTO waybill.receipts (line, sequence, appended_at, event_id, consumer, tenant_id, source, digest, result)
    SELECT * FROM (
      SELECT unnest(lines), unnest(sequences), unnest(appended), unnest(ids), me,
        unnest(tenants), unnest(sources), unnest(digests), unnest(results) AS result) AS e
    WHERE result <> ''
    ON CONFLICT DO NOTHING
    RETURNING digest
  )
  SELECT ARRAY(SELECT digest FROM inserted) INTO claims;

  -- Later statements see all that committed while the claims waited.
  IF cardinality(claims) = cardinality(ids) AND NOT EXISTS (
    SELECT FROM waybill.parked WHERE id = ANY (letters)
    UNION ALL SELECT FROM waybill.parked WHERE line = ANY (lines)
    UNION ALL SELECT FROM waybill.pauses WHERE consumer = me AND (tenant_id = '*' OR tenant_id = ANY (tenants))
    UNION ALL SELECT FROM waybill.erasures WHERE tenant_id = ANY (tenants) AND erased_at >= ANY (appended)
    UNION ALL SELECT FROM waybill.consumers WHERE name = me AND pruned_through >= ANY (appended)
    UNION ALL SELECT FROM (SELECT unnest(lines), unnest(sequences)) AS e(line, sequence)
      WHERE e.sequence > 0 AND e.sequence <= (SELECT previous_sequence FROM waybill.positions WHERE line = e.line)
  ) THEN
    RETURN;
  END IF;

  RETURN QUERY
  SELECT mine.claimed, receipt.digest, receipt.waived IS TRUE,
    e.sequence > 0 AND (
      SELECT true FROM waybill.receipts r
      WHERE r.line = e.line AND r.sequence = e.sequence AND r.sequence > 0
        AND r.digest NOT IN (SELECT unnest(claims)) LIMIT 1) IS TRUE,
    -- Appended after the position had passed its number? The second allows for a clock that was set back.
    e.sequence > 0 AND mine.claimed AND (
      SELECT e.appended_at > greatest(c.pruned_through, interval '1 second' + coalesce((
        SELECT r.appended_at FROM waybill.receipts r
        WHERE r.line = e.line AND r.sequence > e.sequence AND r.sequence > 0 AND r.digest NOT IN (SELECT unnest(claims))
        ORDER BY r.sequence LIMIT 1), p.moved_at))
      FROM waybill.positions p, waybill.consumers c
      WHERE p.line = e.line AND e.sequence <= p.previous_sequence AND c.name = me) IS TRUE,
    coalesce(letter.revision, 0), coalesce(letter.state, ''), coalesce(letter.cause, ''), letter.blocks IS TRUE,
    -- These two are read once for each stream, since dead rows pile up at the front of a line.
    -- The first leaves out the group's own rows: the caller knows what becomes of them.
    coalesce(CASE WHEN e.line IS DISTINCT FROM lines[e.n - 1] THEN (
      SELECT p.turn FROM waybill.parked p
      WHERE p.line = e.line AND p.state <> 'waived' AND p.id NOT IN (SELECT unnest(letters))
      ORDER BY p.turn LIMIT 1) END, 0),
    e.line IS DISTINCT FROM lines[e.n - 1]
      AND (SELECT true FROM waybill.parked p WHERE p.line = e.line ORDER BY p.turn LIMIT 1) IS TRUE,
    letter.revision IS NOT NULL AND (
      SELECT true FROM waybill.parked p
      WHERE p.line = e.line AND p.turn = e.sequence AND p.id <> e.letter
        AND p.state <> 'waived' AND p.request IS DISTINCT FROM 'waive' LIMIT 1) IS TRUE,
    -- The lock makes a resume wait for whatever this transaction parks.
    (SELECT true FROM waybill.pauses WHERE consumer = me AND tenant_id IN ('*', e.tenant) LIMIT 1 FOR KEY SHARE) IS TRUE,
    (SELECT true FROM waybill.erasures WHERE tenant_id = e.tenant LIMIT 1) IS TRUE
      AND waybill.is_erased(e.tenant, e.aggregate, e.appended_at),
    (e.appended_at <= (SELECT pruned_through FROM waybill.consumers WHERE name = me)) IS TRUE
  FROM unnest(letters, lines, sequences, ids, sources, tenants, aggregates, digests, appended) WITH ORDINALITY
    AS e(letter, line, sequence, id, source, tenant, aggregate, digest, appended_at, n)
  CROSS JOIN LATERAL (SELECT e.digest IN (SELECT unnest(claims)) AS claimed OFFSET 0) mine
  LEFT JOIN LATERAL (
    SELECT r.digest, r.result = 'waived' AND r.line = e.line AND r.sequence = e.sequence AS waived
    FROM waybill.receipts r
    WHERE NOT mine.claimed AND r.event_id = e.id AND r.consumer = me AND r.tenant_id = e.tenant AND r.source = e.source
    LIMIT 1) receipt ON true
  LEFT JOIN LATERAL (
    SELECT p.revision, p.state, p.cause, p.line IS NOT NULL AND p.state <> 'waived' AS blocks
    FROM waybill.parked p WHERE p.id = e.letter FOR UPDATE) letter ON true
  ORDER BY e.n;
END $waybill$;

-- A group's receipts are claimed before its handlers run, so a handler's own
-- COMMIT would lose events. A held cursor over this function makes it fail.
CREATE FUNCTION waybill.refuse_commit() RETURNS bool LANGUAGE plpgsql AS $waybill$
BEGIN
  RAISE 'a handler must not commit: return nil, and the consumer will' USING ERRCODE = 'invalid_transaction_termination';
END $waybill$;

INSERT INTO waybill.migrations (component, version, oldest_code) VALUES ('inbox', 1, 1);
