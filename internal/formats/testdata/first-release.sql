-- A database as the first release left it. Do not edit: see formats_test.go.

-- +goose Up
-- +goose StatementBegin
-- IF NOT EXISTS would need the right to create schemas even when this one exists.
DO $waybill$ BEGIN
  IF to_regnamespace('"waybill"') IS NULL THEN
    CREATE SCHEMA "waybill";
  END IF;
END $waybill$;

CREATE TABLE "waybill".migrations (
  component   text NOT NULL,
  version     int4 NOT NULL,
  oldest_code int4 NOT NULL, -- builds that know at least this version still work
  applied_at  timestamptz NOT NULL DEFAULT now(),
  PRIMARY KEY (component, version)
);

-- Events that a relay could not publish, or a consumer could not apply, yet.
CREATE TABLE "waybill".parked (
  id                uuid PRIMARY KEY,
  owner             text COLLATE "C" NOT NULL, -- a consumer's name, or 'relay'
  revision          int8 NOT NULL DEFAULT 1,   -- raised by every change that its owner must see
  state             text COLLATE "C" NOT NULL CHECK (state IN ('waiting', 'retrying', 'quarantined', 'resolved', 'waived')),
  cause             text COLLATE "C" NOT NULL,
  due_at            timestamptz,               -- when the owner looks at it next
  -- A hash of owner and stream, set while the row has a place in its stream's order.
  line              uuid,
  turn              int8 NOT NULL,             -- that place: a sequence, or an outbox position

  -- What is known of the event. Empty text and 0 mean unknown.
  source            text COLLATE "C" NOT NULL,
  topic             text COLLATE "C" NOT NULL,
  tenant_id         text COLLATE "C" NOT NULL,
  aggregate_id      text COLLATE "C" NOT NULL,
  sequence          int8 NOT NULL,
  closes_stream     bool NOT NULL,
  event_id          text COLLATE "C" NOT NULL,
  event_type        text COLLATE "C" NOT NULL,
  event_version     int4 NOT NULL,
  trace_id          text NOT NULL,
  appended_at       timestamptz,
  digest            bytea NOT NULL,            -- of the event, or of a message that does not decode
  expected_sequence int8 NOT NULL,

  -- The message as it came, and an operator's repair. Null once expired or erased.
  message           text,                      -- all but the body, as percent-encoded JSON
  body              bytea,
  repair_headers    text,                      -- encoded like message
  repair_body       bytea,
  repair_version    int4,
  repaired          bool NOT NULL DEFAULT false,

  attempts          int4 NOT NULL,             -- failures that count against the retry policy
  deferrals         int4 NOT NULL,             -- failures that do not
  crashes           int4 NOT NULL,             -- runs in a row that began and never ended
  history           jsonb NOT NULL,            -- [{at, cause, error}]: the first and the latest

  request           text CHECK (request IN ('replay', 'repair', 'waive')), -- until the owner has acted
  replay_id         uuid,                      -- the latest decision

  parked_at         timestamptz NOT NULL DEFAULT clock_timestamp(),
  closed_at         timestamptz
);

