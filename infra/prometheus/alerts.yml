# `page` is worth waking someone for. docs/how-to/roll-back.md is the runbook.
groups:
  - name: mera-gateway
    rules:
      - alert: MeraGatewayDown
        expr: up{job=~"mera.*"} == 0
        for: 1m
        labels: { severity: page }
        annotations:
          summary: The gateway does not answer. Restart it, or point the agent at the teacher.

      - alert: MeraManyErrors
        expr: >-
          sum by (job) (rate(mera_responses_total{status=~"5..|429"}[5m]))
          / sum by (job) (rate(mera_responses_total[5m])) > 0.05
        for: 5m
        labels: { severity: page }
        annotations:
          summary: Over 5% of requests fail or are rate-limited. The cause is usually the teacher.

      - alert: MeraNotRecording
        expr: mera_not_recording > 0
        for: 1m
        labels: { severity: page }
        annotations:
          summary: Calls are answered but not recorded. Free disk space now, since a rollback needs some too.

      - alert: MeraNotJudging
        expr: >-
          (mera_not_watching + mera_not_absorbing > 0) and (mera_champion_version + mera_canary_version > 0)
        for: 15m
        labels: { severity: page }
        annotations:
          summary: Audits are not being judged, so a bad version would not be rolled back. Read the gateway's log.

      - alert: MeraStoreUnreachable
        expr: mera_not_polling > 0
        for: 2m
        labels: { severity: page }
        annotations:
          summary: The gateway can't read the live record from S3, so a rollback would not reach it. Run mera doctor.

      - alert: MeraUnsafeAnswer
        # A counter appears with its first event, which increase() does not see.
        expr: >-
          sum by (job, action) (
            increase(mera_unsafe_total[10m]) > 0 or (mera_unsafe_total unless mera_unsafe_total offset 10m)
          )
        labels: { severity: ticket }
        annotations:
          summary: An answer broke a safety rule. If it was only flagged, it reached the agent.

      - alert: MeraHandoverRefused
        expr: sum by (job) (rate(mera_handovers_refused_total[10m])) / sum by (job) (rate(mera_calls_total[10m])) > 0.01
        for: 5m
        labels: { severity: page }
        annotations:
          summary: The teacher refuses calls that follow a state's answer. Read the quarantine's reasons, or roll back.

      - alert: MeraVersionNotLoaded
        expr: mera_not_loaded > 0
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: A live version can't be loaded, and the last good one or the teacher stands in.

      - alert: MeraServiceUnreachable
        expr: mera_not_following + mera_not_notifying + mera_not_absorbing > 0
        for: 30m
        labels: { severity: ticket }
        annotations:
          summary: MLflow, the webhook or the lake can't be reached. /healthz says which. Serving goes on.

      - alert: MeraStudentFailing
        expr: >-
          sum by (job) (rate(mera_calls_total{reason=~"student (failed|timed out)"}[10m]))
          / sum by (job) (rate(mera_calls_total[10m])) > 0.05
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: The student fails or times out on over 5% of calls. The teacher answers them, late.

      - alert: MeraStudentSlow
        expr: >-
          histogram_quantile(0.95, sum by (job, le) (rate(mera_call_seconds_bucket{served_by="student"}[10m]))) > 10
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: Over 5% of the student's answers take more than 10 seconds.

      - alert: MeraUnknownSignature
        expr: >-
          sum by (job) (rate(mera_calls_total{reason="unknown signature"}[30m]))
          / sum by (job) (rate(mera_calls_total[30m])) > 0.5
        for: 30m
        labels: { severity: ticket }
        annotations:
          summary: Most calls have a prompt that no live version knows. It costs money, not quality. Run a cycle.

      - alert: MeraVersionFailing
        expr: max by (job) (mera_alarms{severity="page", kind=~"failing|unreadable"}) > 0
        for: 2m
        labels: { severity: page }
        annotations:
          summary: Something live has failed its checks, or can't be checked. The dashboard and mera status say what to do.
