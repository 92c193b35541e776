# For `promtool test rules`: each alert stays quiet on a healthy cluster, and fires on its fault.
rule_files: [../../deploy/monitoring/alerts.yml]
tests:
  - name: healthy
    interval: 1m
    input_series:
      - {series: kvtransfer_queued_prompts, values: 0x30}
      - {series: 'kvtransfer_workers{role="decode", state="ready"}', values: 2x30}
      - {series: 'kvtransfer_responses_total{status="200"}', values: 0+1000x30}
      - {series: 'kvtransfer_responses_total{status="503"}', values: 0+1x30}
      - {series: 'kvtransfer_handoffs_total{route="disaggregated"}', values: 0+1000x30}
      - {series: 'kvtransfer_handoffs_total{route="recomputed"}', values: 0+10x30}
      - {series: 'kvtransfer_pull_failures_total{reason="corrupt_data"}', values: 0x30}
      - {series: 'kvtransfer_fallbacks_total{transport="ucx"}', values: 1x30}
      - {series: 'kvtransfer_pull_bytes_total{transport="ucx"}', values: 0x30}
      - {series: kvtransfer_blocks, values: 100x30}
      - {series: kvtransfer_blocks_in_use, values: 90x30}
      - {series: 'kvtransfer_store_errors_total{tier="disk"}', values: 3x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 20m, exp_samples: []}

  - name: everything is wrong
    interval: 1m
    input_series:
      - {series: kvtransfer_queued_prompts, values: 5x30}
      - {series: 'kvtransfer_workers{role="decode", state="ready"}', values: 0x30}
      - {series: 'kvtransfer_workers{role="decode", state="unreachable"}', values: 2x30}
      - {series: 'kvtransfer_responses_total{status="200"}', values: 0+1000x30}
      - {series: 'kvtransfer_responses_total{status="503"}', values: 0+100x30}
      - {series: 'kvtransfer_handoffs_total{route="disaggregated"}', values: 0+1000x30}
      - {series: 'kvtransfer_handoffs_total{route="recomputed"}', values: 0+100x30}
      - {series: 'kvtransfer_pull_failures_total{reason="corrupt_data"}', values: 0x15 1x15}
      - {series: 'kvtransfer_fallbacks_total{transport="ucx"}', values: 1x30}
      - {series: 'kvtransfer_pull_bytes_total{transport="ucx"}', values: 9x30}
      - {series: kvtransfer_blocks, values: 100x30}
      - {series: kvtransfer_blocks_in_use, values: 99x30}
      - {series: 'kvtransfer_store_errors_total{tier="disk"}', values: 0x15 3x15}
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 20m
        exp_samples: [{value: 9}]

  - name: ucx runs on TCP under vLLM
    interval: 1m
    input_series:
      - {series: kvtransfer_queued_prompts, values: 0x30}
      - {series: 'vllm:kvtransfer_fallbacks_total{transport="ucx"}', values: 1x30}
      - {series: 'vllm:kvtransfer_pull_bytes_total{transport="ucx"}', values: 9x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{alertname="KVTransferSlowTransport"}', value: 1}]

  - name: nothing is scraped
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{alertname="KVTransferNoRouter"}', value: 1}]
