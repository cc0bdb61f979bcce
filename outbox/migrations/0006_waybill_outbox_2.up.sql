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

INSERT INTO waybill.migrations (component, version, oldest_code) VALUES ('outbox', 2, 1);
