# vLLM as the workers, on top of the GPU file. See docs/deployment.md.
#
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml -f docker-compose.vllm.yml up

x-worker: &worker
  build:
    target: vllm
  healthcheck:
    test: [CMD, curl, --silent, --fail, --noproxy, "*", "http://127.0.0.1:8000/health"]

services:
  router:
    command:
      - router
      - --port=8000
      - --prefill=http://prefill:8000?kv_port=7100
      - --decode=http://decode:8000?kv_port=7100

  # By default both share the first GPU.
  prefill:
    <<: *worker
    environment:
      CUDA_VISIBLE_DEVICES: ${PREFILL_GPUS:-0}
    command: >-
      ${KVTRANSFER_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      --revision=${KVTRANSFER_REVISION:-main}
      --host=0.0.0.0 --port=8000 --shutdown-timeout=25 --enable-prompt-tokens-details
      --kv-transfer-config='{"kv_role": "kv_producer", "kv_port": 7100,
      "kv_connector": "KVTransferConnector",
      "kv_connector_module_path": "kvtransfer.integrations.vllm",
      "kv_load_failure_policy": "recompute"}'
      ${WORKER_OPTIONS:---gpu-memory-utilization=0.4}

  decode:
    <<: *worker
    environment:
      CUDA_VISIBLE_DEVICES: ${DECODE_GPUS:-0}
    command: >-
      ${KVTRANSFER_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      --revision=${KVTRANSFER_REVISION:-main}
      --host=0.0.0.0 --port=8000 --shutdown-timeout=25 --enable-prompt-tokens-details
      --kv-transfer-config='{"kv_role": "kv_consumer", "kv_port": 7100,
      "kv_connector": "KVTransferConnector",
      "kv_connector_module_path": "kvtransfer.integrations.vllm",
      "kv_load_failure_policy": "recompute"}'
      ${WORKER_OPTIONS:---gpu-memory-utilization=0.4}
