-- Healthy events that were acknowledged before they ran. A row is only a copy of
-- its message: receipts decide, and the row goes once its outcome has committed.
CREATE TABLE waybill.backlog (
  stream        uuid NOT NULL, -- the event's line, or its id if it has no place in one
  turn          int8 NOT NULL, -- its sequence, or 0 if it has no place in a line
  id            uuid NOT NULL, -- the ID that it would have as a letter
  stored_at     timestamptz NOT NULL DEFAULT clock_timestamp(),
  appended_at   timestamptz,
  size          int4 NOT NULL, -- about how much memory it takes
  event_version int4 NOT NULL,
  closes_stream bool NOT NULL,
  consumer      text COLLATE "C" NOT NULL,
  tenant_id     text COLLATE "C" NOT NULL,
  source        text COLLATE "C" NOT NULL,
  topic         text COLLATE "C" NOT NULL,
  aggregate_id  text COLLATE "C" NOT NULL,
  event_id      text COLLATE "C" NOT NULL,
  event_type    text COLLATE "C" NOT NULL,
  digest        bytea NOT NULL,
  message       text,          -- encoded as in parked. Null once erased, like body.
  body          bytea,
  PRIMARY KEY (stream, turn, id)
);
CREATE INDEX backlog_tenants ON waybill.backlog (consumer, tenant_id, stored_at);

-- Which replica works on which stored stream. Leases only share the work out.
CREATE TABLE waybill.leases (
  stream     uuid PRIMARY KEY,
  holder     uuid NOT NULL,
  expires_at timestamptz NOT NULL,
  consumer   text COLLATE "C" NOT NULL
);

-- Handlers that have begun and were not seen to end: every outside call, and after
-- a crash the others too. A row that its holder left behind counts a death.
CREATE TABLE waybill.runs (
  stream     uuid NOT NULL,
  id         uuid NOT NULL,
  holder     uuid NOT NULL,
  expires_at timestamptz NOT NULL, -- other replicas keep off the stream until then
  deaths     int4 NOT NULL,        -- how many there will have been if this run never ends
  consumer   text COLLATE "C" NOT NULL,
  tenant_id  text COLLATE "C" NOT NULL,
  PRIMARY KEY (stream, id)
);

DO $waybill$
DECLARE
  statement text;
