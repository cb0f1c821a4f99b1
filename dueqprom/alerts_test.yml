# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'dueq_messages{queue="slow",state="ready"}', values: "0+10x90"}
      - {series: 'dueq_oldest_ready_age_seconds{queue="slow"}', values: "0+30x90"}
      - {series: 'dueq_delivered_total{queue="slow"}', values: "0+5x90"}
      - {series: 'dueq_paused{queue="slow"}', values: "0x90"}
      - {series: 'dueq_messages{queue="slow.dead",state="ready"}', values: "0+1x90"}
      - {series: 'dueq_oldest_ready_age_seconds{queue="slow.dead"}', values: "0+60x90"}
      - {series: 'dueq_oldest_ready_age_seconds{queue="unread"}', values: "0+60x90"}
      - {series: 'dueq_delivered_total{queue="unread"}', values: "7x90"}
      - {series: 'dueq_paused{queue="unread"}', values: "0x90"}
      - {series: 'dueq_deaths_total{queue="steady",reason="expired"}', values: "0+5x90"}
      - {series: 'dueq_deaths_total{queue="sudden",reason="rejected"}', values: "0x80 0+5x10"}
      - {series: dueq_failed, values: "0x80 1x10"}
    alert_rule_test:
      - eval_time: 88m
        alertname: DueqBacklogGrowing
        exp_alerts:
          - exp_labels: {queue: slow, severity: warning}
            exp_annotations: {summary: Messages fall due in slow faster than they are consumed.}
      - eval_time: 88m
        alertname: DueqConsumerStuck
        exp_alerts:
          - exp_labels: {queue: unread, severity: critical}
            exp_annotations: {summary: "A handler of unread hangs, or nobody consumes it."}
      - eval_time: 88m
        alertname: DueqDeadLettersJump
        exp_alerts:
          - exp_labels: {queue: sudden, reason: rejected, severity: warning}
            exp_annotations: {summary: Messages are dying in sudden as rejected.}
      - eval_time: 88m
        alertname: DueqStorageTrouble
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "The store has failed, is out of room, or has found damage."}
