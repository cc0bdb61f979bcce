-- Locks a table for a migration. Appends queue behind whoever waits for that lock, so
-- it asks only for a moment at a time, until no long transaction is in the way.
CREATE FUNCTION waybill.lock_gently(name regclass) RETURNS void LANGUAGE plpgsql SET lock_timeout = 0 AS $waybill$
BEGIN
  -- This weaker lock holds up no append, and a long wait for it makes autovacuum yield.
  EXECUTE format('LOCK TABLE %s IN SHARE UPDATE EXCLUSIVE MODE', name);
  SET LOCAL lock_timeout = '200ms';
  LOOP
    BEGIN
      EXECUTE format('LOCK TABLE %s', name);
      RETURN;
    EXCEPTION WHEN lock_not_available THEN
      PERFORM pg_sleep(0.5 + random());
    END;
  END LOOP;
END $waybill$;

-- A stream's key is made from the bytes that the client sent, whatever the database's encoding.
CREATE OR REPLACE FUNCTION waybill.streams_of(tenant text, aggregate text, OUT low uuid, OUT high uuid)
LANGUAGE sql STABLE AS $waybill$
  SELECT (half || '0000000000000000')::uuid, (half || 'ffffffffffffffff')::uuid
  FROM left(encode(sha256(convert_to(tenant || chr(10) || aggregate, pg_client_encoding())), 'hex'), 16) AS half
$waybill$;

-- Only builds that know version 1 pass an ID. They too must not be told of another tenant's event.
CREATE OR REPLACE FUNCTION waybill.refuse(id text, stream text[], expected int8, next int8) RETURNS int8
LANGUAGE plpgsql SET enable_seqscan = off AS $waybill$
BEGIN
  IF EXISTS (SELECT FROM waybill.events WHERE event_id = id AND ARRAY[source, topic, tenant_id, aggregate_id] = refuse.stream) THEN
    RAISE 'event % is already stored', id USING ERRCODE = 'WB001';
  ELSIF next < 1 THEN
    RAISE 'stream % is closed', array_to_string(stream, '/') USING ERRCODE = 'WB002';
  END IF;
  RAISE 'wrong expected sequence: %', json_build_object('expected', expected, 'next', next,
    'stream', json_object('{source,topic,tenantId,aggregateId}', stream)) USING ERRCODE = 'WB003';
END $waybill$;

-- Puts back the rows that a schema-only dump or a truncate leaves out. Whatever is
-- neither published nor parked is pending. It runs as its owner, like heal_sequence.
CREATE FUNCTION waybill.restore_rows() RETURNS void LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $waybill$
BEGIN
  IF NOT EXISTS (SELECT FROM waybill.lease) THEN
    INSERT INTO waybill.lease (expires_at, archives) VALUES ('-infinity', false) ON CONFLICT DO NOTHING;
  END IF;
  IF NOT EXISTS (SELECT FROM waybill.checkpoint) THEN
    LOCK TABLE waybill.checkpoint IN EXCLUSIVE MODE;
    INSERT INTO waybill.checkpoint (id, token, frontier, pending)
    SELECT (SELECT coalesce(max(checkpoint), 0) FROM waybill.publications), gen_random_uuid(),
      coalesce(max(upper(span)), 1), '{[1,)}' - coalesce(range_agg(span), '{}')
    FROM (
      SELECT unnest((SELECT range_agg(int8range(block + n, block + n + 1)) FROM unnest(offsets) AS n)) FROM waybill.publications
      UNION ALL SELECT int8range(turn, turn + 1) FROM waybill.parked WHERE owner = 'relay' AND closed_at IS NULL) AS dealt_with (span)
    HAVING NOT EXISTS (SELECT FROM waybill.checkpoint);
  END IF;
END $waybill$;

-- A commit waits for the synchronous standby only if its transaction wrote to the
-- write-ahead log. Setting a sequence does, and leaves no dead row and no lock.
CREATE SEQUENCE waybill.wal_touches;
CREATE FUNCTION waybill.touch_wal() RETURNS int8 LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $waybill$
  SELECT setval('waybill.wal_touches', 1)
$waybill$;

-- The last active relay's, so that an operator's prune keeps as much. Null if it did not say.
ALTER TABLE waybill.lease ADD COLUMN replay_window interval;

-- A topic that fails leaves its request and goes on as a part of it, so that it stops no other.
ALTER TABLE waybill.republishes
  ADD COLUMN part_of      uuid REFERENCES waybill.republishes ON DELETE CASCADE,
  ADD COLUMN topics_apart text[] NOT NULL DEFAULT '{}', -- those that have a part
  ADD COLUMN cancelled    bool NOT NULL DEFAULT false;
CREATE INDEX republishes_parts ON waybill.republishes (part_of) WHERE part_of IS NOT NULL;

-- Relays now add parts, and operators cancel. Only their roles could delete a request.
DO $waybill$
DECLARE
  role text;