BEGIN
  FOR statement IN
    SELECT format('GRANT %s ON %s, %s, %s TO %s', privilege_type,
      'waybill.backlog'::regclass, 'waybill.leases'::regclass, 'waybill.runs'::regclass,
      CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
    FROM pg_class, aclexplode(relacl)
    WHERE oid = 'waybill.receipts'::regclass AND privilege_type IN ('SELECT', 'INSERT', 'UPDATE', 'DELETE')
  LOOP
    EXECUTE statement;
  END LOOP;
END $waybill$;

-- Tenants take turns at their due rows, and retries keep no other row waiting.
CREATE INDEX parked_due_tenants ON waybill.parked
  (owner, ((state = 'retrying' AND request IS NULL)::int4), tenant_id, coalesce(due_at, 'infinity'))
  WHERE coalesce(due_at, 'infinity') < 'infinity';

ALTER TABLE waybill.consumers
  ADD crashed_at timestamptz, -- when a replica was last found dead
  -- When each topic was added to the consumer. None of a topic's receipts can be pruned until keep_receipts later.
  ADD topics_added jsonb NOT NULL DEFAULT '{}';

-- Returns each event's position if nothing else is known of the event, and -1 if
-- something is. It takes no lock, so claim_next looks again.
CREATE FUNCTION waybill.screen_events(
  me text, replica uuid, letters uuid[], streams uuid[], ids text[], sources text[], topics text[], tenants text[], appended timestamptz[]
) RETURNS int8[] LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $waybill$
BEGIN
  RETURN ARRAY(
    SELECT CASE WHEN (
      SELECT true FROM waybill.receipts r WHERE r.event_id = e.id AND r.consumer = me AND r.tenant_id = e.tenant AND r.source = e.source
      UNION ALL SELECT true FROM waybill.parked WHERE id = e.letter
      UNION ALL SELECT true FROM waybill.parked WHERE line = e.stream
      UNION ALL SELECT true FROM waybill.runs WHERE stream = e.stream AND holder <> replica AND (id = e.letter OR expires_at > now())
      UNION ALL SELECT true FROM waybill.pauses WHERE consumer = me AND tenant_id IN ('*', e.tenant)
      UNION ALL (SELECT true FROM waybill.erasures
        WHERE tenant_id = e.tenant AND erased_at >= e.appended_at AND erased_at > '-infinity' ORDER BY erased_at LIMIT 1)
      LIMIT 1
    ) OR e.appended_at <= c.pruned_through AND ((c.topics_added ->> e.topic)::timestamptz > now() - c.keep_receipts) IS NOT TRUE
    THEN -1 ELSE coalesce((SELECT last_sequence FROM waybill.positions WHERE line = e.stream), 0) END
    FROM unnest(letters, streams, ids, sources, topics, tenants, appended) WITH ORDINALITY
      AS e(letter, stream, id, source, topic, tenant, appended_at, n)
    LEFT JOIN waybill.consumers c ON c.name = me
    ORDER BY e.n);
END $waybill$;

-- Takes the turn and the receipt of one event that screen_events found to be new
-- and next. Any error means that the caller must look again. No earlier event can
-- be in the backlog, since the position shows that all of them have had their turn.
CREATE FUNCTION waybill.claim_next(
  me text, letter uuid, its_line uuid, its_sequence int8, its_id text, its_source text, its_topic text, tenant text,
  aggregate text, its_digest bytea, appended timestamptz, closes bool, its_result text, idle_limit text
) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan
SET lock_timeout = '20ms' AS $waybill$
DECLARE
  setting text;
BEGIN
  IF its_sequence = 1 THEN
    INSERT INTO waybill.positions (line, last_sequence, closed_at, consumer, source, topic, tenant_id, aggregate_id, unknown_through)
    VALUES (its_line, 1, CASE WHEN closes THEN now() END, me, its_source, its_topic, tenant, aggregate,
      (SELECT pruned_through FROM waybill.consumers WHERE name = me));
  ELSIF its_sequence > 1 THEN
    UPDATE waybill.positions SET last_sequence = its_sequence, closed_at = CASE WHEN closes THEN now() ELSE closed_at END
    WHERE line = its_line AND last_sequence = its_sequence - 1;
  END IF;
  -- This statement sees all that committed while the position's lock was waited for.
  IF FOUND OR its_sequence = 0 THEN
    INSERT INTO waybill.receipts (line, sequence, appended_at, event_id, consumer, tenant_id, source, digest, result)
    SELECT its_line, its_sequence, appended, its_id, me, tenant, its_source, its_digest, its_result
    WHERE (its_sequence = 0 OR NOT EXISTS (SELECT FROM waybill.parked WHERE line = its_line))
      AND NOT EXISTS (SELECT FROM waybill.pauses WHERE consumer = me AND (tenant_id || '') IN ('*', tenant))
      AND (SELECT true FROM waybill.erasures
        WHERE tenant_id = tenant AND erased_at >= appended AND erased_at > '-infinity' ORDER BY erased_at LIMIT 1) IS NULL;
  END IF;
  -- An event with no place in a line has its receipt for a lock.
  IF FOUND AND its_sequence = 0 THEN
    PERFORM WHERE NOT EXISTS (SELECT FROM waybill.parked WHERE id = letter);
  END IF;
  -- No erasure covers an event that tells no time, but one may have emptied its row since it was loaded.
  IF FOUND AND appended IS NULL THEN
    PERFORM WHERE NOT EXISTS (
      SELECT FROM waybill.backlog WHERE stream IN (its_line, letter) AND turn = its_sequence AND id = letter AND message IS NULL);
  END IF;
  IF NOT FOUND THEN
    RAISE 'the event is no longer new and next: the consumer will look again' USING ERRCODE = 'serialization_failure';
  END IF;

  -- The idle limit frees the locks of a replica that froze or was cut off. An
  -- acknowledged event must survive a crash, whatever the database's default.
  setting := set_config('idle_in_transaction_session_timeout', idle_limit, true);
  IF current_setting('synchronous_commit') = 'off' THEN
    setting := set_config('synchronous_commit', 'on', true);
  END IF;
END $waybill$;

-- A stream's line, as parked.Line makes it. A length is a varint of at most two bytes.
CREATE FUNCTION waybill.line_of(VARIADIC parts text[]) RETURNS uuid LANGUAGE sql STABLE AS $waybill$
  SELECT encode(substr(sha256(string_agg(CASE
    WHEN length(bytes) < 128 THEN set_byte('.', 0, length(bytes))
    ELSE set_byte(set_byte('..', 0, length(bytes) % 128 + 128), 1, length(bytes) / 128)
  END || bytes, '' ORDER BY n)), 1, 16), 'hex')::uuid
  FROM unnest(parts) WITH ORDINALITY AS p(part, n), convert_to(part, pg_client_encoding()) AS bytes
$waybill$;

-- Version 1 calls claim_events, and knows neither the backlog nor the runs. The
-- error keeps it off such a stream, and it tries again without spending an attempt.
-- Nor does it know tombstones, or pass topics: an event's line shows its topic.
ALTER FUNCTION waybill.claim_events RENAME TO claim_receipts;

CREATE FUNCTION waybill.claim_events(
  me text, letters uuid[], lines uuid[], sequences int8[], ids text[], sources text[],
  tenants text[], aggregates text[], digests bytea[], appended timestamptz[], results text[]
) RETURNS TABLE (
  claimed bool, receipt_digest bytea, receipt_waived bool, number_taken bool, postdates bool,
  letter_revision int8, letter_state text, letter_cause text, letter_blocks bool,
  first_parked int8, has_line bool, has_rival bool, paused bool, erased bool, expired bool
) LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $waybill$
BEGIN
  RETURN QUERY
  SELECT r.claimed, r.receipt_digest, r.receipt_waived, r.number_taken, r.postdates, r.letter_revision, r.letter_state, r.letter_cause,
    r.letter_blocks, r.first_parked, r.has_line, r.has_rival, r.paused,
    r.erased OR (
      SELECT true FROM waybill.tombstones t
      WHERE t.tenant_id = e.tenant AND t.aggregate_id IN ('', e.aggregate) AND t.source IN ('', e.source) AND t.final
        AND t.erased_at >= e.appended_at AND (t.topic = '' OR e.line = waybill.line_of(me, e.source, t.topic, e.tenant, e.aggregate))
      LIMIT 1) IS TRUE,
    r.expired
  FROM waybill.claim_receipts(me, letters, lines, sequences, ids, sources, tenants, aggregates, digests, appended, results) WITH ORDINALITY AS r
  JOIN unnest(lines, sources, tenants, aggregates, appended) WITH ORDINALITY AS e(line, source, tenant, aggregate, appended_at, n) ON e.n = r.ordinality
  ORDER BY e.n;
  IF EXISTS (
    SELECT FROM waybill.runs WHERE stream = ANY (lines || letters) AND expires_at > now()
    UNION ALL
    SELECT FROM unnest(lines, sequences) AS e(line, sequence)
    WHERE (SELECT true FROM waybill.backlog WHERE stream = e.line AND turn < e.sequence LIMIT 1)
  ) THEN
    RAISE 'a newer version of Waybill has work in hand for this stream' USING ERRCODE = 'lock_not_available';
  END IF;
END $waybill$;

INSERT INTO waybill.migrations (component, version, oldest_code) VALUES ('inbox', 2, 1);
