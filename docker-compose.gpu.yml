# The workers on NVIDIA GPUs.
#
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up

x-worker: &worker
  build:
    target: cuda
  cpus: !reset null
  mem_limit: !reset null
  # `local` maps its peer's pool by CUDA IPC, so each sees the other's process and GPU.
  pid: host
  ipc: host
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}
  # `ucx` locks the pool in memory. Set RDMA_DEVICES=/dev/infiniband on a host that has it.
  ulimits:
    memlock: -1
  devices:
    - ${RDMA_DEVICES:-/dev/null}

services:
  prefill:
    <<: *worker
    environment:
      KVTRANSFER_DEVICE: ${PREFILL_DEVICE:-cuda:0}

  decode:
    <<: *worker
    environment:
      KVTRANSFER_DEVICE: ${DECODE_DEVICE:-cuda:0}
