# The scrape job must be named ortserve.
groups:
  - name: ortserve
    rules:
      - alert: OrtserveDown
        expr: absent(up{job="ortserve"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No replica answers Prometheus.

      - alert: OrtserveReplicaDown
        expr: up{job="ortserve"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer Prometheus; read its log."

      # A 4xx is the caller's fault, and counts on neither side.
      - alert: OrtserveErrors
        expr: |
          sum by (model, version) (rate(ortserve_requests_total{status=~"5.."}[5m]))
            / sum by (model, version) (rate(ortserve_requests_total{status!~"4.."}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of predictions fail
            {{ if $labels.model }}on {{ $labels.model }}:{{ $labels.version }}{{ else }}before they reach a version{{ end }}.

      # On the wait and not the whole latency, since what is slow for a run depends on the model.
      - alert: OrtserveQueueSlow
        expr: |
          histogram_quantile(0.95, sum by (model, version, le) (rate(ortserve_queue_duration_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests for {{ $labels.model }}:{{ $labels.version }} wait over a second to run; add replicas."

      # increase() misses the step with which a counter first appears, hence the second half.
      # The reasons left out are no faults: a host without a card, and models with no use for one.
      - alert: OrtserveGpuFallback
        expr: |
          sum by (model, version, reason) (
            increase(ortserve_device_fallbacks_total{reason!~"no_gpu|no_gpu_nodes|quantized|slower"}[15m]) > 0
            or (
              ortserve_device_fallbacks_total{reason!~"no_gpu|no_gpu_nodes|quantized|slower"} > 0
              unless last_over_time(ortserve_device_fallbacks_total[1h] offset 15m)
            )
          )
        labels: {severity: warning}
        annotations:
          summary: "The CPU took over {{ $labels.model }}:{{ $labels.version }} from a GPU: {{ $labels.reason }}."

      - alert: OrtserveGpuMemoryFull
        expr: ortserve_gpu_memory_used_bytes / ortserve_gpu_memory_total_bytes > 0.95
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} of {{ $labels.instance }} is nearly full; set gpu_memory_mb or serve fewer models."

      - alert: OrtserveWorkerReplaced
        expr: increase(ortserve_worker_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} replaced a worker: {{ $labels.reason }}."

      # The whole server may be restarted from outside, which the counter above cannot see.
      - alert: OrtserveRestarting
        expr: changes(ortserve_process_start_time_seconds[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} restarted {{ $value }} times in 30 minutes; read its log."

      - alert: OrtserveStoreDown
        expr: ortserve_store_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach its store, so only its loaded models answer."

      - alert: OrtserveStoreNeedsRepair
        # Over time, since each worker reports its own last collection.
        expr: max_over_time(ortserve_damaged_records[10m]) + max_over_time(ortserve_collection_failed[10m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} found a damaged record, or cannot collect unused files; read its log."

      # The load is tried again every 10 s, so a passing failure does not fire it.
      - alert: OrtserveVersionStale
        expr: ortserve_version_stale > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.instance }} still answers from {{ $labels.model }}:{{ $labels.version }}, since it cannot load
            the model's latest change; its description there says why.

      # No rate, since a mismatch may come before the first scrape.
      - alert: OrtserveMergeMismatch
        expr: ortserve_merge_audits_total{result="mismatch"} > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }}:{{ $labels.version }} answered differently when merged, and no longer merges."

      - alert: OrtserveVersionDisabled
        expr: ortserve_disabled_versions > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has disabled a version that kept killing its worker; its log names it."

      # The greatest and not the sum, since every replica counts the same rollback.
      # The second half is for a model's first rollout, if that begins and ends between two scrapes.
      - alert: OrtserveRolledBack
        expr: |
          max by (model) (
            increase(ortserve_rollouts_total{outcome="rolled_back"}[15m]) > 0
            or (
              ortserve_rollouts_total{outcome="rolled_back"} > 0
              unless last_over_time(ortserve_rollouts_total[1h] offset 15m)
            )
          )
        labels: {severity: warning}
        annotations:
          summary: "A rollout of {{ $labels.model }} was rolled back; GET /models/{{ $labels.model }}/rollout says why."

      - alert: OrtserveRolloutWaiting
        expr: max by (model, version) (ortserve_rollout_overdue_seconds) > 3600
        labels: {severity: warning}
        annotations:
          summary: "The rollout of {{ $labels.model }}:{{ $labels.version }} has waited an hour for enough requests."

      # No warning, since a retrained model is meant to differ. Dropped copies count on neither side.
      - alert: OrtserveShadowDisagrees
        expr: |
          sum by (model, version) (rate(ortserve_shadow_requests_total{result=~"disagreed|failed"}[5m]))
            / sum by (model, version) (rate(ortserve_shadow_requests_total{result!="dropped"}[5m])) > 0.05
        for: 10m
        labels: {severity: info}
        annotations:
          summary: >-
            The shadow {{ $labels.model }}:{{ $labels.version }} differs or fails on
            {{ $value | humanizePercentage }} of requests.

      - alert: OrtserveNanAnswers
        expr: |
          sum by (model, version) (rate(ortserve_nan_answers_total[5m]))
            / sum by (model, version) (rate(ortserve_requests_total{status="200"}[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the answers of {{ $labels.model }}:{{ $labels.version }} hold NaN."