-- The owners' indexes are partial, so that a plan made on an empty table has only the right one to pick.
CREATE INDEX parked_line ON "waybill".parked (line, turn) WHERE line IS NOT NULL;
CREATE INDEX parked_due ON "waybill".parked (owner, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX parked_unhandled ON "waybill".parked (owner, topic, event_type, event_version)
  WHERE state = 'quarantined' AND cause IN ('UNHANDLED_TYPE', 'UNSUPPORTED_VERSION');
CREATE INDEX parked_expiring ON "waybill".parked (owner, closed_at)
  WHERE closed_at IS NOT NULL AND (message IS NOT NULL OR (state = 'resolved' AND NOT repaired));

-- The operators' indexes. Only their queries say parked_at > '-infinity', which keeps these out of the owners' plans.
CREATE INDEX parked_groups ON "waybill".parked (state, cause, owner, tenant_id, parked_at) WHERE parked_at > '-infinity';
CREATE INDEX parked_newest ON "waybill".parked (parked_at, id, state, cause, owner, event_type, topic, source)
  WHERE parked_at > '-infinity'; -- with a listing's filters, so that one which matches nothing reads no rows
CREATE INDEX parked_streams ON "waybill".parked (tenant_id, aggregate_id, turn, id) WHERE parked_at > '-infinity';
CREATE INDEX parked_event ON "waybill".parked (event_id) WHERE parked_at > '-infinity';

-- Every decision, refused ones too, and what came of it. No payloads and no error text.
CREATE TABLE "waybill".audit (
  id              int8 GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  at              timestamptz NOT NULL DEFAULT clock_timestamp(),
  actor           text NOT NULL,
  database_role   text NOT NULL DEFAULT session_user,
  action          text NOT NULL,
  tenant_id       text COLLATE "C" NOT NULL, -- '*' for all tenants
  subject         text NOT NULL,             -- what was acted on, for people to read
  reason          text NOT NULL DEFAULT '',
  outcome         text NOT NULL,
  letter_id       uuid,
  replay_id       uuid,                      -- shared by a decision and its outcomes
  digest          bytea,
  repaired_digest bytea
);
CREATE INDEX audit_letter ON "waybill".audit (letter_id, id) WHERE letter_id IS NOT NULL;
CREATE INDEX audit_tenant ON "waybill".audit (tenant_id, id);

-- Logical replication copies rows but not sequences, and every decision would then
-- meet an ID in use. It runs as its owner, so that no role needs rights on the sequence.
CREATE FUNCTION "waybill".heal_audit() RETURNS void LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET lock_timeout = '1s' AS $waybill$
BEGIN
  IF (SELECT max(id) FROM "waybill".audit) >= (SELECT last_value + is_called::int FROM "waybill".audit_id_seq) THEN
    LOCK TABLE "waybill".audit IN EXCLUSIVE MODE;
    PERFORM setval('"waybill".audit_id_seq', (SELECT max(id) FROM "waybill".audit));
  END IF;
END $waybill$;

-- Whose events up to when must not be stored or applied again. An event that tells
-- no time counts as later: its receipt or its letter recognises a redelivery for good.
CREATE TABLE "waybill".erasures (
  tenant_id    text COLLATE "C" NOT NULL,
  aggregate_id text COLLATE "C" NOT NULL, -- empty for the whole tenant
  erased_at    timestamptz NOT NULL,
  PRIMARY KEY (tenant_id, aggregate_id)
);

-- A transaction that asks keeps a share lock on erasures until it ends. An
-- erasure takes that table exclusively, and so waits for all who got the old answer.
CREATE FUNCTION "waybill".is_erased(tenant text, aggregate text, appended_at timestamptz) RETURNS bool
LANGUAGE plpgsql SET enable_seqscan = off AS $waybill$
BEGIN
  RETURN EXISTS (
    SELECT FROM "waybill".erasures e
    WHERE e.tenant_id = tenant AND e.aggregate_id IN ('', aggregate) AND e.erased_at >= appended_at);
END $waybill$;

INSERT INTO "waybill".migrations (component, version, oldest_code) VALUES ('deadletter', 1, 1);
-- +goose StatementEnd

-- +goose Up
-- +goose StatementBegin
-- One counter per stream. It is never removed: a count that restarted would look like duplicates.
CREATE TABLE "waybill".streams (
  stream        uuid PRIMARY KEY, -- see streams_of
  last_sequence int8 NOT NULL,
  closed        bool NOT NULL,
  source        text COLLATE "C" NOT NULL,
  topic         text COLLATE "C" NOT NULL,
  tenant_id     text COLLATE "C" NOT NULL,
  aggregate_id  text COLLATE "C" NOT NULL
) WITH (fillfactor = 90);

-- The log. Only erasure updates a row. Each attribute is a column, so that
-- change data capture can make a header of it. Empty text means absent.
CREATE TABLE "waybill".events (
  position       int8 GENERATED ALWAYS AS IDENTITY (CACHE 1),
  sequence       int8, -- null if unsequenced
  appended_at    timestamptz NOT NULL DEFAULT clock_timestamp(),
  occurred_at    timestamptz NOT NULL,
  stream         uuid NOT NULL,
  event_version  int4 NOT NULL,
  closes_stream  bool NOT NULL,
  erased         bool NOT NULL DEFAULT false,
  event_id       text COLLATE "C" NOT NULL,
  event_type     text COLLATE "C" NOT NULL,
  source         text COLLATE "C" NOT NULL,
  topic          text COLLATE "C" NOT NULL,
  tenant_id      text COLLATE "C" NOT NULL,
  aggregate_id   text COLLATE "C" NOT NULL,
  content_type   text NOT NULL,
  trace_id       text NOT NULL,
  trace_parent   text NOT NULL,
  trace_state    text NOT NULL,
  correlation_id text NOT NULL,
  causation_id   text NOT NULL,
  metadata       text NOT NULL, -- a JSON object of strings
  data           bytea NOT NULL,
  CONSTRAINT events_position_key PRIMARY KEY (position),
  CONSTRAINT events_event_id_key UNIQUE (event_id),
  CONSTRAINT events_sequence_key UNIQUE (stream, sequence)
);

-- The relay's whole state, in one row. Each checkpoint raises the key, so the
-- live version is last in the index however many dead ones an old snapshot keeps.
CREATE TABLE "waybill".checkpoint (
  id       int8 PRIMARY KEY,
  token    uuid NOT NULL,          -- random, since a failover can reuse an id
  frontier int8 NOT NULL,          -- where the last range of pending starts
  pending  int8multirange NOT NULL -- positions neither published, parked nor retired
);
INSERT INTO "waybill".checkpoint VALUES (0, gen_random_uuid(), 1, '{[1,)}');

-- Every append reads the checkpoint, under the application's planner settings. A query
-- that says WHERE by_index(id) always takes this index, which spares it the "costly" call.
-- Planned on one row, it would otherwise scan all the dead versions that come later.
CREATE FUNCTION "waybill".by_index(int8) RETURNS bool LANGUAGE plpgsql IMMUTABLE COST 1000000 AS $waybill$
BEGIN
  RETURN true;
END $waybill$;
CREATE INDEX checkpoint_newest ON "waybill".checkpoint (id) WHERE "waybill".by_index(id);

-- What one checkpoint recorded as published, within one block of 1024 positions.
-- The arrays run in parallel. Retention finds the events that may go through this table.
CREATE TABLE "waybill".publications (
  block       int8 NOT NULL,   -- its first position
  checkpoint  int8 NOT NULL,
  recorded_at timestamptz NOT NULL DEFAULT now(),
  offsets     int2[] NOT NULL, -- from block
  ages        int4[] NOT NULL, -- microseconds from the broker's answer to recorded_at
  broker_ids  text[] NOT NULL,
  PRIMARY KEY (block, checkpoint)
);
CREATE INDEX publications_age ON "waybill".publications (recorded_at);

CREATE TABLE "waybill".lease (
  one        bool PRIMARY KEY DEFAULT true CHECK (one),
  holder     uuid,
  expires_at timestamptz NOT NULL,
  archives   bool NOT NULL -- whether the last active relay had an archive hook
);
INSERT INTO "waybill".lease (expires_at, archives) VALUES ('-infinity', false);

-- Crash recovery and promotion empty an unlogged table, and a standby cannot read it.
CREATE UNLOGGED TABLE "waybill".boot (
  one   bool PRIMARY KEY DEFAULT true CHECK (one),
  token uuid NOT NULL DEFAULT gen_random_uuid()
);

-- Operators' requests to publish events again. Empty text matches everything.
CREATE TABLE "waybill".republishes (
  id            uuid PRIMARY KEY,
  requested_at  timestamptz NOT NULL DEFAULT now(),
  tenant_id     text COLLATE "C" NOT NULL, -- '*' for all tenants
  source        text COLLATE "C" NOT NULL,
  topic         text COLLATE "C" NOT NULL,
  aggregate_id  text COLLATE "C" NOT NULL,
  since         timestamptz,
  until         timestamptz,
  next_position int8 NOT NULL,
  end_position  int8 NOT NULL,
  events        int8 NOT NULL,
  published     int8 NOT NULL DEFAULT 0,
  rejected      int8 NOT NULL DEFAULT 0,
  failures      int4 NOT NULL DEFAULT 0, -- in a row
  due_at        timestamptz DEFAULT now(), -- null once finished
  finished_at   timestamptz
);

-- The relay's open rows by topic. No other index fits the expression, so a plan
-- made on an empty table cannot pick a wrong one.
CREATE INDEX parked_relay ON "waybill".parked (topic, coalesce(due_at, 'infinity'))
  WHERE owner = 'relay' AND closed_at IS NULL;

-- The first half of a stream's key is a hash of tenant and aggregate alone, so
-- all streams about one aggregate are one range of an index.
CREATE FUNCTION "waybill".streams_of(tenant text, aggregate text, OUT low uuid, OUT high uuid)
LANGUAGE sql STABLE AS $waybill$
  SELECT (half || '0000000000000000')::uuid, (half || 'ffffffffffffffff')::uuid
  FROM left(encode(sha256(convert_to(tenant || chr(10) || aggregate, 'UTF8')), 'hex'), 16) AS half
$waybill$;

-- Guards raise in SQL, because an error in Go would not stop a batch from committing.
CREATE FUNCTION "waybill".fail(code text, message text) RETURNS int8 LANGUAGE plpgsql AS $waybill$
BEGIN
  RAISE USING ERRCODE = code, MESSAGE = message;
END $waybill$;

-- Says why an event cannot have its number. A repeated ID comes first, so that
-- the retry of an append that did commit is told just that.
CREATE FUNCTION "waybill".refuse(id text, stream text[], expected int8, next int8) RETURNS int8
LANGUAGE plpgsql SET enable_seqscan = off AS $waybill$
BEGIN
  IF EXISTS (SELECT FROM "waybill".events WHERE event_id = id) THEN
    RAISE 'event % is already stored', id USING ERRCODE = 'WB001';
  ELSIF next < 1 THEN
    RAISE 'stream % is closed', array_to_string(stream, '/') USING ERRCODE = 'WB002';
  END IF;
  RAISE 'wrong expected sequence: %', json_build_object('expected', expected, 'next', next,
    'stream', json_object('{source,topic,tenantId,aggregateId}', stream)) USING ERRCODE = 'WB003';
END $waybill$;

-- The lowest position that a new event may have.
CREATE FUNCTION "waybill".frontier() RETURNS int8 LANGUAGE plpgsql STABLE SET enable_seqscan = off AS $waybill$
BEGIN
  RETURN (SELECT frontier FROM "waybill".checkpoint ORDER BY id DESC LIMIT 1);
END $waybill$;

-- Moves the sequence past every position in use, if a move or a truncate left it
-- behind. It runs as its owner, so that no role needs rights on the sequence.
CREATE FUNCTION "waybill".heal_sequence() RETURNS bool LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET lock_timeout = '1s' AS $waybill$
DECLARE
  used int8 := greatest((SELECT max(position) FROM "waybill".events), "waybill".frontier() - 1);
BEGIN
  PERFORM "waybill".heal_audit();
  IF used < (SELECT last_value + is_called::int FROM "waybill".events_position_seq) THEN
    RETURN false;
  END IF;
  LOCK TABLE "waybill".events IN EXCLUSIVE MODE;
  PERFORM setval('"waybill".events_position_seq', greatest(used,
    (SELECT max(position) FROM "waybill".events), (SELECT last_value FROM "waybill".events_position_seq)));
  RETURN true;
END $waybill$;

-- The start time alone would survive a crash of a backend, and the token a restore in place.
CREATE FUNCTION "waybill".server() RETURNS text LANGUAGE plpgsql STABLE AS $waybill$
BEGIN
  RETURN concat(extract(epoch FROM pg_postmaster_start_time()), '/', (SELECT token FROM "waybill".boot),
    '/', pg_relation_filenode('"waybill".boot'));
END $waybill$;

CREATE FUNCTION "waybill".require_server(expected text) RETURNS void LANGUAGE plpgsql STABLE AS $waybill$
BEGIN
  IF "waybill".server() <> expected THEN
    RAISE 'the server has restarted or been replaced' USING ERRCODE = 'WB010';
  END IF;
END $waybill$;

-- An event as the relay reads it. Every column costs both sides time, so the texts
-- travel as one, with a control character between them, which none may contain.
CREATE TYPE "waybill".log_record AS (position int8, erased bool, sequence int8, appended_at timestamptz,
  occurred_at timestamptz, event_version int4, closes_stream bool, texts text, data bytea);

-- The events at the wanted positions, in order, from one snapshot (it is STABLE).
-- The settings keep it an ordered index scan whatever the statistics say.
CREATE FUNCTION "waybill".read_events(wanted int8multirange, max_rows int4, max_bytes int8, server text)
RETURNS SETOF "waybill".log_record LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET work_mem = '16MB'
SET plan_cache_mode = force_generic_plan AS $waybill$
DECLARE
  event "waybill".log_record;
BEGIN
  IF server <> '' THEN
    PERFORM "waybill".require_server(server);
  END IF;
  FOR event IN
    SELECT e.* FROM unnest(wanted) AS span CROSS JOIN LATERAL (
      SELECT position, erased, coalesce(sequence, 0), appended_at, occurred_at, event_version, closes_stream,
        concat_ws(chr(31), event_id, event_type, source, topic, tenant_id, aggregate_id, content_type,
          trace_id, trace_parent, trace_state, correlation_id, causation_id, metadata), data
      FROM "waybill".events
      WHERE position >= lower(span) AND position < coalesce(upper(span), 9223372036854775807)
      ORDER BY position LIMIT max_rows) AS e
    LIMIT max_rows
  LOOP
    RETURN NEXT event;
    max_bytes := max_bytes - octet_length(event.data) - octet_length(event.texts);
    EXIT WHEN max_bytes <= 0;
  END LOOP;
END $waybill$;

-- Each topic in which the relay has open rows, and the seconds until the first is due.
CREATE FUNCTION "waybill".parked_topics() RETURNS TABLE (name text, due_in float8) LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $waybill$
BEGIN
  name := '';
  LOOP
    SELECT topic, extract(epoch FROM due_at - now()) INTO name, due_in
    FROM "waybill".parked WHERE owner = 'relay' AND closed_at IS NULL AND topic > name COLLATE "C"
    ORDER BY topic, coalesce(due_at, 'infinity') LIMIT 1;
    EXIT WHEN NOT FOUND;
    RETURN NEXT;
  END LOOP;
END $waybill$;

-- One bounded piece of an erasure. Call it from position 0 until next_position is
-- null. An empty aggregate means the whole tenant.
CREATE FUNCTION "waybill".erase_events(tenant text, aggregate text, erased_at timestamptz, after_position int8)
RETURNS TABLE (erased int8, next_position int8) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $waybill$
DECLARE
  size CONSTANT int4 := 2000;
  piece int8[];
BEGIN
  IF aggregate <> '' AND after_position = 0 THEN
    piece := ARRAY(
      SELECT e.position FROM "waybill".streams_of(tenant, aggregate) AS k
      CROSS JOIN LATERAL (SELECT position FROM "waybill".events WHERE stream BETWEEN k.low AND k.high LIMIT size) AS e);
  END IF;
  -- A tenant, or an aggregate too large for one piece, takes a walk through the log.
  IF piece IS NULL OR cardinality(piece) = size THEN
    piece := ARRAY(SELECT position FROM "waybill".events WHERE position > after_position ORDER BY position LIMIT size);
    next_position := piece[size];
  END IF;
  UPDATE "waybill".events AS e SET erased = true, data = '', metadata = '', content_type = '', occurred_at = appended_at,
    trace_id = '', trace_parent = '', trace_state = '', correlation_id = '', causation_id = ''
  WHERE position = ANY (piece) AND tenant_id = tenant AND aggregate IN ('', aggregate_id)
    AND appended_at <= erased_at AND NOT e.erased;
  GET DIAGNOSTICS erased = ROW_COUNT;
  RETURN NEXT;
END $waybill$;

INSERT INTO "waybill".migrations (component, version, oldest_code) VALUES ('outbox', 1, 1);
-- +goose StatementEnd

-- +goose Up
-- +goose StatementBegin
CREATE TABLE "waybill".consumers (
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
CREATE TABLE "waybill".replicas (
  id       uuid PRIMARY KEY,
  consumer text COLLATE "C" NOT NULL,
  seen_at  timestamptz NOT NULL
);

CREATE TABLE "waybill".pauses (
  consumer  text COLLATE "C" NOT NULL,
  tenant_id text COLLATE "C" NOT NULL, -- '*' for the whole consumer
  paused_at timestamptz NOT NULL DEFAULT now(),
  PRIMARY KEY (consumer, tenant_id)
);

-- How far each consumer is in each stream. Its row lock puts a stream's work in order.
CREATE TABLE "waybill".positions (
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
CREATE INDEX positions_closed ON "waybill".positions (consumer, closed_at) WHERE closed_at IS NOT NULL;

CREATE TABLE "waybill".receipts (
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
CREATE INDEX receipts_number ON "waybill".receipts (line, sequence) WHERE sequence > 0;
CREATE INDEX receipts_age ON "waybill".receipts (consumer, applied_at) WHERE appended_at IS NOT NULL;

-- Claims a receipt for each event, then reads what else is known of them, in
-- their order. The caller holds the streams' positions. It returns no rows in
-- the usual case: all claimed and new, and nothing parked, paused, erased or expired.
CREATE FUNCTION "waybill".claim_events(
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
    INSERT INTO "waybill".receipts (line, sequence, appended_at, event_id, consumer, tenant_id, source, digest, result)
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
    SELECT FROM "waybill".parked WHERE id = ANY (letters)
    UNION ALL SELECT FROM "waybill".parked WHERE line = ANY (lines)
    UNION ALL SELECT FROM "waybill".pauses WHERE consumer = me AND (tenant_id = '*' OR tenant_id = ANY (tenants))
    UNION ALL SELECT FROM "waybill".erasures WHERE tenant_id = ANY (tenants) AND erased_at >= ANY (appended)
    UNION ALL SELECT FROM "waybill".consumers WHERE name = me AND pruned_through >= ANY (appended)
    UNION ALL SELECT FROM (SELECT unnest(lines), unnest(sequences)) AS e(line, sequence)
      WHERE e.sequence > 0 AND e.sequence <= (SELECT previous_sequence FROM "waybill".positions WHERE line = e.line)
  ) THEN
    RETURN;
  END IF;

  RETURN QUERY
  SELECT mine.claimed, receipt.digest, receipt.waived IS TRUE,
    e.sequence > 0 AND (
      SELECT true FROM "waybill".receipts r
      WHERE r.line = e.line AND r.sequence = e.sequence AND r.sequence > 0
        AND r.digest NOT IN (SELECT unnest(claims)) LIMIT 1) IS TRUE,
    -- Appended after the position had passed its number? The second allows for a clock that was set back.
    e.sequence > 0 AND mine.claimed AND (
      SELECT e.appended_at > greatest(c.pruned_through, interval '1 second' + coalesce((
        SELECT r.appended_at FROM "waybill".receipts r
        WHERE r.line = e.line AND r.sequence > e.sequence AND r.sequence > 0 AND r.digest NOT IN (SELECT unnest(claims))
        ORDER BY r.sequence LIMIT 1), p.moved_at))
      FROM "waybill".positions p, "waybill".consumers c
      WHERE p.line = e.line AND e.sequence <= p.previous_sequence AND c.name = me) IS TRUE,
    coalesce(letter.revision, 0), coalesce(letter.state, ''), coalesce(letter.cause, ''), letter.blocks IS TRUE,
    -- These two are read once for each stream, since dead rows pile up at the front of a line.
    -- The first leaves out the group's own rows: the caller knows what becomes of them.
    coalesce(CASE WHEN e.line IS DISTINCT FROM lines[e.n - 1] THEN (
      SELECT p.turn FROM "waybill".parked p
      WHERE p.line = e.line AND p.state <> 'waived' AND p.id NOT IN (SELECT unnest(letters))
      ORDER BY p.turn LIMIT 1) END, 0),
    e.line IS DISTINCT FROM lines[e.n - 1]
      AND (SELECT true FROM "waybill".parked p WHERE p.line = e.line ORDER BY p.turn LIMIT 1) IS TRUE,
    letter.revision IS NOT NULL AND (
      SELECT true FROM "waybill".parked p
      WHERE p.line = e.line AND p.turn = e.sequence AND p.id <> e.letter
        AND p.state <> 'waived' AND p.request IS DISTINCT FROM 'waive' LIMIT 1) IS TRUE,
    -- The lock makes a resume wait for whatever this transaction parks.
    (SELECT true FROM "waybill".pauses WHERE consumer = me AND tenant_id IN ('*', e.tenant) LIMIT 1 FOR KEY SHARE) IS TRUE,
    (SELECT true FROM "waybill".erasures WHERE tenant_id = e.tenant LIMIT 1) IS TRUE
      AND "waybill".is_erased(e.tenant, e.aggregate, e.appended_at),
    (e.appended_at <= (SELECT pruned_through FROM "waybill".consumers WHERE name = me)) IS TRUE
  FROM unnest(letters, lines, sequences, ids, sources, tenants, aggregates, digests, appended) WITH ORDINALITY
    AS e(letter, line, sequence, id, source, tenant, aggregate, digest, appended_at, n)
  CROSS JOIN LATERAL (SELECT e.digest IN (SELECT unnest(claims)) AS claimed OFFSET 0) mine
  LEFT JOIN LATERAL (
    SELECT r.digest, r.result = 'waived' AND r.line = e.line AND r.sequence = e.sequence AS waived
    FROM "waybill".receipts r
    WHERE NOT mine.claimed AND r.event_id = e.id AND r.consumer = me AND r.tenant_id = e.tenant AND r.source = e.source
    LIMIT 1) receipt ON true
  LEFT JOIN LATERAL (
    SELECT p.revision, p.state, p.cause, p.line IS NOT NULL AND p.state <> 'waived' AS blocks
    FROM "waybill".parked p WHERE p.id = e.letter FOR UPDATE) letter ON true
  ORDER BY e.n;
END $waybill$;

-- A group's receipts are claimed before its handlers run, so a handler's own
-- COMMIT would lose events. A held cursor over this function makes it fail.
CREATE FUNCTION "waybill".refuse_commit() RETURNS bool LANGUAGE plpgsql AS $waybill$
BEGIN
  RAISE 'a handler must not commit: return nil, and the consumer will' USING ERRCODE = 'invalid_transaction_termination';
END $waybill$;

INSERT INTO "waybill".migrations (component, version, oldest_code) VALUES ('inbox', 1, 1);
-- +goose StatementEnd

CREATE TABLE effects (n int8 GENERATED ALWAYS AS IDENTITY, aggregate text, data text);

DELETE FROM public.effects;
INSERT INTO public.effects (n, aggregate, data) OVERRIDING SYSTEM VALUE VALUES
('2', 'closed', 'closed1'),
('3', 'delayed', 'delayed1'),
('4', 'dropped', 'dropped2'),
('5', 'loose', 'loose1'),
('6', 'plain', 'plain1'),
('7', 'waived', 'waived2'),
('8', 'replayed', 'replayed1');

DELETE FROM waybill.audit;
INSERT INTO waybill.audit (id, at, actor, database_role, action, tenant_id, subject, reason, outcome, letter_id, replay_id, digest, repaired_digest) OVERRIDING SYSTEM VALUE VALUES
('1', '2020-01-01 00:00:00+00', 'operator', 'postgres', 'waive', 'tn-a', 'dropped1', 'a test', 'requested', '9ab1d6cc-1a11-3d9d-548e-b64a2195a9ad', 'e468fbbc-c1d8-4c09-acdb-aa84db785f9f', E'\\xb80df7be9d440aee5297fb2068bd3ac51a403c2237483892684a567bc331c8f9', NULL),
('2', '2020-01-01 00:00:00+00', 'relay', 'postgres', 'outcome', 'tn-a', 'dropped1', '', 'waived', '9ab1d6cc-1a11-3d9d-548e-b64a2195a9ad', 'e468fbbc-c1d8-4c09-acdb-aa84db785f9f', E'\\xb80df7be9d440aee5297fb2068bd3ac51a403c2237483892684a567bc331c8f9', NULL),
('3', '2020-01-01 00:00:00+00', 'operator', 'postgres', 'replay', 'tn-a', 'replayed1', 'a test', 'requested', '55a20f7c-aa81-8977-0c9b-8038f419a7d4', '006eb21d-40fb-4535-8d3c-226c06f80b41', E'\\x137216eabac2146c3f70d441176f9ab26e66aa2c6dc8e8e4d74d00f27f88ecdd', NULL),
('4', '2020-01-01 00:00:00+00', 'operator', 'postgres', 'waive', 'tn-a', 'waived1', 'a test', 'requested', 'e8451bac-e75c-aca1-d050-205b77fed681', '10776201-3067-4d50-8a9c-e05052269796', E'\\xf0bb79207e8a18baf7b55e193fd46f596be84fe5384979e170c02de6a3e4ee5b', NULL),
('5', '2020-01-01 00:00:00+00', 'ledger', 'postgres', 'outcome', 'tn-a', 'waived1', '', 'waived', 'e8451bac-e75c-aca1-d050-205b77fed681', '10776201-3067-4d50-8a9c-e05052269796', E'\\xf0bb79207e8a18baf7b55e193fd46f596be84fe5384979e170c02de6a3e4ee5b', NULL),
('6', '2020-01-01 00:00:00+00', 'ledger', 'postgres', 'outcome', 'tn-a', 'replayed1', '', 'applied', '55a20f7c-aa81-8977-0c9b-8038f419a7d4', '006eb21d-40fb-4535-8d3c-226c06f80b41', E'\\x137216eabac2146c3f70d441176f9ab26e66aa2c6dc8e8e4d74d00f27f88ecdd', NULL),
('7', '2020-01-01 00:00:00+00', 'operator', 'postgres', 'repair', 'tn-a', 'mended1', 'a test', 'requested', 'e2a1dee5-a628-f707-94af-1918732ad0cb', '98472dec-9b2e-4970-8c0a-8f5f34be2885', E'\\x518151c76a23209f0a6174343f9c7d72a5f1b6fd1d152580f80368212b346fb2', NULL);

DELETE FROM waybill.boot;
INSERT INTO waybill.boot (one, token) OVERRIDING SYSTEM VALUE VALUES
('true', '1388cd00-0935-4aa0-bbb2-85e7cf91fa58');

DELETE FROM waybill.checkpoint;
INSERT INTO waybill.checkpoint (id, token, frontier, pending) OVERRIDING SYSTEM VALUE VALUES
('2', 'c64a0505-8382-47cf-92e2-d2f1a64b75af', '22', '{[1,2),[22,)}');

DELETE FROM waybill.consumers;
INSERT INTO waybill.consumers (name, topics, keep_receipts, keep_closed_letters, pruned_through, duplicates, last_applied_at, lag) OVERRIDING SYSTEM VALUE VALUES
('ledger', '{orders}', '720:00:00', '168:00:00', NULL, '0', NULL, NULL);

DELETE FROM waybill.erasures;
DELETE FROM waybill.events;
INSERT INTO waybill.events ("position", sequence, appended_at, occurred_at, stream, event_version, closes_stream, erased, event_id, event_type, source, topic, tenant_id, aggregate_id, content_type, trace_id, trace_parent, trace_state, correlation_id, causation_id, metadata, data) OVERRIDING SYSTEM VALUE VALUES
('1', '1', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', 'e95ad477-276c-7b9c-7b03-8bd5d04be72e', '1', 'false', 'false', 'hole1', 'Noted', 'shop', 'orders', 'tn-a', 'hole', 'application/json', '', '', '', '', '', '', E'\\x22686f6c653122'),
('10', '2', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', '47afa6e3-7121-4d42-ee7e-56e22812076b', '1', 'false', 'false', 'unavailable2', 'Noted', 'shop', 'orders', 'tn-a', 'unavailable', 'application/json', '', '', '', '', '', '', E'\\x22756e617661696c61626c653222'),
('11', '1', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', 'bb6cbf8e-0f8d-4d19-9f05-c990a85e126c', '1', 'false', 'false', 'delayed1', 'Noted', 'shop', 'orders', 'tn-a', 'delayed', 'application/json', '', '', '', '', '', '', E'\\x2264656c617965643122'),
('12', '1', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', '4802cef9-03a4-f5fb-1e5e-8f7b7cadce5e', '1', 'false', 'false', 'dropped1', 'Noted', 'shop', 'orders', 'tn-a', 'dropped', 'application/json', '', '', '', '', '', '', E'\\x2264726f707065643122'),
('13', '2', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', '4802cef9-03a4-f5fb-1e5e-8f7b7cadce5e', '1', 'false', 'false', 'dropped2', 'Noted', 'shop', 'orders', 'tn-a', 'dropped', 'application/json', '', '', '', '', '', '', E'\\x2264726f707065643222'),
('14', '1', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', '2df0d084-6ba2-6ead-ba48-9aa907d4b408', '1', 'false', 'false', 'failing1', 'Noted', 'shop', 'orders', 'tn-a', 'failing', 'application/json', '', '', '', '', '', '', E'\\x226661696c696e673122'),
('15', '2', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', '2df0d084-6ba2-6ead-ba48-9aa907d4b408', '1', 'false', 'false', 'failing2', 'Noted', 'shop', 'orders', 'tn-a', 'failing', 'application/json', '', '', '', '', '', '', E'\\x226661696c696e673222'),
('16', '1', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', 'd2ef4f7e-1831-fb26-8064-350a7a179558', '1', 'false', 'false', 'replayed1', 'Noted', 'shop', 'orders', 'tn-a', 'replayed', 'application/json', '', '', '', '', '', '', E'\\x227265706c617965643122'),
('17', '1', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', '6c8f2237-1e4b-035a-814b-e801bca9b6ec', '1', 'false', 'false', 'waived1', 'Noted', 'shop', 'orders', 'tn-a', 'waived', 'application/json', '', '', '', '', '', '', E'\\x227761697665643122'),
('18', '2', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', '6c8f2237-1e4b-035a-814b-e801bca9b6ec', '1', 'false', 'false', 'waived2', 'Noted', 'shop', 'orders', 'tn-a', 'waived', 'application/json', '', '', '', '', '', '', E'\\x227761697665643222'),
('19', '1', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', '4ec0912a-88af-4790-ecd8-bc6ef4fa50f4', '1', 'false', 'false', 'mended1', 'Noted', 'shop', 'orders', 'tn-a', 'mended', 'application/json', '', '', '', '', '', '', E'\\x226d656e6465643122'),
('2', '1', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', 'ae00a257-6c5a-1a2d-2295-db428895dc54', '1', 'true', 'false', 'closed1', 'Noted', 'shop', 'orders', 'tn-a', 'closed', 'application/json', '', '', '', '', '', '', E'\\x22636c6f7365643122'),
('20', '1', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', 'e87434ca-f0f4-cded-870e-782de0ce26ee', '1', 'false', 'false', 'gap1', 'Noted', 'shop', 'orders', 'tn-a', 'gap', 'application/json', '', '', '', '', '', '', E'\\x226761703122'),
('21', '2', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', 'e87434ca-f0f4-cded-870e-782de0ce26ee', '1', 'false', 'false', 'gap2', 'Noted', 'shop', 'orders', 'tn-a', 'gap', 'application/json', '', '', '', '', '', '', E'\\x226761703222'),
('22', '2', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', '12b729f7-04d4-beb7-3c20-fdc088af941c', '1', 'false', 'false', 'plain2', 'Noted', 'shop', 'orders', 'tn-a', 'plain', 'application/json', '', '', '', '', '', '{"suffix":" é%"}', E'\\x22706c61696e3222'),
('3', NULL, '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', '17d062fd-57b7-15dd-ca3f-b485c349be2e', '1', 'false', 'false', 'loose1', 'Noted', 'shop', 'orders', 'tn-a', 'loose', 'application/json', '', '', '', '', '', '', E'\\x226c6f6f73653122'),
('4', '1', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', 'b938e152-eb31-6c6a-63b4-1a03fced570d', '1', 'false', 'false', 'poison1', 'Noted', 'shop', 'orders', 'tn-a', 'poison', 'application/json', '', '', '', '', '', '', E'\\x22706f69736f6e3122'),
('5', '2', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', 'b938e152-eb31-6c6a-63b4-1a03fced570d', '1', 'false', 'false', 'poison2', 'Noted', 'shop', 'orders', 'tn-a', 'poison', 'application/json', '', '', '', '', '', '{"suffix":" é%"}', E'\\x22706f69736f6e3222'),
('6', '1', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', '34d1eab8-0a19-0b47-f150-070704d3d514', '1', 'false', 'false', 'refused1', 'Noted', 'shop', 'orders', 'tn-a', 'refused', 'application/json', '', '', '', '', '', '', E'\\x22726566757365643122'),
('7', '2', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', '34d1eab8-0a19-0b47-f150-070704d3d514', '1', 'false', 'false', 'refused2', 'Noted', 'shop', 'orders', 'tn-a', 'refused', 'application/json', '', '', '', '', '', '{"suffix":" é%"}', E'\\x22726566757365643222'),
('8', '1', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', '12b729f7-04d4-beb7-3c20-fdc088af941c', '1', 'false', 'false', 'plain1', 'Noted', 'shop', 'orders', 'tn-a', 'plain', 'application/json', '', '', '', '', '', '', E'\\x22706c61696e3122'),
('9', '1', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', '47afa6e3-7121-4d42-ee7e-56e22812076b', '1', 'false', 'false', 'unavailable1', 'Noted', 'shop', 'orders', 'tn-a', 'unavailable', 'application/json', '', '', '', '', '', '', E'\\x22756e617661696c61626c653122');

DELETE FROM waybill.lease;
INSERT INTO waybill.lease (one, holder, expires_at, archives) OVERRIDING SYSTEM VALUE VALUES
('true', NULL, '2020-01-01 00:00:00+00', 'false');

DELETE FROM waybill.migrations;
INSERT INTO waybill.migrations (component, version, oldest_code, applied_at) OVERRIDING SYSTEM VALUE VALUES
('deadletter', '1', '1', '2020-01-01 00:00:00+00'),
('inbox', '1', '1', '2020-01-01 00:00:00+00'),
('outbox', '1', '1', '2020-01-01 00:00:00+00');

DELETE FROM waybill.parked;
INSERT INTO waybill.parked (id, owner, revision, state, cause, due_at, line, turn, source, topic, tenant_id, aggregate_id, sequence, closes_stream, event_id, event_type, event_version, trace_id, appended_at, digest, expected_sequence, message, body, repair_headers, repair_body, repair_version, repaired, attempts, deferrals, crashes, history, request, replay_id, parked_at, closed_at) OVERRIDING SYSTEM VALUE VALUES
('0c187606-69c2-a3b4-f17e-01f0c6c49c22', 'relay', '1', 'quarantined', 'PUBLISH_REJECTED', NULL, 'bc6e4cef-04d2-dc51-ae12-2686dbf5150c', '6', 'shop', 'orders', 'tn-a', 'refused', '1', 'false', 'refused1', 'Noted', '1', '', '2020-01-01 00:00:00+00', E'\\x2957433b1e7b632e5effc169ce25a833b5aa340bb392e0bf7f2c51d7aac1de77', '0', '{"id":"435edd06-6ec8-5670-5c17-fe6334d31da7","topic":"orders","key":"tn-a%2Frefused","headers":{"ce_aggregatesequence":"1","ce_appendedat":"2020-01-01T00:00:00Z","ce_eventversion":"1","ce_id":"refused1","ce_source":"shop","ce_specversion":"1.0","ce_subject":"refused","ce_tenantid":"tn-a","ce_time":"2020-01-01T00:00:00Z","ce_type":"Noted","content-type":"application%2Fjson"}}', E'\\x22726566757365643122', NULL, NULL, NULL, 'false', '1', '0', '0', '[{"at": "2027-01-04T13:36:08.756342+00:00", "cause": "PUBLISH_REJECTED", "error": "message rejected"}]', NULL, NULL, '2020-01-01 00:00:00+00', NULL),
('0c7ab6cd-fc57-2c91-3fd5-645aac4eb3f7', 'ledger', '1', 'waiting', 'BEHIND', NULL, 'e60f438d-69d5-26f4-c8c0-cec7bddf1df1', '2', 'shop', 'orders', 'tn-a', 'failing', '2', 'false', 'failing2', 'Noted', '1', '', '2020-01-01 00:00:00+00', E'\\xe84b6f4c253cd37a290ed41aaea6332913c214455b6d2a990d50bd0389247274', '1', '{"id":"e3f28d99-be5e-7714-3154-00725a29ea36","topic":"orders","key":"tn-a%2Ffailing","origin":"orders%2F6","headers":{"ce_aggregatesequence":"2","ce_appendedat":"2020-01-01T00:00:00Z","ce_eventversion":"1","ce_id":"failing2","ce_source":"shop","ce_specversion":"1.0","ce_subject":"failing","ce_tenantid":"tn-a","ce_time":"2020-01-01T00:00:00Z","ce_type":"Noted","content-type":"application%2Fjson"}}', E'\\x226661696c696e673222', NULL, NULL, NULL, 'false', '0', '0', '0', '[]', NULL, NULL, '2020-01-01 00:00:00+00', NULL),
('22952b3a-619e-b253-e68f-621b99fee4d2', 'relay', '1', 'waiting', 'BEHIND', NULL, 'bc6e4cef-04d2-dc51-ae12-2686dbf5150c', '7', 'shop', 'orders', 'tn-a', 'refused', '2', 'false', 'refused2', 'Noted', '1', '', '2020-01-01 00:00:00+00', E'\\x2aa7e2f4a37557a0a181585de9cebbeba13fba471a1c5dfa602ec3b7358072a0', '0', '{"id":"06a0f21b-e212-8822-5b8a-0a0a1aadd39a","topic":"orders","key":"tn-a%2Frefused","headers":{"ce_aggregatesequence":"2","ce_appendedat":"2020-01-01T00:00:00Z","ce_eventversion":"1","ce_id":"refused2","ce_metadata":"%7B%22suffix%22:%22%20%C3%A9%25%22%7D","ce_source":"shop","ce_specversion":"1.0","ce_subject":"refused","ce_tenantid":"tn-a","ce_time":"2020-01-01T00:00:00Z","ce_type":"Noted","content-type":"application%2Fjson"}}', E'\\x22726566757365643222', NULL, NULL, NULL, 'false', '0', '0', '0', '[]', NULL, NULL, '2020-01-01 00:00:00+00', NULL),
('3293c04e-efbd-ebc9-f92f-ed0203d7b9de', 'relay', '1', 'waiting', 'BEHIND', NULL, '2e0abbe9-aeb0-06cd-c7bd-5c8d4aa6a296', '10', 'shop', 'orders', 'tn-a', 'unavailable', '2', 'false', 'unavailable2', 'Noted', '1', '', '2020-01-01 00:00:00+00', E'\\xc4c1b4d83c6693fb909580126441a398fb7618701a16be9f0e2e142440cb3709', '0', '{"id":"b505539c-880f-10c9-4e33-c811aed5f24d","topic":"orders","key":"tn-a%2Funavailable","headers":{"ce_aggregatesequence":"2","ce_appendedat":"2020-01-01T00:00:00Z","ce_eventversion":"1","ce_id":"unavailable2","ce_source":"shop","ce_specversion":"1.0","ce_subject":"unavailable","ce_tenantid":"tn-a","ce_time":"2020-01-01T00:00:00Z","ce_type":"Noted","content-type":"application%2Fjson"}}', E'\\x22756e617661696c61626c653222', NULL, NULL, NULL, 'false', '0', '0', '0', '[]', NULL, NULL, '2020-01-01 00:00:00+00', NULL),
('3de5a458-e8f1-ca15-beb6-8f2abf8be837', 'ledger', '1', 'quarantined', 'SEQUENCE_GAP', NULL, '89167ed2-d1e3-23f1-5924-c1aa3b02c328', '2', 'shop', 'orders', 'tn-a', 'gap', '2', 'false', 'gap2', 'Noted', '1', '', '2020-01-01 00:00:00+00', E'\\x8bb009878c14d6e367b69ea9a1490db3ee1b0c796ad520e70c2078f94f5c8f5c', '1', '{"id":"4a98bde7-f3f4-2b34-bb35-5f59296cba8c","topic":"orders","key":"tn-a%2Fgap","origin":"orders%2F12","headers":{"ce_aggregatesequence":"2","ce_appendedat":"2020-01-01T00:00:00Z","ce_eventversion":"1","ce_id":"gap2","ce_source":"shop","ce_specversion":"1.0","ce_subject":"gap","ce_tenantid":"tn-a","ce_time":"2020-01-01T00:00:00Z","ce_type":"Noted","content-type":"application%2Fjson"}}', E'\\x226761703222', NULL, NULL, NULL, 'false', '0', '0', '0', '[{"at": "2027-01-04T13:36:08.812007+00:00", "cause": "SEQUENCE_GAP", "error": "expected sequence 1, observed 2"}]', NULL, NULL, '2020-01-01 00:00:00+00', NULL),
('5260571d-bb12-5ba2-dab5-2a2a1729b8f6', 'ledger', '1', 'retrying', 'HANDLER_FAILED', '2020-01-01 00:00:00+00', 'e60f438d-69d5-26f4-c8c0-cec7bddf1df1', '1', 'shop', 'orders', 'tn-a', 'failing', '1', 'false', 'failing1', 'Noted', '1', '', '2020-01-01 00:00:00+00', E'\\x3f6eba7bb554e15c5ac958369b62a09f338619125b4b80e767f7b27d5f84835c', '1', '{"id":"da556aa1-7cc2-80c1-954e-921cad1626ee","topic":"orders","key":"tn-a%2Ffailing","origin":"orders%2F5","headers":{"ce_aggregatesequence":"1","ce_appendedat":"2020-01-01T00:00:00Z","ce_eventversion":"1","ce_id":"failing1","ce_source":"shop","ce_specversion":"1.0","ce_subject":"failing","ce_tenantid":"tn-a","ce_time":"2020-01-01T00:00:00Z","ce_type":"Noted","content-type":"application%2Fjson"}}', E'\\x226661696c696e673122', NULL, NULL, NULL, 'false', '1', '0', '0', '[{"at": "2027-01-04T13:36:08.814147+00:00", "cause": "HANDLER_FAILED", "error": "it is down"}]', NULL, NULL, '2020-01-01 00:00:00+00', NULL),
('55a20f7c-aa81-8977-0c9b-8038f419a7d4', 'ledger', '3', 'resolved', 'PERMANENT_FAILURE', NULL, NULL, '1', 'shop', 'orders', 'tn-a', 'replayed', '1', 'false', 'replayed1', 'Noted', '1', '', '2020-01-01 00:00:00+00', E'\\x137216eabac2146c3f70d441176f9ab26e66aa2c6dc8e8e4d74d00f27f88ecdd', '1', '{"id":"fbaff40e-c369-f44a-2f8c-32e27efddbde","topic":"orders","key":"tn-a%2Freplayed","origin":"orders%2F7","headers":{"ce_aggregatesequence":"1","ce_appendedat":"2020-01-01T00:00:00Z","ce_eventversion":"1","ce_id":"replayed1","ce_source":"shop","ce_specversion":"1.0","ce_subject":"replayed","ce_tenantid":"tn-a","ce_time":"2020-01-01T00:00:00Z","ce_type":"Noted","content-type":"application%2Fjson"}}', E'\\x227265706c617965643122', NULL, NULL, NULL, 'false', '1', '0', '0', '[{"at": "2027-01-04T13:36:08.814696+00:00", "cause": "PERMANENT_FAILURE", "error": "it is down"}]', NULL, '006eb21d-40fb-4535-8d3c-226c06f80b41', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00'),
('86452556-415b-0f35-1ba9-6a2932b13f81', 'ledger', '1', 'quarantined', 'MALFORMED', NULL, NULL, '0', '', 'orders', '', '', '0', 'false', '', '', '1', '', NULL, E'\\xa4374966289656d0efc048f4708746779b49fe8b048631683449b9345d520b4d', '0', '{"topic":"orders","key":"junk","headers":{"odd":"%00%FF%25%27"}}', E'\\x00ff5c', NULL, NULL, NULL, 'false', '0', '0', '0', E'[{"at": "2027-01-04T13:36:08.778967+00:00", "cause": "MALFORMED", "error": "invalid event: body: is not a JSON object (byte 1: invalid character ''\\\\x00'' looking for beginning of value): if it is not meant to be a CloudEvent in structured mode, send the ce_ headers or set the consumer''s Codec"}]', NULL, NULL, '2020-01-01 00:00:00+00', NULL),
('96d4f490-d449-d0c9-f0a2-806fdf7a78ca', 'ledger', '1', 'quarantined', 'PERMANENT_FAILURE', NULL, '4fe38ba9-dc7e-6d74-f0aa-971ef9ad485d', '1', 'shop', 'orders', 'tn-a', 'poison', '1', 'false', 'poison1', 'Noted', '1', '', '2020-01-01 00:00:00+00', E'\\x1cfdde3e2c811f9a815241bba781e91a9a7671ec69e1cd02f54bd27b8ec38e0f', '1', '{"id":"2982de78-fa27-bf9a-65f0-5808d901b185","topic":"orders","key":"tn-a%2Fpoison","origin":"orders%2F2","headers":{"ce_aggregatesequence":"1","ce_appendedat":"2020-01-01T00:00:00Z","ce_eventversion":"1","ce_id":"poison1","ce_source":"shop","ce_specversion":"1.0","ce_subject":"poison","ce_tenantid":"tn-a","ce_time":"2020-01-01T00:00:00Z","ce_type":"Noted","content-type":"application%2Fjson"}}', E'\\x22706f69736f6e3122', NULL, NULL, NULL, 'false', '1', '0', '0', '[{"at": "2027-01-04T13:36:08.810979+00:00", "cause": "PERMANENT_FAILURE", "error": "it is down"}]', NULL, NULL, '2020-01-01 00:00:00+00', NULL),
('9ab1d6cc-1a11-3d9d-548e-b64a2195a9ad', 'relay', '3', 'waived', 'PUBLISH_REJECTED', NULL, NULL, '12', 'shop', 'orders', 'tn-a', 'dropped', '1', 'false', 'dropped1', 'Noted', '1', '', '2020-01-01 00:00:00+00', E'\\xb80df7be9d440aee5297fb2068bd3ac51a403c2237483892684a567bc331c8f9', '0', '{"id":"27b724c2-4326-9bba-f766-e126653a2375","topic":"orders","key":"tn-a%2Fdropped","headers":{"ce_aggregatesequence":"1","ce_appendedat":"2020-01-01T00:00:00Z","ce_eventversion":"1","ce_id":"dropped1","ce_source":"shop","ce_specversion":"1.0","ce_subject":"dropped","ce_tenantid":"tn-a","ce_time":"2020-01-01T00:00:00Z","ce_type":"Noted","content-type":"application%2Fjson"}}', E'\\x2264726f707065643122', NULL, NULL, NULL, 'false', '1', '0', '0', '[{"at": "2027-01-04T13:36:08.757775+00:00", "cause": "PUBLISH_REJECTED", "error": "message rejected"}]', NULL, 'e468fbbc-c1d8-4c09-acdb-aa84db785f9f', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00'),
('d2ed9afb-dcd6-46d8-7990-3cd191813206', 'relay', '2', 'resolved', 'PUBLISH_FAILED', NULL, NULL, '11', 'shop', 'orders', 'tn-a', 'delayed', '1', 'false', 'delayed1', 'Noted', '1', '', '2020-01-01 00:00:00+00', E'\\x97b125e2958dcefb8fab7eea0ad6a78382dbb07e2e12c3934f8521d187e407a1', '0', '{"id":"de91b041-d04c-d633-100c-ccae36d77e4b","topic":"orders","key":"tn-a%2Fdelayed","headers":{"ce_aggregatesequence":"1","ce_appendedat":"2020-01-01T00:00:00Z","ce_eventversion":"1","ce_id":"delayed1","ce_source":"shop","ce_specversion":"1.0","ce_subject":"delayed","ce_tenantid":"tn-a","ce_time":"2020-01-01T00:00:00Z","ce_type":"Noted","content-type":"application%2Fjson"}}', E'\\x2264656c617965643122', NULL, NULL, NULL, 'false', '0', '1', '0', '[{"at": "2027-01-04T13:36:08.757573+00:00", "cause": "PUBLISH_FAILED", "error": "it is down"}]', NULL, NULL, '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00'),
('e2a1dee5-a628-f707-94af-1918732ad0cb', 'ledger', '2', 'quarantined', 'PERMANENT_FAILURE', '2020-01-01 00:00:00+00', 'ea11f82e-8800-2483-b1f4-b2ed263e258b', '1', 'shop', 'orders', 'tn-a', 'mended', '1', 'false', 'mended1', 'Noted', '1', '', '2020-01-01 00:00:00+00', E'\\x518151c76a23209f0a6174343f9c7d72a5f1b6fd1d152580f80368212b346fb2', '1', '{"id":"a0dbbefe-7821-aecb-1785-ff9834594965","topic":"orders","key":"tn-a%2Fmended","origin":"orders%2F10","headers":{"ce_aggregatesequence":"1","ce_appendedat":"2020-01-01T00:00:00Z","ce_eventversion":"1","ce_id":"mended1","ce_source":"shop","ce_specversion":"1.0","ce_subject":"mended","ce_tenantid":"tn-a","ce_time":"2020-01-01T00:00:00Z","ce_type":"Noted","content-type":"application%2Fjson"}}', E'\\x226d656e6465643122', '{}', E'\\x22617320726570616972656422', NULL, 'true', '1', '0', '0', '[{"at": "2027-01-04T13:36:08.811674+00:00", "cause": "PERMANENT_FAILURE", "error": "it is down"}]', 'repair', '98472dec-9b2e-4970-8c0a-8f5f34be2885', '2020-01-01 00:00:00+00', NULL),
('e8451bac-e75c-aca1-d050-205b77fed681', 'ledger', '3', 'waived', 'PERMANENT_FAILURE', NULL, NULL, '1', 'shop', 'orders', 'tn-a', 'waived', '1', 'false', 'waived1', 'Noted', '1', '', '2020-01-01 00:00:00+00', E'\\xf0bb79207e8a18baf7b55e193fd46f596be84fe5384979e170c02de6a3e4ee5b', '1', '{"id":"4c4d21d7-abec-32a4-b60a-39db75a3a7d6","topic":"orders","key":"tn-a%2Fwaived","origin":"orders%2F8","headers":{"ce_aggregatesequence":"1","ce_appendedat":"2020-01-01T00:00:00Z","ce_eventversion":"1","ce_id":"waived1","ce_source":"shop","ce_specversion":"1.0","ce_subject":"waived","ce_tenantid":"tn-a","ce_time":"2020-01-01T00:00:00Z","ce_type":"Noted","content-type":"application%2Fjson"}}', E'\\x227761697665643122', NULL, NULL, NULL, 'false', '1', '0', '0', '[{"at": "2027-01-04T13:36:08.816283+00:00", "cause": "PERMANENT_FAILURE", "error": "it is down"}]', NULL, '10776201-3067-4d50-8a9c-e05052269796', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00'),
('f3a7b056-a7ec-d1ef-86c0-eb6fb0a1678b', 'relay', '2', 'retrying', 'PUBLISH_FAILED', '2020-01-01 00:00:00+00', '2e0abbe9-aeb0-06cd-c7bd-5c8d4aa6a296', '9', 'shop', 'orders', 'tn-a', 'unavailable', '1', 'false', 'unavailable1', 'Noted', '1', '', '2020-01-01 00:00:00+00', E'\\x1482f518edb222c8cbb8d4ef8e862459176952d07f07eb87c5bdfaf6cfced4d8', '0', '{"id":"bb6aa59f-3fe9-7ef4-d8dd-aec4a0a36f0b","topic":"orders","key":"tn-a%2Funavailable","headers":{"ce_aggregatesequence":"1","ce_appendedat":"2020-01-01T00:00:00Z","ce_eventversion":"1","ce_id":"unavailable1","ce_source":"shop","ce_specversion":"1.0","ce_subject":"unavailable","ce_tenantid":"tn-a","ce_time":"2020-01-01T00:00:00Z","ce_type":"Noted","content-type":"application%2Fjson"}}', E'\\x22756e617661696c61626c653122', NULL, NULL, NULL, 'false', '0', '2', '0', '[{"at": "2027-01-04T13:36:08.757129+00:00", "cause": "PUBLISH_FAILED", "error": "it is down"}, {"at": "2027-01-04T13:36:08.769923+00:00", "cause": "PUBLISH_FAILED", "error": "it is down"}]', NULL, NULL, '2020-01-01 00:00:00+00', NULL),
('fcf00d7b-9d9c-e94e-8512-e5b6dbea9d59', 'ledger', '1', 'waiting', 'BEHIND', NULL, '4fe38ba9-dc7e-6d74-f0aa-971ef9ad485d', '2', 'shop', 'orders', 'tn-a', 'poison', '2', 'false', 'poison2', 'Noted', '1', '', '2020-01-01 00:00:00+00', E'\\x43ebdc526c07f99c8b9cacb24cf9e3259132131272cfe3974f76237a2812ffb8', '1', '{"id":"15b4a0e5-baad-d7f9-f15d-76aca6816729","topic":"orders","key":"tn-a%2Fpoison","origin":"orders%2F3","headers":{"ce_aggregatesequence":"2","ce_appendedat":"2020-01-01T00:00:00Z","ce_eventversion":"1","ce_id":"poison2","ce_metadata":"%7B%22suffix%22:%22%20%C3%A9%25%22%7D","ce_source":"shop","ce_specversion":"1.0","ce_subject":"poison","ce_tenantid":"tn-a","ce_time":"2020-01-01T00:00:00Z","ce_type":"Noted","content-type":"application%2Fjson"}}', E'\\x22706f69736f6e3222', NULL, NULL, NULL, 'false', '0', '0', '0', '[]', NULL, NULL, '2020-01-01 00:00:00+00', NULL);

DELETE FROM waybill.pauses;
DELETE FROM waybill.positions;
INSERT INTO waybill.positions (line, last_sequence, previous_sequence, unknown_through, closed_at, moved_at, consumer, source, topic, tenant_id, aggregate_id) OVERRIDING SYSTEM VALUE VALUES
('1d0a0ba8-04e5-1439-a3f8-095c39aadcf7', '2', '0', NULL, NULL, NULL, 'ledger', 'shop', 'orders', 'tn-a', 'dropped'),
('1e348eb2-78ff-c2b0-ced9-8c86dcb8c119', '1', '0', NULL, NULL, NULL, 'ledger', 'shop', 'orders', 'tn-a', 'replayed'),
('4fe38ba9-dc7e-6d74-f0aa-971ef9ad485d', '0', '0', NULL, NULL, NULL, 'ledger', 'shop', 'orders', 'tn-a', 'poison'),
('6998c98e-0e32-8b50-3341-39feee1157fa', '2', '0', NULL, NULL, NULL, 'ledger', 'shop', 'orders', 'tn-a', 'waived'),
('89167ed2-d1e3-23f1-5924-c1aa3b02c328', '0', '0', NULL, NULL, NULL, 'ledger', 'shop', 'orders', 'tn-a', 'gap'),
('9f2f380f-17b1-3285-99b7-f3d6b8a0cf7d', '1', '0', NULL, '2020-01-01 00:00:00+00', NULL, 'ledger', 'shop', 'orders', 'tn-a', 'closed'),
('aa448c06-28a3-b05c-2a7f-b296dc50f1e4', '1', '0', NULL, NULL, NULL, 'ledger', 'shop', 'orders', 'tn-a', 'delayed'),
('ba90cefa-b8e6-43a5-1a07-15c1ceddef7b', '1', '0', NULL, NULL, NULL, 'ledger', 'shop', 'orders', 'tn-a', 'plain'),
('e60f438d-69d5-26f4-c8c0-cec7bddf1df1', '0', '0', NULL, NULL, NULL, 'ledger', 'shop', 'orders', 'tn-a', 'failing'),
('ea11f82e-8800-2483-b1f4-b2ed263e258b', '0', '0', NULL, NULL, NULL, 'ledger', 'shop', 'orders', 'tn-a', 'mended');

DELETE FROM waybill.publications;
INSERT INTO waybill.publications (block, checkpoint, recorded_at, offsets, ages, broker_ids) OVERRIDING SYSTEM VALUE VALUES
('0', '1', '2020-01-01 00:00:00+00', '{2,3,4,5,8,14,15,16,17,18,19,20,21}', '{61,61,61,61,61,61,61,61,61,61,61,61,61}', '{orders/0,orders/1,orders/2,orders/3,orders/4,orders/5,orders/6,orders/7,orders/8,orders/9,orders/10,orders/11,orders/12}'),
('0', '2', '2020-01-01 00:00:00+00', '{11,12,13}', '{18,18,18}', '{orders/13,orders/14,orders/15}');

DELETE FROM waybill.receipts;
INSERT INTO waybill.receipts (line, sequence, appended_at, applied_at, event_id, consumer, tenant_id, source, digest, result) OVERRIDING SYSTEM VALUE VALUES
('1d0a0ba8-04e5-1439-a3f8-095c39aadcf7', '1', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', 'dropped1', 'ledger', 'tn-a', 'shop', E'\\x4fb6b9de0896abc4e011d3c4dbba943a1965193ae63fea102c9895c7d374f229', 'waived'),
('1d0a0ba8-04e5-1439-a3f8-095c39aadcf7', '2', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', 'dropped2', 'ledger', 'tn-a', 'shop', E'\\x036fa162b5dd9ddaa3530e3e422e1f6ec7f9303217c7fe546df0e5884fd3f947', 'applied'),
('1e348eb2-78ff-c2b0-ced9-8c86dcb8c119', '1', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', 'replayed1', 'ledger', 'tn-a', 'shop', E'\\x137216eabac2146c3f70d441176f9ab26e66aa2c6dc8e8e4d74d00f27f88ecdd', 'applied'),
('2478a46b-d10d-f7d3-3ff7-0603bedbc970', '0', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', 'loose1', 'ledger', 'tn-a', 'shop', E'\\x52b1d0715108a004d3680c3b3bd66eda4c4fbc600259c054cc9be6bb0116c00a', 'applied'),
('6998c98e-0e32-8b50-3341-39feee1157fa', '1', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', 'waived1', 'ledger', 'tn-a', 'shop', E'\\xf0bb79207e8a18baf7b55e193fd46f596be84fe5384979e170c02de6a3e4ee5b', 'waived'),
('6998c98e-0e32-8b50-3341-39feee1157fa', '2', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', 'waived2', 'ledger', 'tn-a', 'shop', E'\\xb0591586a9727415bcdd0f1c692edbd388f64784c0da07c5d0138b2e41c000ce', 'applied'),
('9f2f380f-17b1-3285-99b7-f3d6b8a0cf7d', '1', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', 'closed1', 'ledger', 'tn-a', 'shop', E'\\x1e1e97d151f9dddc2dc963363145a21ccc50e91dddb94ed1b77e04a1a76af42a', 'applied'),
('aa448c06-28a3-b05c-2a7f-b296dc50f1e4', '1', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', 'delayed1', 'ledger', 'tn-a', 'shop', E'\\x97b125e2958dcefb8fab7eea0ad6a78382dbb07e2e12c3934f8521d187e407a1', 'applied'),
('ba90cefa-b8e6-43a5-1a07-15c1ceddef7b', '1', '2020-01-01 00:00:00+00', '2020-01-01 00:00:00+00', 'plain1', 'ledger', 'tn-a', 'shop', E'\\x2a5b2e4e125b418ae3b97cdaa1972dd83c1b9660e131ce5ad62891709ca49dd4', 'applied');

DELETE FROM waybill.replicas;
DELETE FROM waybill.republishes;
DELETE FROM waybill.streams;
INSERT INTO waybill.streams (stream, last_sequence, closed, source, topic, tenant_id, aggregate_id) OVERRIDING SYSTEM VALUE VALUES
('12b729f7-04d4-beb7-3c20-fdc088af941c', '2', 'false', 'shop', 'orders', 'tn-a', 'plain'),
('2df0d084-6ba2-6ead-ba48-9aa907d4b408', '2', 'false', 'shop', 'orders', 'tn-a', 'failing'),
('34d1eab8-0a19-0b47-f150-070704d3d514', '2', 'false', 'shop', 'orders', 'tn-a', 'refused'),
('47afa6e3-7121-4d42-ee7e-56e22812076b', '2', 'false', 'shop', 'orders', 'tn-a', 'unavailable'),
('4802cef9-03a4-f5fb-1e5e-8f7b7cadce5e', '2', 'false', 'shop', 'orders', 'tn-a', 'dropped'),
('4ec0912a-88af-4790-ecd8-bc6ef4fa50f4', '1', 'false', 'shop', 'orders', 'tn-a', 'mended'),
('6c8f2237-1e4b-035a-814b-e801bca9b6ec', '2', 'false', 'shop', 'orders', 'tn-a', 'waived'),
('ae00a257-6c5a-1a2d-2295-db428895dc54', '1', 'true', 'shop', 'orders', 'tn-a', 'closed'),
('b938e152-eb31-6c6a-63b4-1a03fced570d', '2', 'false', 'shop', 'orders', 'tn-a', 'poison'),
('bb6cbf8e-0f8d-4d19-9f05-c990a85e126c', '1', 'false', 'shop', 'orders', 'tn-a', 'delayed'),
('d2ef4f7e-1831-fb26-8064-350a7a179558', '1', 'false', 'shop', 'orders', 'tn-a', 'replayed'),
('e87434ca-f0f4-cded-870e-782de0ce26ee', '2', 'false', 'shop', 'orders', 'tn-a', 'gap'),
('e95ad477-276c-7b9c-7b03-8bd5d04be72e', '1', 'false', 'shop', 'orders', 'tn-a', 'hole');

SELECT setval('public.effects_n_seq', 8);
SELECT setval('waybill.audit_id_seq', 7);
SELECT setval('waybill.events_position_seq', 22);
