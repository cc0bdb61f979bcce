-- Run this once, after Waybill's migrations, on a server with wal_level = logical.

-- Inserts alone: erasure's updates and retention's deletes are not events.
CREATE PUBLICATION waybill FOR TABLE waybill.events WITH (publish = 'insert');

CREATE ROLE debezium LOGIN REPLICATION PASSWORD 'change-me';
GRANT USAGE ON SCHEMA waybill TO debezium;
GRANT SELECT ON waybill.events TO debezium;
