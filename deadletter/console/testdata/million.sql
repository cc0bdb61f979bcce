-- A bad day: a million open letters from the last 23 hours, of 200 tenants and 3 consumers, in streams of 4.
INSERT INTO waybill.parked (id, owner, state, cause, line, turn, source, topic, tenant_id, aggregate_id, sequence,
  closes_stream, event_id, event_type, event_version, trace_id, digest, expected_sequence, message, body,
  attempts, deferrals, crashes, history, parked_at)
SELECT md5(i::text)::uuid, 'consumer-' || stream % 3,
  CASE WHEN turn = 1 THEN 'quarantined' ELSE 'waiting' END,
  CASE WHEN turn > 1 THEN 'BEHIND' WHEN stream % 7 = 0 THEN 'PERMANENT_FAILURE' ELSE 'ATTEMPTS_EXHAUSTED' END,
  md5('line' || stream)::uuid, turn, 'order-service', 'orders',
  -- One tenant has half of them.
  'tn-' || CASE WHEN stream % 2 = 0 THEN 0 ELSE stream / 2 % 200 END, 'ord-' || stream, turn,
  false, 'evt-' || i, 'OrderAccepted', 1, md5(i::text), sha256(i::text::bytea), 1,
  '{"topic":"orders"}', convert_to(repeat('x', 300), 'UTF8'),
  1, 0, 0, '[]', now() - (1000000 - i) * interval '0.08 seconds'
FROM generate_series(0, 999999) AS i, LATERAL (SELECT i / 4 AS stream, i % 4 + 1 AS turn) AS place;
