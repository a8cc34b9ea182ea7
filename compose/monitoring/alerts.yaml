groups:
  - name: anycard
    rules:
      - alert: ServerDown
        expr: up{job="anycard"} == 0
        for: 5m  # Longer than a restart.
        labels: {severity: critical}
        annotations:
          summary: The server does not answer. Give its log to `anycard explain`.

      - alert: EngineUnhealthy
        expr: anycard_healthy == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The server answers, and its engine cannot run the model.

      - alert: EngineRestarted
        expr: anycard_engine_restarts > min_over_time(anycard_engine_restarts[1h])
        labels: {severity: warning}
        annotations:
          summary: The engine died or hung in the last hour. Its log says why.

      - alert: RequestsWaiting
        expr: sum by (instance) (vllm:num_requests_waiting) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The queue has not emptied for ten minutes. Add a replica.

      - alert: QueueFull
        expr: increase(anycard_refused_requests_total{status="429"}[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Requests are turned away. Add a replica, or raise max-num-queued-reqs.

      - alert: CacheFull
        expr: max by (instance) (vllm:kv_cache_usage_perc) > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The KV cache is full. Lower max-num-seqs, or give it more memory.

      - alert: SlowFirstToken
        expr: >-
          histogram_quantile(0.95,
            sum by (instance, le) (rate(vllm:time_to_first_token_seconds_bucket[5m]))) > 30
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits over 30 seconds for its first token.
