-- Whose events were erased, up to which time on their producer's clock. Empty text
-- matches everything. These cannot be rows of erasures, which version 1 reads as
-- covering every source and topic.
--
-- Each tenant that has tombstones also has a row in erasures, with the latest of their
-- times and a line feed for its aggregate, which no event has. So one look at erasures,
-- by tenant, clears nearly every event, and its lock guards both tables.
CREATE TABLE waybill.tombstones (
  tenant_id    text COLLATE "C" NOT NULL,
  aggregate_id text COLLATE "C" NOT NULL,
  source       text COLLATE "C" NOT NULL,
  topic        text COLLATE "C" NOT NULL,
  -- Whether every such event had taken effect, or was given up. If not, one may still be on its way.
  final        bool NOT NULL,
  erased_at    timestamptz NOT NULL,
  PRIMARY KEY (tenant_id, aggregate_id, source, topic, final)
);

DO $waybill$
DECLARE
  statement text;
BEGIN
  FOR statement IN
    SELECT format('GRANT %s ON %s TO %s', privilege_type, 'waybill.tombstones'::regclass,
      CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
    FROM pg_class, aclexplode(relacl)
    WHERE oid = 'waybill.erasures'::regclass AND privilege_type IN ('SELECT', 'INSERT', 'UPDATE')
  LOOP
    EXECUTE statement;
  END LOOP;
END $waybill$;

-- For that look, where a tenant has many rows from version 1. Only a query that repeats the condition uses it.
CREATE INDEX erasures_latest ON waybill.erasures (tenant_id, erased_at) WHERE erased_at > '-infinity';

-- Whether an event must be neither stored nor applied. An event that tells no time counts as
-- later. The caller keeps a share lock on erasures until its transaction ends, so an erasure
-- waits for all who got the old answer. Where speed matters, ask only if
-- EXISTS (SELECT FROM erasures WHERE tenant_id = ...), which takes the same lock.
--
-- may_be_copy is for an event older than the receipts, which any erasure covers.
CREATE FUNCTION waybill.is_erased(tenant text, aggregate text, source text, topic text, appended_at timestamptz,
  may_be_copy bool DEFAULT false) RETURNS bool
LANGUAGE plpgsql SET enable_seqscan = off AS $waybill$
BEGIN
  -- A plan that was made on an empty table would read all of a tenant's rows for an IN.
  RETURN EXISTS (
    SELECT FROM (VALUES (''), (aggregate)) AS whose(id) WHERE (
      SELECT true FROM waybill.erasures e WHERE e.tenant_id = tenant AND e.aggregate_id = whose.id AND e.erased_at >= appended_at
      UNION ALL
      SELECT true FROM waybill.tombstones t
      WHERE t.tenant_id = tenant AND t.aggregate_id = whose.id AND t.erased_at >= appended_at
        AND t.source IN ('', is_erased.source) AND t.topic IN ('', is_erased.topic) AND (t.final OR may_be_copy)
      LIMIT 1));
END $waybill$;

-- An erased event is parked without its content, and with a request to waive it.
-- As a trigger, this holds whichever build parks it.
CREATE FUNCTION waybill.park_without_content() RETURNS trigger LANGUAGE plpgsql AS $waybill$
BEGIN
  NEW.message := NULL;
  NEW.body := NULL;
  NEW.trace_id := '';
  NEW.history := '[]';
  IF NEW.closed_at IS NULL THEN
    NEW.request := 'waive';
    NEW.due_at := clock_timestamp();
  END IF;
  RETURN NEW;
END $waybill$;

CREATE TRIGGER erased BEFORE INSERT ON waybill.parked FOR EACH ROW
WHEN (waybill.is_erased(NEW.tenant_id, NEW.aggregate_id, NEW.source, NEW.topic, NEW.appended_at, NEW.cause = 'EXPIRED'))
EXECUTE FUNCTION waybill.park_without_content();

INSERT INTO waybill.migrations (component, version, oldest_code) VALUES ('deadletter', 2, 1);
