-- This cannot run in a transaction. The index has no name, so that the file can be run
-- again after an interruption: the next one keeps a finished index and drops the rest.
-- "POSIX" sorts like the columns' "C", but keeps a query that only names a tenant
-- from scanning this whole index, as it would if it was planned on an empty table.
CREATE UNIQUE INDEX CONCURRENTLY ON waybill.events (event_id, tenant_id COLLATE "POSIX", source COLLATE "POSIX");
