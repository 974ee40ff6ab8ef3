# For `promtool test rules`. Each test has a case that fires, beside the nearest ones that must not.
rule_files: [../../deploy/prometheus/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: one replica is a warning after five minutes, and the last is critical
    interval: 1m
    input_series:
      - {series: 'up{job="ortserve", instance="a"}', values: 1 0x20}
      - {series: 'up{job="ortserve", instance="b"}', values: 1x9 0x10}
      - {series: 'up{job="other", instance="c"}', values: 1x20}
      - {series: 'up{job="other", instance="d"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: OrtserveReplicaDown}
      - {eval_time: 10m, alertname: OrtserveDown}
      - eval_time: 9m
        alertname: OrtserveReplicaDown
        exp_alerts:
          - exp_labels: {severity: warning, job: ortserve, instance: a}
            exp_annotations: {summary: a does not answer Prometheus; read its log.}
      - &down
        eval_time: 11m
        alertname: OrtserveDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No replica answers Prometheus.}

  - name: no target at all is down too
    interval: 1m
    alert_rule_test: [*down]

  - name: callers' mistakes neither raise nor dilute the share of errors
    interval: 1m
    input_series:
      - {series: 'ortserve_requests_total{model="m", version="1", status="200"}', values: 0+96x20}
      - {series: 'ortserve_requests_total{model="m", version="1", status="503"}', values: 0+4x20}
      - {series: 'ortserve_requests_total{model="m", version="1", status="422"}', values: 0+900x20}
      - {series: 'ortserve_requests_total{model="m", version="2", status="200"}', values: 0+90x20}
      - {series: 'ortserve_requests_total{model="m", version="2", status="504"}', values: 0+10x20}
      - {series: 'ortserve_requests_total{model="m", version="2", status="422"}', values: 0+900x20}
      - {series: 'ortserve_requests_total{status="503"}', values: 0+1x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: OrtserveErrors}
      - eval_time: 10m
        alertname: OrtserveErrors
        exp_alerts:
          - exp_labels: {severity: critical, model: m, version: "2"}
            exp_annotations: {summary: "10% of predictions fail on m:2."}
          - exp_labels: {severity: critical}
            exp_annotations: {summary: 100% of predictions fail before they reach a version.}

  - name: a slow queue is one in which more than one request in twenty waits a second
    interval: 1m
    input_series:
      - {series: 'ortserve_queue_duration_seconds_bucket{model="m", version="1", le="1.0"}', values: 0+96x20}
      - {series: 'ortserve_queue_duration_seconds_bucket{model="m", version="1", le="2.5"}', values: 0+100x20}
      - {series: 'ortserve_queue_duration_seconds_bucket{model="m", version="1", le="+Inf"}', values: 0+100x20}
      - {series: 'ortserve_queue_duration_seconds_bucket{model="m", version="2", le="1.0"}', values: 0+94x20}
      - {series: 'ortserve_queue_duration_seconds_bucket{model="m", version="2", le="2.5"}', values: 0+100x20}
      - {series: 'ortserve_queue_duration_seconds_bucket{model="m", version="2", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: OrtserveQueueSlow}
      - eval_time: 15m
        alertname: OrtserveQueueSlow
        exp_alerts:
          - exp_labels: {severity: warning, model: m, version: "2"}
            exp_annotations: {summary: "Requests for m:2 wait over a second to run; add replicas."}

  - name: a fallback fires from its first count, ends, and fires at the next but not after a gap in the scrapes
    interval: 1m
    input_series:
      - series: 'ortserve_device_fallbacks_total{model="m", version="1", reason="out_of_memory"}'
        values: _x5 1x34 2x19 _x20 2x10
      - {series: 'ortserve_device_fallbacks_total{model="m", version="1", reason="no_gpu"}', values: 1+1x90}
      - {series: 'ortserve_device_fallbacks_total{model="t", version="1", reason="no_gpu_nodes"}', values: 1+1x90}
    alert_rule_test:
      - &fallback
        eval_time: 5m
        alertname: OrtserveGpuFallback
        exp_alerts:
          - exp_labels: {severity: warning, model: m, version: "1", reason: out_of_memory}
            exp_annotations: {summary: "The CPU took over m:1 from a GPU: out_of_memory."}
      - {eval_time: 30m, alertname: OrtserveGpuFallback}
      - {<<: *fallback, eval_time: 41m}
      - {eval_time: 85m, alertname: OrtserveGpuFallback}

  - name: each card is judged alone
    interval: 1m
    input_series:
      - {series: 'ortserve_gpu_memory_used_bytes{instance="a", device="cuda:0"}', values: 94x20}
      - {series: 'ortserve_gpu_memory_used_bytes{instance="a", device="cuda:1"}', values: 96x20}
      - {series: 'ortserve_gpu_memory_total_bytes{instance="a", device="cuda:0"}', values: 100x20}
      - {series: 'ortserve_gpu_memory_total_bytes{instance="a", device="cuda:1"}', values: 100x20}
    alert_rule_test:
      - {eval_time: 14m, alertname: OrtserveGpuMemoryFull}
      - eval_time: 16m
        alertname: OrtserveGpuMemoryFull
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, device: "cuda:1"}
            exp_annotations: {summary: "cuda:1 of a is nearly full; set gpu_memory_mb or serve fewer models."}

  - name: a replaced worker fires for a quarter of an hour
    interval: 1m
    input_series:
      - {series: 'ortserve_worker_restarts_total{instance="a", reason="stuck"}', values: 0x50}
      - {series: 'ortserve_worker_restarts_total{instance="b", reason="stuck"}', values: 0x19 1x30}
    alert_rule_test:
      - {eval_time: 10m, alertname: OrtserveWorkerReplaced}
      - eval_time: 21m
        alertname: OrtserveWorkerReplaced
        exp_alerts:
          - exp_labels: {severity: warning, instance: b, reason: stuck}
            exp_annotations: {summary: "b replaced a worker: stuck."}
      - {eval_time: 40m, alertname: OrtserveWorkerReplaced}

  - name: two restarts may be upgrades, and three are a loop
    interval: 1m
    input_series:
      - {series: 'ortserve_process_start_time_seconds{instance="a"}', values: 1x4 2x4 3x10}
      - {series: 'ortserve_process_start_time_seconds{instance="b"}', values: 1x4 2x4 3x4 4x5}
    alert_rule_test:
      - eval_time: 20m
        alertname: OrtserveRestarting
        exp_alerts:
          - exp_labels: {severity: warning, instance: b}
            exp_annotations: {summary: b restarted 3 times in 30 minutes; read its log.}

  - name: a damaged record fires, and a collection that failed once does not
    interval: 1m
    input_series:
      - {series: 'ortserve_damaged_records{instance="a"}', values: 1x40}
      - {series: 'ortserve_collection_failed{instance="a"}', values: 0x40}
      - {series: 'ortserve_damaged_records{instance="b"}', values: 0x40}
      - {series: 'ortserve_collection_failed{instance="b"}', values: 1 0x39}
    alert_rule_test:
      - eval_time: 35m
        alertname: OrtserveStoreNeedsRepair
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a found a damaged record, or cannot collect unused files; read its log."}

  - name: a replica that stays on an old version fires, and one that soon catches up does not
    interval: 1m
    input_series:
      - {series: 'ortserve_version_stale{instance="a", model="m", version="1"}', values: 0 1 1 0x5}
      - {series: 'ortserve_version_stale{instance="b", model="m", version="1"}', values: 0 1x4 0 0}
    alert_rule_test:
      - {eval_time: 2m, alertname: OrtserveVersionStale}
      - eval_time: 4m
        alertname: OrtserveVersionStale
        exp_alerts:
          - exp_labels: {severity: critical, instance: b, model: m, version: "1"}
            exp_annotations:
              summary: >-
                b still answers from m:1, since it cannot load the model's latest change; its description there says
                why.
      - {eval_time: 7m, alertname: OrtserveVersionStale}

  - name: the first mismatch of an audit fires
    interval: 1m
    input_series:
      - {series: 'ortserve_merge_audits_total{model="m", version="1", result="ok"}', values: 5+5x3}
      - {series: 'ortserve_merge_audits_total{model="m", version="1", result="mismatch"}', values: _ _ 1 1}
    alert_rule_test:
      - {eval_time: 1m, alertname: OrtserveMergeMismatch}
      - eval_time: 2m
        alertname: OrtserveMergeMismatch
        exp_alerts:
          - exp_labels: {severity: critical, model: m, version: "1", result: mismatch}
            exp_annotations: {summary: "m:1 answered differently when merged, and no longer merges."}

  - name: a disabled version fires at once
    interval: 1m
    input_series:
      - {series: 'ortserve_disabled_versions{instance="a"}', values: 0 0 1}
      - {series: 'ortserve_store_up{instance="a"}', values: 1 0 0 0}
    alert_rule_test:
      - {eval_time: 2m, alertname: OrtserveStoreDown}
      - eval_time: 3m
        alertname: OrtserveStoreDown
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a cannot reach its store, so only its loaded models answer."}
      - {eval_time: 1m, alertname: OrtserveVersionDisabled}
      - eval_time: 2m
        alertname: OrtserveVersionDisabled
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: a has disabled a version that kept killing its worker; its log names it.}

  - name: a rollback fires once for all replicas, and a promotion does not
    interval: 1m
    input_series:
      - {series: 'ortserve_rollouts_total{instance="a", model="m", outcome="rolled_back"}', values: 0 0 1x20}
      - {series: 'ortserve_rollouts_total{instance="b", model="m", outcome="rolled_back"}', values: 0 0 1x20}
      - {series: 'ortserve_rollouts_total{instance="a", model="n", outcome="promoted"}', values: 0 0 1x20}
      - {series: 'ortserve_rollouts_total{instance="a", model="o", outcome="rolled_back"}', values: _ _ 1x20}
    alert_rule_test:
      - {eval_time: 1m, alertname: OrtserveRolledBack}
      - eval_time: 2m
        alertname: OrtserveRolledBack
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations: {summary: A rollout of m was rolled back; GET /models/m/rollout says why.}
          - exp_labels: {severity: warning, model: o}
            exp_annotations: {summary: A rollout of o was rolled back; GET /models/o/rollout says why.}
      - {eval_time: 20m, alertname: OrtserveRolledBack}

  - name: a step fires once it is an hour overdue
    interval: 1m
    input_series:
      - {series: 'ortserve_rollout_overdue_seconds{instance="a", model="m", version="2"}', values: 3540 3600 3660 0}
    alert_rule_test:
      - {eval_time: 1m, alertname: OrtserveRolloutWaiting}
      - eval_time: 2m
        alertname: OrtserveRolloutWaiting
        exp_alerts:
          - exp_labels: {severity: warning, model: m, version: "2"}
            exp_annotations: {summary: "The rollout of m:2 has waited an hour for enough requests."}
      - {eval_time: 3m, alertname: OrtserveRolloutWaiting}

  - name: a shadow fires for disagreements and failures, and not for dropped copies
    interval: 1m
    input_series:
      - {series: 'ortserve_shadow_requests_total{model="m", version="2", result="agreed"}', values: 0+92x15}
      - {series: 'ortserve_shadow_requests_total{model="m", version="2", result="disagreed"}', values: 0+4x15}
      - {series: 'ortserve_shadow_requests_total{model="m", version="2", result="failed"}', values: 0+4x15}
      - {series: 'ortserve_shadow_requests_total{model="m", version="2", result="dropped"}', values: 0+900x15}
      - {series: 'ortserve_shadow_requests_total{model="n", version="2", result="agreed"}', values: 0+96x15}
      - {series: 'ortserve_shadow_requests_total{model="n", version="2", result="disagreed"}', values: 0+4x15}
      - {series: 'ortserve_shadow_requests_total{model="n", version="2", result="dropped"}', values: 0+900x15}
    alert_rule_test:
      - {eval_time: 9m, alertname: OrtserveShadowDisagrees}
      - eval_time: 12m
        alertname: OrtserveShadowDisagrees
        exp_alerts:
          - exp_labels: {severity: info, model: m, version: "2"}
            exp_annotations: {summary: "The shadow m:2 differs or fails on 8% of requests."}

  - name: NaN fires in over a hundredth of the answers
    interval: 1m
    input_series:
      - {series: 'ortserve_nan_answers_total{model="m", version="1"}', values: 0+20x10}
      - {series: 'ortserve_requests_total{model="m", version="1", status="200"}', values: 0+1000x10}
      - {series: 'ortserve_requests_total{model="m", version="1", status="422"}', values: 0+9000x10}
      - {series: 'ortserve_nan_answers_total{model="m", version="2"}', values: 0+5x10}
      - {series: 'ortserve_requests_total{model="m", version="2", status="200"}', values: 0+1000x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: OrtserveNanAnswers}
      - eval_time: 7m
        alertname: OrtserveNanAnswers
        exp_alerts:
          - exp_labels: {severity: warning, model: m, version: "1"}
            exp_annotations: {summary: "2% of the answers of m:1 hold NaN."}
