-- This file runs as one transaction. Replicas that start together take turns.
SELECT pg_advisory_xact_lock(hashtext('order tables'));

CREATE SEQUENCE IF NOT EXISTS order_numbers START 701;

CREATE TABLE IF NOT EXISTS orders (
    tenant          text NOT NULL,
    id              text NOT NULL,
    idempotency_key text NOT NULL,
    request         jsonb NOT NULL,
    actor           text NOT NULL,
    state           text NOT NULL DEFAULT 'accepted',
    reservation_id  text NOT NULL,
    payment_id      text NOT NULL,
    fulfillment_id  text NOT NULL DEFAULT '',
    trace_id        text NOT NULL,
    PRIMARY KEY (tenant, id),
    UNIQUE (tenant, idempotency_key)
);
