# Prometheus alert rules for `hangwatch --metrics PORT`. List this file under `rule_files`.
groups:
  - name: hangwatch
    rules:
      - alert: TrainingHung
        expr: hangwatch_hung == 1
        labels:
          severity: critical
        annotations:
          summary: The job on {{ $labels.instance }} hangs. `hangwatch status` names the rank.

      # This catches a stall in a phase whose timeout is long or turned off.
      - alert: TrainingWithoutProgress
        expr: hangwatch_stall_age_seconds > 900 unless on (instance, job) hangwatch_hung == 1
        labels:
          severity: warning
        annotations:
          summary: No rank of the job on {{ $labels.instance }} has made progress for 15 minutes.

      - alert: TrainingSlow
        expr: hangwatch_incidents_open{kind=~"slowdown|straggler"} > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The job on {{ $labels.instance }} has a {{ $labels.kind }}.

      # The metrics disappear when a job ends, so Prometheus's own `up == 0` would fire after
      # every job.
      - alert: HangwatchNotAnswering
        expr: hangwatch_up == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The coordinator on {{ $labels.instance }} does not answer.
