# Each alert has an entry in docs/runbook.md. Replicas report the same gauges, so take their max, never their sum.
groups:
  - name: waybill
    rules:
      - alert: WaybillRelayDown
        expr: max by (job, waybill_schema) (waybill_outbox_relay_live) == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: No relay is running.
      - alert: WaybillBacklogOld
        expr: max by (job, waybill_schema) (waybill_outbox_backlog_age_seconds) > 300
        for: 2m
        labels: {severity: page}
        annotations:
          summary: A committed event has not been published for five minutes.
      - alert: WaybillLongTransaction
        expr: max by (job, waybill_schema) (waybill_outbox_blocker_age_seconds) > 600
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: A transaction that appended has been open for ten minutes.
      - alert: WaybillDeadLetters
        expr: max by (job, waybill_schema, waybill_owner, waybill_cause) (waybill_deadletter_open{waybill_state="quarantined",waybill_cause!="SEQUENCE_GAP"}) > 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: Events are quarantined.
      - alert: WaybillSequenceGap
        expr: max by (job, waybill_schema, waybill_owner, waybill_cause) (waybill_deadletter_open_age_seconds{waybill_cause="SEQUENCE_GAP"}) > 300
        for: 1m
        labels: {severity: page}
        annotations:
          summary: A stream has waited five minutes for a missing event.
      - alert: WaybillRetriesOld
        expr: max by (job, waybill_schema, waybill_owner, waybill_cause) (waybill_deadletter_open_age_seconds{waybill_state="retrying"}) > 900
        for: 1m
        labels: {severity: ticket}
        annotations:
          summary: An event has been failing for fifteen minutes.
      - alert: WaybillConsumerDown
        expr: max by (job, waybill_schema, messaging_consumer_group_name) (waybill_inbox_replicas) == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: A consumer has no running replica.
      - alert: WaybillConsumerPaused
        expr: max by (job, waybill_schema, messaging_consumer_group_name) (waybill_inbox_pauses) > 0
        for: 1h
        labels: {severity: ticket}
        annotations:
          summary: A consumer or one of its tenants has been paused for an hour.
      - alert: WaybillConsumerSlow
        expr: histogram_quantile(0.95, sum by (job, waybill_schema, messaging_consumer_group_name, le) (rate(waybill_inbox_lag_seconds_bucket[5m]))) > 60
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: Events are applied over a minute after they were appended.
      - alert: WaybillConsumerBacklogOld
        expr: max by (job, waybill_schema, messaging_consumer_group_name) (waybill_inbox_backlog_age_seconds) > 900
        for: 2m
        labels: {severity: ticket}
        annotations:
          summary: An event has been in a consumer's backlog for fifteen minutes.
      - alert: WaybillMetricsMissing
        expr: max by (job, waybill_schema) (max_over_time(waybill_deadletter_quarantined[1d])) unless max by (job, waybill_schema) (waybill_deadletter_quarantined)
        for: 5m
        labels: {severity: page}
        annotations:
          summary: A database's gauges are gone, so the other alerts are blind.
