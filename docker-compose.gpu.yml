# The workers on NVIDIA GPUs. The store sees those too, to copy from them with no socket.
#
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up

x-gpu: &gpu
  build:
    target: cuda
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

x-worker: &worker
  <<: *gpu
  cpus: !reset null
  mem_limit: !reset null

services:
  store: *gpu

  prefill:
    <<: *worker
    environment:
      KVTRANSFER_DEVICE: ${PREFILL_DEVICE:-cuda:0}

  decode:
    <<: *worker
    environment:
      KVTRANSFER_DEVICE: ${DECODE_DEVICE:-cuda:0}
