-- IF NOT EXISTS would need the right to create schemas even when this one exists.
DO $waybill$ BEGIN
  IF to_regnamespace('waybill') IS NULL THEN
    CREATE SCHEMA waybill;
  END IF;
END $waybill$;

CREATE TABLE waybill.migrations (
  component   text NOT NULL,
  version     int4 NOT NULL,
  oldest_code int4 NOT NULL, -- builds that know at least this version still work
  applied_at  timestamptz NOT NULL DEFAULT now(),
  PRIMARY KEY (component, version)
);

-- Events that a relay could not publish, or a consumer could not apply, yet.
CREATE TABLE waybill.parked (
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
CREATE INDEX parked_line ON waybill.parked (line, turn) WHERE line IS NOT NULL;
CREATE INDEX parked_due ON waybill.parked (owner, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX parked_unhandled ON waybill.parked (owner, topic, event_type, event_version)
  WHERE state = 'quarantined' AND cause IN ('UNHANDLED_TYPE', 'UNSUPPORTED_VERSION');
CREATE INDEX parked_expiring ON waybill.parked (owner, closed_at)
  WHERE closed_at IS NOT NULL AND (message IS NOT NULL OR (state = 'resolved' AND NOT repaired));

-- The operators' indexes. Only their queries say parked_at > '-infinity', which keeps these out of the owners' plans.
CREATE INDEX parked_groups ON waybill.parked (state, cause, owner, tenant_id, parked_at) WHERE parked_at > '-infinity';
CREATE INDEX parked_newest ON waybill.parked (parked_at, id, state, cause, owner, event_type, topic, source)
  WHERE parked_at > '-infinity'; -- with a listing's filters, so that one which matches nothing reads no rows
CREATE INDEX parked_streams ON waybill.parked (tenant_id, aggregate_id, turn, id) WHERE parked_at > '-infinity';
CREATE INDEX parked_event ON waybill.parked (event_id) WHERE parked_at > '-infinity';

-- Every decision, refused ones too, and what came of it. No payloads and no error text.
CREATE TABLE waybill.audit (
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
CREATE INDEX audit_letter ON waybill.audit (letter_id, id) WHERE letter_id IS NOT NULL;
CREATE INDEX audit_tenant ON waybill.audit (tenant_id, id);

-- Logical replication copies rows but not sequences, and every decision would then
-- meet an ID in use. It runs as its owner, so that no role needs rights on the sequence.
CREATE FUNCTION waybill.heal_audit() RETURNS void LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET lock_timeout = '1s' AS $waybill$
BEGIN
  IF (SELECT max(id) FROM waybill.audit) >= (SELECT last_value + is_called::int FROM waybill.audit_id_seq) THEN
    LOCK TABLE waybill.audit IN EXCLUSIVE MODE;
    PERFORM setval('waybill.audit_id_seq', (SELECT max(id) FROM waybill.audit));
  END IF;
END $waybill$;

-- Whose events up to when must not be stored or applied again. An event that tells
-- no time counts as later: its receipt or its letter recognises a redelivery for good.
CREATE TABLE waybill.erasures (
  tenant_id    text COLLATE "C" NOT NULL,
  aggregate_id text COLLATE "C" NOT NULL, -- empty for the whole tenant
  erased_at    timestamptz NOT NULL,
  PRIMARY KEY (tenant_id, aggregate_id)
);

-- A transaction that asks keeps a share lock on erasures until it ends. An
-- erasure takes that table exclusively, and so waits for all who got the old answer.
CREATE FUNCTION waybill.is_erased(tenant text, aggregate text, appended_at timestamptz) RETURNS bool
LANGUAGE plpgsql SET enable_seqscan = off AS $waybill$
BEGIN
  RETURN EXISTS (
    SELECT FROM waybill.erasures e
    WHERE e.tenant_id = tenant AND e.aggregate_id IN ('', aggregate) AND e.erased_at >= appended_at);
END $waybill$;

INSERT INTO waybill.migrations (component, version, oldest_code) VALUES ('deadletter', 1, 1);
