# Recording rules for a dashboard.
groups:
  - name: aiorpc
    rules:
      - record: aiorpc:calls:rate5m
        expr: sum by (function, outcome) (rate(aiorpc_calls_total[5m]))
      - record: aiorpc:call_seconds:p99
        expr: histogram_quantile(0.99, sum by (function, le) (rate(aiorpc_call_seconds_bucket[5m])))
      # Add replicas if it stays above 0.
      - record: aiorpc:shed:ratio
        expr: sum(rate(aiorpc_calls_total{outcome="overloaded"}[5m])) / sum(rate(aiorpc_calls_total[5m]))
      # The log has each, by request id.
      - record: aiorpc:errors:increase5m
        expr: sum(increase(aiorpc_calls_total{outcome="error"}[5m]))
