# docs/deploying.md says what to do about each. The thresholds are starting points.
groups:
  - name: dinserve
    rules:
      - alert: DinserveDown
        expr: max by (job) (up{job="dinserve"}) == 0 or absent(up{job="dinserve"})
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: No server can be scraped.

      - alert: DinserveReplicaDown
        expr: up{job="dinserve"} == 0 and on (job) max by (job) (up{job="dinserve"}) == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} can't be scraped."

      - alert: DinserveErrors
        expr: |
          sum by (job) (rate(dinserve_requests_total{code=~"internal_error|unavailable"}[5m]))
            / sum by (job) (rate(dinserve_requests_total[5m])) > 0.01
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail in the server."

      - alert: DinserveModelDown
        expr: max by (job, model) (dinserve_model_down_workers) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: A worker can't serve the model {{ $labels.model }}. GET /models says why.

      - alert: DinserveModelRefusals
        expr: |
          sum by (job, model) (rate(dinserve_model_requests_total{code!~"ok|overloaded|deadline_passed|abandoned"}[5m]))
            / sum by (job, model) (rate(dinserve_model_requests_total[5m])) > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model }} are refused or fail."

      - alert: DinserveOverloaded
        expr: |
          sum by (job) (rate(dinserve_requests_total{code=~"overloaded|deadline_passed|abandoned"}[5m]))
            / sum by (job) (rate(dinserve_requests_total[5m])) > 0.01
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are shed, late or given up on."

      - alert: DinserveSlow
        expr: |
          histogram_quantile(0.99, sum by (job, le) (rate(dinserve_stage_seconds_bucket{stage="total"}[5m]))) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The 99th percentile of latency is {{ $value | humanizeDuration }}.

      - alert: DinserveBadRequests
        expr: |
          sum by (job) (
            rate(dinserve_requests_total{code=~"invalid_request|too_many_candidates|body_too_large|unauthorized|unknown_version"}[5m])
          ) / sum by (job) (rate(dinserve_requests_total[5m])) > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are refused as the caller's mistake."

      - alert: DinserveDegraded
        expr: |
          sum by (job, model, reason) (rate(dinserve_degraded_requests_total{reason=~"unavailable|stale"}[5m]))
            / on (job) group_left sum by (job) (rate(dinserve_requests_total{code="ok"}[5m])) > 0.01
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of replies are scored with {{ $labels.reason }} data."

      - alert: DinserveEventStoreDown
        expr: max by (job) (dinserve_event_store_down_workers) > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: The event store can't be reached, or has lost its data. GET /readyz says which.

      - alert: DinserveEventsRefused
        expr: |
          sum by (job) (rate(dinserve_event_requests_total{code!="ok"}[5m]))
            / sum by (job) (rate(dinserve_event_requests_total[5m])) > 0.01
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests that send events are refused."

      - alert: DinserveUnknownIds
        expr: |
          sum by (job, model, feature) (rate(dinserve_unknown_ids_total[15m]))
            / sum by (job, model, feature) (rate(dinserve_ids_total[15m])) > 0.2
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the ids in {{ $labels.feature }} are unknown to the model."

      - alert: DinserveVersionRefused
        expr: max by (job, model) (dinserve_refused_versions) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A model version was refused. GET /versions says why.

      - alert: DinserveVersionHeldBack
        expr: max by (job, model) (dinserve_held_versions) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A bundle isn't being promoted, by the gate or for its name. GET /versions says why.

      - alert: DinserveGpuFailed
        expr: max by (job, model) (dinserve_gpu_fallback_workers) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A card failed its start-up proof, and the CPU is scoring. GET /model says why.

      - alert: DinserveVersionsDiffer
        expr: count by (job, model) (sum by (job, model, version) (dinserve_serving_workers) > 0) > 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Workers are serving {{ $value }} different model versions.

  - name: dinserve-rollouts
    rules:
      - record: job:dinserve_rollout_errors:ratio5m
        expr: |
          sum by (job, model, version, side) (rate(dinserve_rollout_errors_total[5m]))
            / sum by (job, model, version, side) (
              rate(dinserve_rollout_errors_total[5m]) + rate(dinserve_rollout_requests_total[5m])
            )

      # Both sides get callers' mistakes, so only the difference counts. At a share of 100% there is no other side.
      - alert: DinserveRolloutErrors
        expr: |
          job:dinserve_rollout_errors:ratio5m{side="new"}
            - ignoring (side) (
              job:dinserve_rollout_errors:ratio5m{side="current"} >= 0
                or ignoring (side) 0 * job:dinserve_rollout_errors:ratio5m{side="new"}
            ) > 0.01
            and sum by (job, model, version) (increase(dinserve_rollout_errors_total{side="new"}[5m])) >= 5
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: >-
            Version {{ $labels.version }} refuses or fails {{ $value | humanizePercentage }} more of its requests than
            the current one. GET /versions has its last error.

      - alert: DinserveRolloutSuspended
        expr: max by (job, model) (dinserve_rollout_suspended_workers) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A worker can't run the canary or the shadow. GET /versions says why.

  # docs/monitoring.md#skew explains the figure, and how its threshold was chosen.
  - name: dinserve-skew
    interval: 1m
    rules:
      - record: job:dinserve_skew_samples:increase1h
        expr: |
          sum by (job, model, version, feature, aspect, source, judged, bin) (increase(dinserve_skew_samples_total[1h]))

      # The share of the sample that is over the summary's, among random candidates and among the best alike.
      - record: job:dinserve_skew:ratio1h
        expr: |
          sum without (bin) (
            clamp_min(
              min without (source) (job:dinserve_skew_samples:increase1h{source!="summary"})
                - ignoring (source) job:dinserve_skew_samples:increase1h{source="summary"},
              0
            )
          )
            / ignoring (judged) group_left ()
          (sum without (source, judged, bin) (job:dinserve_skew_samples:increase1h{source="any"}) >= 200)

      - alert: DinserveSkew
        expr: max without (judged) (job:dinserve_skew:ratio1h{judged="yes"}) > 0.4
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the {{ $labels.aspect }} under {{ $labels.feature }} are unlike those
            that version {{ $labels.version }} was trained on.