BEGIN
  FOR role IN
    SELECT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END FROM pg_class, aclexplode(relacl)
    WHERE oid = 'waybill.republishes'::regclass AND privilege_type = 'DELETE'
  LOOP
    EXECUTE format('GRANT INSERT, UPDATE ON %s TO %s', 'waybill.republishes'::regclass, role);
  END LOOP;
END $waybill$;

-- With no broker, each consumer reads the log itself: one row for each of its topics.
CREATE TABLE waybill.subscriptions (
  id       int8 PRIMARY KEY,
  consumer text COLLATE "C" NOT NULL,
  inbox    text COLLATE "C" NOT NULL, -- which database the consumer is on; empty until that has answered
  topic    text COLLATE "C" NOT NULL,
  -- direct: no broker may have what the consumer lacks. broker: one has, or will be sent, all of it.
  -- unknown: the consumer came from a broker, and no relay has seen this row yet.
  route    text NOT NULL DEFAULT 'unknown' CHECK (route IN ('unknown', 'direct', 'broker')),
  dormant  bool NOT NULL DEFAULT false, -- the consumer has gone on without this topic
  UNIQUE (consumer, inbox, topic)
);

-- A subscription's lease and pending set, in one row. As in checkpoint, each
-- change raises the key, so an old snapshot's dead versions are never read.
CREATE TABLE waybill.bookmarks (
  subscription int8 NOT NULL REFERENCES waybill.subscriptions ON DELETE CASCADE,
  step         int8 NOT NULL DEFAULT 0,
  pending      int8multirange NOT NULL, -- positions neither handed over nor retired
  holder       uuid,
  stores_only  bool NOT NULL DEFAULT false, -- the holder does not run the consumer, and gives way to one that does
  expires_at   timestamptz NOT NULL DEFAULT clock_timestamp(),
  PRIMARY KEY (subscription, step)
);

-- Events that a subscription gets out of turn: republished, or released from the relay's parked rows.
CREATE TABLE waybill.redeliveries (
  subscription int8 NOT NULL REFERENCES waybill.subscriptions ON DELETE CASCADE,
  due_at       timestamptz NOT NULL,
  id           uuid NOT NULL DEFAULT gen_random_uuid(),
  positions    int8multirange NOT NULL,
  PRIMARY KEY (subscription, due_at, id)
);

-- Each subscription with its bookmark. awaited says whether retention waits for it.
CREATE FUNCTION waybill.subscribers() RETURNS TABLE (id int8, consumer text, inbox text, topic text, route text,
  dormant bool, pending int8multirange, expires_at timestamptz, awaited bool)
LANGUAGE plpgsql STABLE ROWS 10 SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $waybill$
BEGIN
  RETURN QUERY
  SELECT s.id, s.consumer, s.inbox, s.topic, s.route, s.dormant, newest.pending, newest.expires_at,
    NOT s.dormant AND (s.route <> 'broker' OR newest.expires_at > now())
  FROM waybill.subscriptions AS s CROSS JOIN LATERAL (
    SELECT b.pending, b.expires_at FROM waybill.bookmarks AS b WHERE b.subscription = s.id ORDER BY b.step DESC LIMIT 1) AS newest
  ORDER BY s.id;
END $waybill$;

-- The lowest position that a new event may have, or null with no checkpoint. A consumer can be ahead of the relay.
CREATE OR REPLACE FUNCTION waybill.frontier() RETURNS int8 LANGUAGE plpgsql STABLE SET enable_seqscan = off SET jit = off AS $waybill$
BEGIN
  RETURN (SELECT greatest(frontier, (SELECT max(lower(span)) FROM waybill.subscribers() AS s, unnest(s.pending) AS span))
    FROM waybill.checkpoint ORDER BY id DESC LIMIT 1);
END $waybill$;

-- Saves a reader's progress, and takes or renews the lease for it if it names itself.
-- A position that anybody has handed over stays so, and so progress needs no lease.
CREATE FUNCTION waybill.move_bookmark(which int8, rest int8multirange, reader uuid, storing bool, lease interval,
  OUT held bool, OUT unread int8multirange)
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $waybill$
DECLARE
  was_dormant bool;
  mark waybill.bookmarks;
BEGIN
  SELECT dormant INTO was_dormant FROM waybill.subscriptions WHERE id = which FOR NO KEY UPDATE;
  IF NOT FOUND THEN
    RAISE 'the subscription was dropped' USING ERRCODE = 'WB020';
  ELSIF was_dormant THEN
    UPDATE waybill.subscriptions SET dormant = false WHERE id = which;
  END IF;
  SELECT * INTO mark FROM waybill.bookmarks WHERE subscription = which ORDER BY step DESC LIMIT 1;
  -- One that would only store waits a little, so that a replica which runs the consumer comes first.
  held := reader IS NOT NULL AND (mark.holder IS NOT DISTINCT FROM reader OR mark.stores_only AND NOT storing
    OR mark.expires_at + CASE WHEN storing THEN lease / 5 ELSE '0' END <= clock_timestamp());
  unread := mark.pending * rest;
  IF held THEN
    UPDATE waybill.bookmarks SET step = step + 1, pending = unread, holder = reader, stores_only = storing, expires_at = clock_timestamp() + lease
    WHERE subscription = which AND step = mark.step;
  ELSIF reader IS NULL OR unread <> mark.pending THEN
    UPDATE waybill.bookmarks SET step = step + 1, pending = unread, expires_at = greatest(expires_at, now())
    WHERE subscription = which AND step = mark.step;
  END IF;
