# DeepSeek-V3 under vLLM on AWS, where each worker spans two nodes of 8 H100s. Never run.
# The cluster needs the LeaderWorkerSet controller, and the images need AWS's libfabric.
model: deepseek-ai/DeepSeek-V3
engine: vllm
transport: ucx
rdma: {type: efa, count: 16}
models: {existingClaim: models}
prefill: {nodes: 2, tensorParallelSize: 8, pipelineParallelSize: 2}
decode: {nodes: 2, tensorParallelSize: 16}
store: {enabled: false}
