groups:
  - name: kvtransfer
    rules:
      - alert: KVTransferNoRouter
        expr: absent(kvtransfer_queued_prompts)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No router is being scraped.

      - alert: KVTransferNoDecodeWorker
        expr: max(kvtransfer_workers{role="decode", state="ready"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No decode worker is ready, so every request fails. Run `kvtransfer status`.

      - alert: KVTransferWorkerLost
        expr: max by (role, state) (kvtransfer_workers{state=~"unreachable|incompatible|waiting"}) > 0
        for: 10m # Longer than most models take to load.
        labels: {severity: warning}
        annotations:
          summary: A {{ $labels.role }} worker is {{ $labels.state }}. `kvtransfer status` says why.

      - alert: KVTransferRequestsFail
        expr: >-
          sum(rate(kvtransfer_responses_total{status=~"5.."}[5m]))
          / sum(rate(kvtransfer_responses_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests end in a server error."

      - alert: KVTransferRequestsQueue
        expr: sum(kvtransfer_queued_prompts) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Every decode worker is full. Add some, or raise --max-requests.

      - alert: KVTransferRecomputes
        expr: >-
          sum(rate(kvtransfer_handoffs_total{route="recomputed"}[5m]))
          / sum(rate(kvtransfer_handoffs_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Decode recomputes {{ $value | humanizePercentage }} of prompts.
            kvtransfer_pull_failures_total has the reasons.

      - alert: KVTransferCorruptData
        expr: increase(kvtransfer_pull_failures_total{reason="corrupt_data"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: KV failed its checksum on the way to {{ $labels.instance }}, and was not used.

      - alert: KVTransferSlowTransport
        expr: >-
          {__name__=~"(vllm:|sglang:)?kvtransfer_fallbacks_total", transport="ucx"} > 0
          and on () {__name__=~"(vllm:|sglang:)?kvtransfer_pull_bytes_total", transport="ucx"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} reads over TCP in a cluster that uses RDMA.
            Run `kvtransfer doctor --peer`.

      - alert: KVTransferPoolFull
        expr: kvtransfer_blocks_in_use / kvtransfer_blocks > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The pool of {{ $labels.instance }} is full. Raise --num-blocks, or add workers.

      - alert: KVTransferStoreErrors
        expr: increase(kvtransfer_store_errors_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The store's {{ $labels.tier }} is full, damaged or unreachable. See its log.
