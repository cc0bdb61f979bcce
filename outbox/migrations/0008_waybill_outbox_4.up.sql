-- Whether this transaction wrote a row that it can see. Only a recent row is asked
-- about, since the 32 bits of an old xmin no longer say which transaction that was.
CREATE FUNCTION waybill.is_uncommitted(writer xid, written_at timestamptz) RETURNS bool LANGUAGE plpgsql AS $waybill$
DECLARE
  mine int8 := pg_current_xact_id()::text::int8;
BEGIN
  IF written_at < now() THEN
    RETURN false;
  END IF;
  RETURN pg_xact_status((mine + ((writer::text::int8 - mine) << 32 >> 32))::text::xid8) = 'in progress';
END $waybill$;

-- Raises if another transaction has committed an event with one of these IDs: WB001
-- if that is the same event, and WB005, which comes first, if it is a different one.
CREATE FUNCTION waybill.refuse_ids(from_source text, ids text[], tenants text[], streams uuid[], types text[], versions int4[])
RETURNS int8 LANGUAGE plpgsql SET enable_seqscan = off AS $waybill$
DECLARE
  taken record;
BEGIN
  SELECT e.*, (e.stream, e.event_type, e.event_version) = (given.stream, given.type, given.version) AS same INTO taken
  FROM unnest(ids, tenants, streams, types, versions) AS given (id, tenant, stream, type, version)
  CROSS JOIN LATERAL (
    SELECT event_id, stream, topic, aggregate_id, event_type, event_version, xmin AS writer, appended_at FROM waybill.events
    WHERE event_id = given.id AND tenant_id = given.tenant COLLATE "POSIX" AND source = from_source COLLATE "POSIX" LIMIT 1) AS e
  WHERE NOT waybill.is_uncommitted(e.writer, e.appended_at)
  ORDER BY same LIMIT 1;
  IF NOT FOUND THEN
    RETURN NULL;
  ELSIF taken.same THEN
    RAISE 'event % is already stored', taken.event_id USING ERRCODE = 'WB001';
  END IF;
  RAISE 'event % is stored as % v% of %/%', taken.event_id, taken.event_type, taken.event_version, taken.topic, taken.aggregate_id
    USING ERRCODE = 'WB005';
END $waybill$;

-- An event ID is unique within its tenant and source. The new index takes the old
-- one's name, by which builds that know version 1 recognise a repeated ID.
DO $waybill$
DECLARE
  events CONSTANT regclass := 'waybill.events';
  try record;
  kept bool := false;
BEGIN
  PERFORM waybill.lock_gently(events);
  FOR try IN
    SELECT indexrelid::regclass AS index, indisvalid FROM pg_index JOIN pg_class ON oid = indexrelid
    WHERE indrelid = events AND starts_with(relname, 'events_event_id_tenant_id_source_idx')
  LOOP
    IF try.indisvalid AND NOT kept THEN
      EXECUTE format('ALTER TABLE %s DROP CONSTRAINT events_event_id_key', events);
      EXECUTE format('ALTER INDEX %s RENAME TO events_event_id_key', try.index);
      kept := true;
    ELSE
      EXECUTE format('DROP INDEX %s', try.index);
    END IF;
  END LOOP;
  IF NOT kept THEN
    RAISE 'the index of the migration before this one was not finished: run that file again';
  END IF;
END $waybill$;

INSERT INTO waybill.migrations (component, version, oldest_code) VALUES ('outbox', 3, 1), ('outbox', 4, 1);