END $waybill$;

-- All that a subscription has yet to get, of any topic.
CREATE FUNCTION waybill.owed_to(which int8, pending int8multirange) RETURNS int8multirange LANGUAGE sql STABLE AS $waybill$
  SELECT pending + coalesce(range_agg(span), '{}') FROM waybill.redeliveries, unnest(positions) AS span WHERE subscription = which
$waybill$;

-- Names a consumer that still lacks one of the events of a row of publications.
CREATE FUNCTION waybill.awaited_by(block int8, offsets int2[]) RETURNS text
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $waybill$
DECLARE
  s record;
BEGIN
  FOR s IN SELECT consumer, topic, waybill.owed_to(id, pending) AS owed FROM waybill.subscribers() WHERE awaited LOOP
    CONTINUE WHEN NOT s.owed && int8range(block, block + 1024);
    PERFORM FROM waybill.events
    WHERE position = ANY (ARRAY(SELECT block + o FROM unnest(offsets) AS o WHERE block + o <@ s.owed)) AND topic = s.topic LIMIT 1;
    IF FOUND THEN
      RETURN s.consumer;
    END IF;
  END LOOP;
  RETURN NULL;
END $waybill$;

-- Retention deletes events together with their evidence. The guard is in the database,
-- so that it also stops a build that knows no subscriptions, and a pass that began before one was made.
CREATE FUNCTION waybill.keep_awaited() RETURNS trigger LANGUAGE plpgsql AS $waybill$
DECLARE
  consumer text := waybill.awaited_by(OLD.block, OLD.offsets);
BEGIN
  IF consumer IS NOT NULL THEN
    RAISE 'consumer % has yet to get these events: run it, or release them with waybill drop', consumer USING ERRCODE = 'WB021';
  END IF;
  RETURN OLD;
END $waybill$;
CREATE TRIGGER keep_awaited BEFORE DELETE ON waybill.publications FOR EACH ROW EXECUTE FUNCTION waybill.keep_awaited();

-- The events at the wanted positions, in order, from one snapshot (it is STABLE). Unless
-- topics is null, an event of another topic comes without its texts and data.
-- The settings keep it an ordered index scan whatever the statistics say.
CREATE FUNCTION waybill.read_log(wanted int8multirange, topics text[], max_rows int4, max_bytes int8, server text)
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
        CASE WHEN topic <> ALL (topics) THEN '' ELSE concat_ws(chr(31), event_id, event_type, source, topic, tenant_id,
          aggregate_id, content_type, trace_id, trace_parent, trace_state, correlation_id, causation_id, metadata) END,
        CASE WHEN topic <> ALL (topics) THEN '' ELSE data END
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

-- Whoever prunes, as an operator or a relay, reads the new tables. A relay also writes to them.
DO $waybill$
DECLARE
  grantee text;
  is_relay bool;
BEGIN
  FOR grantee, is_relay IN
    SELECT CASE WHEN acl.grantee = 0 THEN 'PUBLIC' ELSE acl.grantee::regrole::text END, bool_or(privilege_type = 'INSERT')
    FROM pg_class, aclexplode(relacl) AS acl
    WHERE oid = 'waybill.publications'::regclass AND acl.grantee <> relowner GROUP BY acl.grantee
  LOOP
    EXECUTE format('GRANT SELECT ON %s, %s, %s TO %s',
      'waybill.subscriptions'::regclass, 'waybill.bookmarks'::regclass, 'waybill.redeliveries'::regclass, grantee);
    IF is_relay THEN
      EXECUTE format('GRANT INSERT, UPDATE ON %s, %s TO %s', 'waybill.subscriptions'::regclass, 'waybill.bookmarks'::regclass, grantee);
      EXECUTE format('GRANT INSERT, DELETE ON %s TO %s', 'waybill.redeliveries'::regclass, grantee);
    END IF;
  END LOOP;
  -- Only an operator may change events, and it may now drop a subscription.
  FOR grantee IN
    SELECT CASE WHEN acl.grantee = 0 THEN 'PUBLIC' ELSE acl.grantee::regrole::text END FROM pg_class, aclexplode(relacl) AS acl
    WHERE oid = 'waybill.events'::regclass AND acl.grantee <> relowner AND privilege_type = 'UPDATE'
  LOOP
    EXECUTE format('GRANT DELETE ON %s TO %s', 'waybill.subscriptions'::regclass, grantee);
  END LOOP;
END $waybill$;

INSERT INTO waybill.migrations (component, version, oldest_code) VALUES ('outbox', 2, 1);
