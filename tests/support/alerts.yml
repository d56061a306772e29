# For `promtool test rules`: each alert at a time when it must be silent, and at one when it must fire.
rule_files: [../../configs/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'hangwatch_hung{instance="n1"}', values: 0x20 1x9}
      - {series: 'hangwatch_stall_age_seconds{instance="n1"}', values: 0+60x30}
      - {series: 'hangwatch_incidents_open{instance="n1",kind="straggler"}', values: 0x9 1x20}
      - {series: 'hangwatch_incidents_open{instance="n1",kind="early_exit"}', values: 1x30}
      - {series: 'hangwatch_up{instance="n1"}', values: 1x25 0x4}
    alert_rule_test:
      - {alertname: TrainingHung, eval_time: 20m, exp_alerts: []}
      - alertname: TrainingHung
        eval_time: 22m
        exp_alerts:
          - exp_labels: {instance: n1, severity: critical}
            exp_annotations:
              summary: The job on n1 hangs. `hangwatch status` names the rank.
      - {alertname: TrainingWithoutProgress, eval_time: 25m, exp_alerts: []}
      - alertname: TrainingWithoutProgress
        eval_time: 18m
        exp_alerts:
          - exp_labels: {instance: n1, severity: warning}
            exp_annotations:
              summary: No rank of the job on n1 has made progress for 15 minutes.
      - {alertname: TrainingSlow, eval_time: 12m, exp_alerts: []}
      - alertname: TrainingSlow
        eval_time: 18m
        exp_alerts:
          - exp_labels: {instance: n1, severity: warning, kind: straggler}
            exp_annotations:
              summary: The job on n1 has a straggler.
      - {alertname: HangwatchNotAnswering, eval_time: 26m, exp_alerts: []}
      - alertname: HangwatchNotAnswering
        eval_time: 29m
        exp_alerts:
          - exp_labels: {instance: n1, severity: warning}
            exp_annotations:
              summary: The coordinator on n1 does not answer.
