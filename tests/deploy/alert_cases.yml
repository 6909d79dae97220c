# promtool test rules tests/deploy/alert_cases.yml
rule_files:
  - ../../deploy/prometheus/alerts.yml
evaluation_interval: 1m

tests:
  - name: A healthy server with a few failures
    interval: 1m
    input_series:
      - series: up{job="dinserve", instance="a"}
        values: 1x60
      - series: dinserve_requests_total{job="dinserve", instance="a", code="ok"}
        values: 0+1000x60
      - series: dinserve_requests_total{job="dinserve", instance="a", code="internal_error"}
        values: 0+5x60
      - series: dinserve_requests_total{job="dinserve", instance="a", code="overloaded"}
        values: 0+5x60
      - series: dinserve_requests_total{job="dinserve", instance="a", code="invalid_request"}
        values: 0+30x60
      - series: dinserve_stage_seconds_bucket{job="dinserve", instance="a", stage="total", le="0.1"}
        values: 0+995x60
      - series: dinserve_stage_seconds_bucket{job="dinserve", instance="a", stage="total", le="0.25"}
        values: 0+1000x60
      - series: dinserve_stage_seconds_bucket{job="dinserve", instance="a", stage="total", le="+Inf"}
        values: 0+1000x60
      - series: dinserve_ids_total{job="dinserve", instance="a", version="v1", feature="item_id"}
        values: 0+1000x60
      - series: dinserve_unknown_ids_total{job="dinserve", instance="a", version="v1", feature="item_id"}
        values: 0+100x60
      - series: dinserve_degraded_requests_total{job="dinserve", instance="a", reason="null"}
        values: 0+900x60
      - series: dinserve_degraded_requests_total{job="dinserve", instance="a", reason="stale"}
        values: 0+5x60
      - series: dinserve_serving_workers{job="dinserve", instance="a", version="v1"}
        values: 2x60
      - series: dinserve_refused_versions{job="dinserve", instance="a"}
        values: 0x60
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 50m
        exp_samples: []

  - name: No traffic
    interval: 1m
    input_series:
      - series: up{job="dinserve", instance="a"}
        values: 1x60
      - series: dinserve_requests_total{job="dinserve", instance="a", code="ok"}
        values: 0+0x60
      - series: dinserve_requests_total{job="dinserve", instance="a", code="internal_error"}
        values: 0+0x60
      - series: dinserve_stage_seconds_bucket{job="dinserve", instance="a", stage="total", le="0.1"}
        values: 0+0x60
      - series: dinserve_stage_seconds_bucket{job="dinserve", instance="a", stage="total", le="0.25"}
        values: 0+0x60
      - series: dinserve_stage_seconds_bucket{job="dinserve", instance="a", stage="total", le="+Inf"}
        values: 0+0x60
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 50m
        exp_samples: []

  - name: The only server stops
    interval: 1m
    input_series:
      - series: up{job="dinserve", instance="a"}
        values: 1x4 0x30
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 4m
        exp_samples: []
      - expr: count without (alertstate, job, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - labels: '{alertname="DinserveDown"}'
            value: 1

  - name: There are no targets
    interval: 1m
    promql_expr_test:
      - expr: count without (alertstate, job, severity) (ALERTS{alertstate="firing"})
        eval_time: 2m
        exp_samples:
          - labels: '{alertname="DinserveDown"}'
            value: 1

  - name: One of two replicas stops
    interval: 1m
    input_series:
      - series: up{job="dinserve", instance="a"}
        values: 1x60
      - series: up{job="dinserve", instance="b"}
        values: 0x60
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 9m
        exp_samples: []
      - expr: count without (alertstate, job, severity) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples:
          - labels: '{alertname="DinserveReplicaDown", instance="b"}'
            value: 1

  - name: Two kinds of error add up
    interval: 1m
    input_series:
      - series: up{job="dinserve", instance="a"}
        values: 1x60
      - series: dinserve_requests_total{job="dinserve", instance="a", code="ok"}
        values: 0+1000x60
      - series: dinserve_requests_total{job="dinserve", instance="a", code="internal_error"}
        values: 0+8x60
      - series: dinserve_requests_total{job="dinserve", instance="a", code="unavailable"}
        values: 0+8x60
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 4m
        exp_samples: []
      - expr: count without (alertstate, job, severity) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - labels: '{alertname="DinserveErrors"}'
            value: 1

  - name: Load is shed
    interval: 1m
    input_series:
      - series: up{job="dinserve", instance="a"}
        values: 1x60
      - series: dinserve_requests_total{job="dinserve", instance="a", code="ok"}
        values: 0+1000x60
      - series: dinserve_requests_total{job="dinserve", instance="a", code="overloaded"}
        values: 0+8x60
      - series: dinserve_requests_total{job="dinserve", instance="a", code="deadline_passed"}
        values: 0+8x60
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 4m
        exp_samples: []
      - expr: count without (alertstate, job, severity) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - labels: '{alertname="DinserveOverloaded"}'
            value: 1

  - name: The tail is slow
    interval: 1m
    input_series:
      - series: up{job="dinserve", instance="a"}
        values: 1x60
      - series: dinserve_stage_seconds_bucket{job="dinserve", instance="a", stage="total", le="0.1"}
        values: 0+950x60
      - series: dinserve_stage_seconds_bucket{job="dinserve", instance="a", stage="total", le="0.25"}
        values: 0+1000x60
      - series: dinserve_stage_seconds_bucket{job="dinserve", instance="a", stage="total", le="+Inf"}
        values: 0+1000x60
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 9m
        exp_samples: []
      - expr: count without (alertstate, job, severity) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - labels: '{alertname="DinserveSlow"}'
            value: 1

  - name: A caller has the wrong key
    interval: 1m
    input_series:
      - series: up{job="dinserve", instance="a"}
        values: 1x60
      - series: dinserve_requests_total{job="dinserve", instance="a", code="ok"}
        values: 0+1000x60
      - series: dinserve_requests_total{job="dinserve", instance="a", code="unauthorized"}
        values: 0+100x60
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 9m
        exp_samples: []
      - expr: count without (alertstate, job, severity) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - labels: '{alertname="DinserveBadRequests"}'
            value: 1

  - name: Updates don't arrive
    interval: 1m
    input_series:
      - series: up{job="dinserve", instance="a"}
        values: 1x60
      - series: dinserve_requests_total{job="dinserve", instance="a", code="ok"}
        values: 0+1000x60
      - series: dinserve_degraded_requests_total{job="dinserve", instance="a", reason="stale"}
        values: 0+100x60
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 4m
        exp_samples: []
      - expr: count without (alertstate, job, severity) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - labels: '{alertname="DinserveDegraded", reason="stale"}'
            value: 1

  - name: One feature's ids are new
    interval: 1m
    input_series:
      - series: up{job="dinserve", instance="a"}
        values: 1x60
      - series: dinserve_ids_total{job="dinserve", instance="a", version="v1", feature="item_id"}
        values: 0+1000x60
      - series: dinserve_unknown_ids_total{job="dinserve", instance="a", version="v1", feature="item_id"}
        values: 0+300x60
      - series: dinserve_ids_total{job="dinserve", instance="a", version="v1", feature="cate_id"}
        values: 0+1000x60
      - series: dinserve_unknown_ids_total{job="dinserve", instance="a", version="v1", feature="cate_id"}
        values: 0+0x60
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 29m
        exp_samples: []
      - expr: count without (alertstate, job, severity) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - labels: '{alertname="DinserveUnknownIds", feature="item_id"}'
            value: 1

  - name: A version stays refused
    interval: 1m
    input_series:
      - series: up{job="dinserve", instance="a"}
        values: 1x60
      - series: dinserve_refused_versions{job="dinserve", instance="a"}
        values: 2x60
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 9m
        exp_samples: []
      - expr: count without (alertstate, job, severity) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples:
          - labels: '{alertname="DinserveVersionRefused"}'
            value: 1

  - name: A card gives way to the CPU
    interval: 1m
    input_series:
      - series: up{job="dinserve", instance="a"}
        values: 1x60
      - series: dinserve_gpu_fallback_workers{job="dinserve", instance="a"}
        values: 1x60
    promql_expr_test:
      - expr: count without (alertstate, job, severity) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples:
          - labels: '{alertname="DinserveGpuFailed"}'
            value: 1

  - name: One replica stays behind
    interval: 1m
    input_series:
      - series: up{job="dinserve", instance="a"}
        values: 1x60
      - series: dinserve_serving_workers{job="dinserve", instance="a", version="v2"}
        values: 2x60
      - series: dinserve_serving_workers{job="dinserve", instance="b", version="v1"}
        values: 2x60
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 9m
        exp_samples: []
      - expr: count without (alertstate, job, severity) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples:
          - labels: '{alertname="DinserveVersionsDiffer"}'
            value: 1

  - name: A swap finishes
    interval: 1m
    input_series:
      - series: up{job="dinserve", instance="a"}
        values: 1x60
      - series: dinserve_serving_workers{job="dinserve", instance="a", version="v2"}
        values: 1 1 2x30
      - series: dinserve_serving_workers{job="dinserve", instance="a", version="v1"}
        values: 1 1 stale
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 11m
        exp_samples: []

  - name: The event store is lost, and events are refused
    interval: 1m
    input_series:
      - series: up{job="dinserve", instance="a"}
        values: 1x60
      - series: dinserve_event_store_down_workers{job="dinserve", instance="a"}
        values: 2x60
      - series: dinserve_event_requests_total{job="dinserve", instance="a", code="ok"}
        values: 500x60
      - series: dinserve_event_requests_total{job="dinserve", instance="a", code="unavailable"}
        values: 0+600x60
    promql_expr_test:
      - expr: count without (alertstate, job, severity) (ALERTS{alertstate="firing"})
        eval_time: 2m
        exp_samples:
          - labels: '{alertname="DinserveEventStoreDown"}'
            value: 1
      - expr: count without (alertstate, job, severity) (ALERTS{alertstate="firing"})
        eval_time: 12m
        exp_samples:
          - labels: '{alertname="DinserveEventStoreDown"}'
            value: 1
          - labels: '{alertname="DinserveEventsRefused"}'
            value: 1

  - name: Several models, of which one is down and one refuses its few callers
    interval: 1m
    input_series:
      - series: up{job="dinserve", instance="a"}
        values: 1x90
      - series: dinserve_serving_workers{job="dinserve", model="ctr", version="v1"}
        values: 2x90
      - series: dinserve_serving_workers{job="dinserve", model="cvr", version="v2"}
        values: 2x90
      - series: dinserve_model_down_workers{job="dinserve", model="ctr"}
        values: 0x90
      - series: dinserve_model_down_workers{job="dinserve", model="new"}
        values: 1x90
      - series: dinserve_model_requests_total{job="dinserve", model="ctr", code="ok"}
        values: 0+9000x90
      - series: dinserve_model_requests_total{job="dinserve", model="cvr", code="invalid_request"}
        values: 0+9x90
    promql_expr_test:
      - expr: count without (alertstate, job, severity) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - labels: '{alertname="DinserveModelDown", model="new"}'
            value: 1
          - labels: '{alertname="DinserveModelRefusals", model="cvr"}'
            value: 1

  - name: A canary fails more than the current version, even with all the traffic
    interval: 1m
    input_series:
      - series: up{job="dinserve", instance="a"}
        values: 1x90
      - series: dinserve_rollout_requests_total{job="dinserve", version="worse", side="current"}
        values: 0+900x90
      - series: dinserve_rollout_errors_total{job="dinserve", version="worse", side="current"}
        values: 0+9x90
      - series: dinserve_rollout_requests_total{job="dinserve", version="worse", side="new"}
        values: 0+90x90
      - series: dinserve_rollout_errors_total{job="dinserve", version="worse", side="new"}
        values: 0+10x90
      - series: dinserve_rollout_requests_total{job="dinserve", version="alone", side="current"}
        values: 0+0x90
      - series: dinserve_rollout_errors_total{job="dinserve", version="alone", side="current"}
        values: 0+0x90
      - series: dinserve_rollout_requests_total{job="dinserve", version="alone", side="new"}
        values: 0+90x90
      - series: dinserve_rollout_errors_total{job="dinserve", version="alone", side="new"}
        values: 0+10x90
    promql_expr_test:
      - expr: count without (alertstate, job, severity) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - labels: '{alertname="DinserveRolloutErrors", version="worse"}'
            value: 1
          - labels: '{alertname="DinserveRolloutErrors", version="alone"}'
            value: 1

  - name: A canary gets the same callers' mistakes, or a stray one
    interval: 1m
    input_series:
      - series: up{job="dinserve", instance="a"}
        values: 1x90
      - series: dinserve_rollout_requests_total{job="dinserve", version="alike", side="current"}
        values: 0+900x90
      - series: dinserve_rollout_errors_total{job="dinserve", version="alike", side="current"}
        values: 0+90x90
      - series: dinserve_rollout_requests_total{job="dinserve", version="alike", side="new"}
        values: 0+90x90
      - series: dinserve_rollout_errors_total{job="dinserve", version="alike", side="new"}
        values: 0+9x90
      - series: dinserve_rollout_requests_total{job="dinserve", version="stray", side="current"}
        values: 0+900x90
      - series: dinserve_rollout_errors_total{job="dinserve", version="stray", side="current"}
        values: 0+0x90
      - series: dinserve_rollout_requests_total{job="dinserve", version="stray", side="new"}
        values: 0+5x90
      - series: dinserve_rollout_errors_total{job="dinserve", version="stray", side="new"}
        values: 0+0.2x90
    promql_expr_test:
      - expr: count without (alertstate, job, severity) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: []

  - name: A rollout can't be run
    interval: 1m
    input_series:
      - series: up{job="dinserve", instance="a"}
        values: 1x90
      - series: dinserve_rollout_suspended_workers{job="dinserve", instance="a"}
        values: 1x90
    promql_expr_test:
      - expr: count without (alertstate, job, severity) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples:
          - labels: '{alertname="DinserveRolloutSuspended"}'
            value: 1

  - name: Skew, once two replicas have sampled enough between them
    interval: 1m
    input_series:
      - series: up{job="dinserve", instance="a"}
        values: 1x90
      - series: dinserve_skew_samples_total{job="dinserve", instance="a", version="v1", feature="price", source="summary", judged="yes", bin="1"}
        values: 0+3x90
      - series: dinserve_skew_samples_total{job="dinserve", instance="a", version="v1", feature="price", source="summary", judged="yes", bin="above"}
        values: 0+0x90
      - series: dinserve_skew_samples_total{job="dinserve", instance="a", version="v1", feature="price", source="any", judged="yes", bin="1"}
        values: 0+0x90
      - series: dinserve_skew_samples_total{job="dinserve", instance="a", version="v1", feature="price", source="any", judged="yes", bin="above"}
        values: 0+3x90
      - series: dinserve_skew_samples_total{job="dinserve", instance="b", version="v1", feature="price", source="summary", judged="yes", bin="1"}
        values: 0+3x90
      - series: dinserve_skew_samples_total{job="dinserve", instance="b", version="v1", feature="price", source="summary", judged="yes", bin="above"}
        values: 0+0x90
      - series: dinserve_skew_samples_total{job="dinserve", instance="b", version="v1", feature="price", source="any", judged="yes", bin="1"}
        values: 0+0x90
      - series: dinserve_skew_samples_total{job="dinserve", instance="b", version="v1", feature="price", source="any", judged="yes", bin="above"}
        values: 0+3x90
    promql_expr_test:
      - expr: count without (alertstate, job, severity) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples: []
      - expr: count without (alertstate, job, severity) (ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples:
          - labels: '{alertname="DinserveSkew", version="v1", feature="price"}'
            value: 1

  - name: Skew in only the best candidates, or in bins that are not judged
    interval: 1m
    input_series:
      - series: up{job="dinserve", instance="a"}
        values: 1x90
      - series: dinserve_skew_samples_total{job="dinserve", instance="a", version="v1", feature="price", source="summary", judged="yes", bin="1"}
        values: 0+50x90
      - series: dinserve_skew_samples_total{job="dinserve", instance="a", version="v1", feature="price", source="summary", judged="yes", bin="above"}
        values: 0+0x90
      - series: dinserve_skew_samples_total{job="dinserve", instance="a", version="v1", feature="price", source="any", judged="yes", bin="1"}
        values: 0+50x90
      - series: dinserve_skew_samples_total{job="dinserve", instance="a", version="v1", feature="price", source="any", judged="yes", bin="above"}
        values: 0+0x90
      - series: dinserve_skew_samples_total{job="dinserve", instance="a", version="v1", feature="price", source="best", judged="yes", bin="1"}
        values: 0+0x90
      - series: dinserve_skew_samples_total{job="dinserve", instance="a", version="v1", feature="price", source="best", judged="yes", bin="above"}
        values: 0+50x90
      - series: dinserve_skew_samples_total{job="dinserve", instance="a", version="v1", feature="hour", source="summary", judged="no", bin="1"}
        values: 0+50x90
      - series: dinserve_skew_samples_total{job="dinserve", instance="a", version="v1", feature="hour", source="summary", judged="no", bin="above"}
        values: 0+0x90
      - series: dinserve_skew_samples_total{job="dinserve", instance="a", version="v1", feature="hour", source="any", judged="no", bin="1"}
        values: 0+0x90
      - series: dinserve_skew_samples_total{job="dinserve", instance="a", version="v1", feature="hour", source="any", judged="no", bin="above"}
        values: 0+50x90
    promql_expr_test:
      - expr: count without (alertstate, job, severity) (ALERTS{alertstate="firing"})
        eval_time: 80m
        exp_samples: []
