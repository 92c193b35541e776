# Kimi-K2 under vLLM at TP 8, with DCP 8 on decode, on two nodes of 8 H200s. Not run at this size.
# Pin `revision`, since --trust-remote-code runs the model's code. An upgrade needs a spare node
# for each role.
model: moonshotai/Kimi-K2-Thinking
engine: vllm
transport: ucx
rdma: {type: verbs}
models: {size: 2Ti} # Two revisions of the weights.
router: {replicas: 2}
prefill:
  tensorParallelSize: 8
  resources: &resources
    requests: {cpu: "32", memory: 512Gi}
    limits: {memory: 512Gi}
  args:
    - --trust-remote-code
    - --block-size=64
    - --enable-auto-tool-choice
    - --tool-call-parser=kimi_k2
    - --reasoning-parser=kimi_k2
decode:
  tensorParallelSize: 8
  decodeContextParallelSize: 8
  resources: *resources
  args:
    - --trust-remote-code
    - --block-size=64
    - --cp-kv-cache-interleave-size=64
    - --enable-auto-tool-choice
    - --tool-call-parser=kimi_k2
    - --reasoning-parser=kimi_k2
store: {memory: 128Gi, disk: 1Ti}
