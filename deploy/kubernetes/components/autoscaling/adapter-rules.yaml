# For the configuration of prometheus-adapter, which serves these metrics to the autoscalers.
externalRules:
  - seriesQuery: '{__name__=~"kvtransfer_load_tokens|kvtransfer_load_requests", namespace!=""}'
    resources:
      overrides:
        namespace: {resource: namespace}
    # Every router reports the whole cluster's load.
    metricsQuery: max by (role) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[2m]))
