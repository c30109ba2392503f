# Alerts on the metrics of `rankwise watch --prometheus`. Name this file in `rule_files` of prometheus.yml.
groups:
  - name: rankwise
    rules:
      - alert: TrainingJobHung
        expr: rankwise_status{status="hung"} == 1 and ignoring (status) rankwise_ended == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The job in {{ $labels.log_dir }} is hung. `rankwise report` on that folder says why.

      # The file stays behind when the watch ends, so this alert lapses after an hour.
      - alert: TrainingJobFailed
        expr: >-
          rankwise_status{status=~"failed|hung"} == 1
          and ignoring (status) rankwise_ended == 1
          and ignoring (status) (time() - rankwise_updated_timestamp_seconds < 3600)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The job in {{ $labels.log_dir }} has ended without finishing.

      - alert: TrainingJobMismatch
        expr: rankwise_problems{kind="mismatch"} > 0 and ignoring (kind) rankwise_ended == 0
        labels: {severity: critical}
        annotations:
          summary: Ranks of the job in {{ $labels.log_dir }} disagree about a call, so results may be wrong.

      - alert: TrainingJobSlow
        expr: rankwise_lost_ratio > 0.15 and ignoring (cause) rankwise_ended == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            The job in {{ $labels.log_dir }} loses {{ $value | humanizePercentage }} of its time.
            The cause is "{{ $labels.cause }}".

      - alert: TrainingJobRestarting
        expr: changes(rankwise_start_timestamp_seconds[1h]) > 5
        labels: {severity: warning}
        annotations:
          summary: The job in {{ $labels.log_dir }} keeps restarting.

      - alert: TrainingWatchStopped
        expr: time() - rankwise_updated_timestamp_seconds > 120 and rankwise_ended == 0
        labels: {severity: warning}
        annotations:
          summary: Nothing is watching {{ $labels.log_dir }}, so its metrics are out of date.
