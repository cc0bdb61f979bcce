-- One counter per stream. It is never removed: a count that restarted would look like duplicates.
CREATE TABLE waybill.streams (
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
CREATE TABLE waybill.events (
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
CREATE TABLE waybill.checkpoint (
  id       int8 PRIMARY KEY,
  token    uuid NOT NULL,          -- random, since a failover can reuse an id
  frontier int8 NOT NULL,          -- where the last range of pending starts
  pending  int8multirange NOT NULL -- positions neither published, parked nor retired
);
INSERT INTO waybill.checkpoint VALUES (0, gen_random_uuid(), 1, '{[1,)}');

-- Every append reads the checkpoint, under the application's planner settings. A query
-- that says WHERE by_index(id) always takes this index, which spares it the "costly" call.
-- Planned on one row, it would otherwise scan all the dead versions that come later.
CREATE FUNCTION waybill.by_index(int8) RETURNS bool LANGUAGE plpgsql IMMUTABLE COST 1000000 AS $waybill$
BEGIN
  RETURN true;
END $waybill$;
CREATE INDEX checkpoint_newest ON waybill.checkpoint (id) WHERE waybill.by_index(id);

-- What one checkpoint recorded as published, within one block of 1024 positions.
-- The arrays run in parallel. Retention finds the events that may go through this table.
CREATE TABLE waybill.publications (
  block       int8 NOT NULL,   -- its first position
  checkpoint  int8 NOT NULL,
  recorded_at timestamptz NOT NULL DEFAULT now(),
  offsets     int2[] NOT NULL, -- from block
  ages        int4[] NOT NULL, -- microseconds from the broker's answer to recorded_at
  broker_ids  text[] NOT NULL,
  PRIMARY KEY (block, checkpoint)
);
CREATE INDEX publications_age ON waybill.publications (recorded_at);

CREATE TABLE waybill.lease (
  one        bool PRIMARY KEY DEFAULT true CHECK (one),
  holder     uuid,
  expires_at timestamptz NOT NULL,
  archives   bool NOT NULL -- whether the last active relay had an archive hook
);
INSERT INTO waybill.lease (expires_at, archives) VALUES ('-infinity', false);

-- Crash recovery and promotion empty an unlogged table, and a standby cannot read it.
CREATE UNLOGGED TABLE waybill.boot (
  one   bool PRIMARY KEY DEFAULT true CHECK (one),
  token uuid NOT NULL DEFAULT gen_random_uuid()
);

-- Operators' requests to publish events again. Empty text matches everything.
CREATE TABLE waybill.republishes (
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
CREATE INDEX parked_relay ON waybill.parked (topic, coalesce(due_at, 'infinity'))
  WHERE owner = 'relay' AND closed_at IS NULL;

-- The first half of a stream's key is a hash of tenant and aggregate alone, so
-- all streams about one aggregate are one range of an index.
CREATE FUNCTION waybill.streams_of(tenant text, aggregate text, OUT low uuid, OUT high uuid)
LANGUAGE sql STABLE AS $waybill$
  SELECT (half || '0000000000000000')::uuid, (half || 'ffffffffffffffff')::uuid
  FROM left(encode(sha256(convert_to(tenant || chr(10) || aggregate, 'UTF8')), 'hex'), 16) AS half
$waybill$;

-- Guards raise in SQL, because an error in Go would not stop a batch from committing.
CREATE FUNCTION waybill.fail(code text, message text) RETURNS int8 LANGUAGE plpgsql AS $waybill$
BEGIN
  RAISE USING ERRCODE = code, MESSAGE = message;
END $waybill$;

-- Says why an event cannot have its number. A repeated ID comes first, so that
-- the retry of an append that did commit is told just that.
CREATE FUNCTION waybill.refuse(id text, stream text[], expected int8, next int8) RETURNS int8
LANGUAGE plpgsql SET enable_seqscan = off AS $waybill$
BEGIN
  IF EXISTS (SELECT FROM waybill.events WHERE event_id = id) THEN
    RAISE 'event % is already stored', id USING ERRCODE = 'WB001';
  ELSIF next < 1 THEN
    RAISE 'stream % is closed', array_to_string(stream, '/') USING ERRCODE = 'WB002';
  END IF;
  RAISE 'wrong expected sequence: %', json_build_object('expected', expected, 'next', next,
    'stream', json_object('{source,topic,tenantId,aggregateId}', stream)) USING ERRCODE = 'WB003';
END $waybill$;

-- The lowest position that a new event may have.
CREATE FUNCTION waybill.frontier() RETURNS int8 LANGUAGE plpgsql STABLE SET enable_seqscan = off AS $waybill$
BEGIN
  RETURN (SELECT frontier FROM waybill.checkpoint ORDER BY id DESC LIMIT 1);
END $waybill$;

-- Moves the sequence past every position in use, if a move or a truncate left it
-- behind. It runs as its owner, so that no role needs rights on the sequence.
CREATE FUNCTION waybill.heal_sequence() RETURNS bool LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET lock_timeout = '1s' AS $waybill$
DECLARE
  used int8 := greatest((SELECT max(position) FROM waybill.events), waybill.frontier() - 1);
BEGIN
  PERFORM waybill.heal_audit();
  IF used < (SELECT last_value + is_called::int FROM waybill.events_position_seq) THEN
    RETURN false;
  END IF;
  LOCK TABLE waybill.events IN EXCLUSIVE MODE;
  PERFORM setval('waybill.events_position_seq', greatest(used,
    (SELECT max(position) FROM waybill.events), (SELECT last_value FROM waybill.events_position_seq)));
  RETURN true;
END $waybill$;

-- The start time alone would survive a crash of a backend, and the token a restore in place.
CREATE FUNCTION waybill.server() RETURNS text LANGUAGE plpgsql STABLE AS $waybill$
BEGIN
  RETURN concat(extract(epoch FROM pg_postmaster_start_time()), '/', (SELECT token FROM waybill.boot),
    '/', pg_relation_filenode('waybill.boot'));
END $waybill$;

CREATE FUNCTION waybill.require_server(expected text) RETURNS void LANGUAGE plpgsql STABLE AS $waybill$
BEGIN
  IF waybill.server() <> expected THEN
    RAISE 'the server has restarted or been replaced' USING ERRCODE = 'WB010';
  END IF;
END $waybill$;

-- An event as the relay reads it. Every column costs both sides time, so the texts
-- travel as one, with a control character between them, which none may contain.
CREATE TYPE waybill.log_record AS (position int8, erased bool, sequence int8, appended_at timestamptz,
  occurred_at timestamptz, event_version int4, closes_stream bool, texts text, data bytea);

-- The events at the wanted positions, in order, from one snapshot (it is STABLE).
-- The settings keep it an ordered index scan whatever the statistics say.
CREATE FUNCTION waybill.read_events(wanted int8multirange, max_rows int4, max_bytes int8, server text)
RETURNS SETOF waybill.log_record LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET work_mem = '16MB'
SET plan_cache_mode = force_generic_plan AS $waybill$
DECLARE
  event waybill.log_record;
BEGIN
  IF server <> '' THEN
    PERFORM waybill.require_server(server);
  END IF;
  FOR event IN
    SELECT e.* FROM unnest(wanted) AS span CROSS JOIN LATERAL (
      SELECT position, erased, coalesce(sequence, 0), appended_at, occurred_at, event_version, closes_stream,
        concat_ws(chr(31), event_id, event_type, source, topic, tenant_id, aggregate_id, content_type,
          trace_id, trace_parent, trace_state, correlation_id, causation_id, metadata), data
      FROM waybill.events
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
CREATE FUNCTION waybill.parked_topics() RETURNS TABLE (name text, due_in float8) LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $waybill$
BEGIN
  name := '';
  LOOP
    SELECT topic, extract(epoch FROM due_at - now()) INTO name, due_in
    FROM waybill.parked WHERE owner = 'relay' AND closed_at IS NULL AND topic > name COLLATE "C"
    ORDER BY topic, coalesce(due_at, 'infinity') LIMIT 1;
    EXIT WHEN NOT FOUND;
    RETURN NEXT;
  END LOOP;
END $waybill$;

-- One bounded piece of an erasure. Call it from position 0 until next_position is
-- null. An empty aggregate means the whole tenant.
CREATE FUNCTION waybill.erase_events(tenant text, aggregate text, erased_at timestamptz, after_position int8)
RETURNS TABLE (erased int8, next_position int8) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $waybill$
DECLARE
  size CONSTANT int4 := 2000;
  piece int8[];
BEGIN
  IF aggregate <> '' AND after_position = 0 THEN
    piece := ARRAY(
      SELECT e.position FROM waybill.streams_of(tenant, aggregate) AS k
      CROSS JOIN LATERAL (SELECT position FROM waybill.events WHERE stream BETWEEN k.low AND k.high LIMIT size) AS e);
  END IF;
  -- A tenant, or an aggregate too large for one piece, takes a walk through the log.
  IF piece IS NULL OR cardinality(piece) = size THEN
    piece := ARRAY(SELECT position FROM waybill.events WHERE position > after_position ORDER BY position LIMIT size);
    next_position := piece[size];
  END IF;
  UPDATE waybill.events AS e SET erased = true, data = '', metadata = '', content_type = '', occurred_at = appended_at,
    trace_id = '', trace_parent = '', trace_state = '', correlation_id = '', causation_id = ''
  WHERE position = ANY (piece) AND tenant_id = tenant AND aggregate IN ('', aggregate_id)
    AND appended_at <= erased_at AND NOT e.erased;
  GET DIAGNOSTICS erased = ROW_COUNT;
  RETURN NEXT;
END $waybill$;

INSERT INTO waybill.migrations (component, version, oldest_code) VALUES ('outbox', 1, 1);
