groups:
  - name: dueq
    rules:
      - alert: DueqBacklogGrowing
        # Dead queues are left out: messages are meant to wait there.
        expr: |
          dueq_oldest_ready_age_seconds{queue!~".*\\.dead"} > 300
          and ignoring (state) delta(dueq_messages{state="ready"}[10m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Messages fall due in {{ $labels.queue }} faster than they are consumed.

      - alert: DueqConsumerStuck
        expr: |
          dueq_oldest_unacked_age_seconds > 600
          or (
            dueq_oldest_ready_age_seconds{queue!~".*\\.dead"} > 300
            and increase(dueq_delivered_total[5m]) == 0
            and dueq_paused == 0
          )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A handler of {{ $labels.queue }} hangs, or nobody consumes it.

      - alert: DueqDeadLettersJump
        # Over ten in ten minutes, and over three times the pace of the hour before.
        expr: |
          increase(dueq_deaths_total[10m]) > 10
          unless rate(dueq_deaths_total[10m]) <= 3 * rate(dueq_deaths_total[1h] offset 10m)
        labels: {severity: warning}
        annotations:
          summary: Messages are dying in {{ $labels.queue }} as {{ $labels.reason }}.

      - alert: DueqStorageTrouble
        expr: |
          dueq_failed == 1 or dueq_disk_full == 1 or increase(dueq_deaths_total{reason="corrupt"}[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: The store has failed, is out of room, or has found damage.
