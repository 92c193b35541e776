# DeepSeek-V3 under vLLM at TP 8, on two nodes of 8 H200s with RDMA. Not run at this size.
# Pin `revision`. An upgrade needs a spare node for each role.
model: deepseek-ai/DeepSeek-V3
engine: vllm
transport: ucx
rdma: {type: verbs}
models: {size: 2Ti} # Two revisions of the weights.
router: {replicas: 2}
prefill: &worker
  tensorParallelSize: 8
  resources:
    requests: {cpu: "32", memory: 512Gi}
    limits: {memory: 512Gi}
decode: *worker
store: {memory: 128Gi, disk: 1Ti}
