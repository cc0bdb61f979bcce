-- This file runs as one transaction. Replicas that start together take turns.
SELECT pg_advisory_xact_lock(hashtext('notification tables'));

CREATE TABLE IF NOT EXISTS notifications (
    id                  text PRIMARY KEY DEFAULT 'ntf-' || gen_random_uuid(),
    tenant              text NOT NULL,
    order_id            text NOT NULL,
    template            text NOT NULL,
    trace_id            text NOT NULL,
    provider_message_id text, -- NULL until it is sent
    UNIQUE (tenant, order_id, template)
);
