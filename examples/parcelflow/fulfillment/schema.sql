-- This file runs as one transaction. Replicas that start together take turns.
SELECT pg_advisory_xact_lock(hashtext('fulfillment tables'));

CREATE TABLE IF NOT EXISTS depots (country text PRIMARY KEY);
INSERT INTO depots VALUES ('DE'), ('FR'), ('NL') ON CONFLICT DO NOTHING;

CREATE TABLE IF NOT EXISTS jobs (
    id       text PRIMARY KEY DEFAULT 'ful-' || gen_random_uuid(),
    tenant   text NOT NULL,
    order_id text NOT NULL,
    depot    text NOT NULL REFERENCES depots,
    express  boolean NOT NULL,
    state    text NOT NULL DEFAULT 'started',
    trace_id text NOT NULL,
    UNIQUE (tenant, order_id)
);
