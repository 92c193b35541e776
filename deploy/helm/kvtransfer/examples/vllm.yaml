# vLLM, with a GPU and RDMA for each worker. Not run on GPUs.
engine: vllm
rdma: {type: verbs}
router: {replicas: 2}
prefill: {replicas: 2, surge: false}
decode: {replicas: 4, surge: false}
store: {memory: 28Gi}
