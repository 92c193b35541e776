# docs/kubernetes.md shows the common tasks, and examples/ has whole settings.

# A Hugging Face name, or a folder under /models (see `models`).
model: HuggingFaceTB/SmolLM2-135M-Instruct
# The model's commit. Pin one, or a pod that starts later may load other weights and not pair.
revision: main
# What clients call the model. The default is `model`.
servedModelName: ""
# Your own name for a folder's weights, so that pods need not hash them. Change it whenever the
# files change. The chart adds a digest of `model` and `revision` to it.
weightsId: ""

# What the workers run: embedded, vllm or sglang.
engine: embedded
# How KV moves: auto, ucx or zmq.
transport: auto
# Seconds that a stopping pod has to finish its requests. It exits as soon as they have ended.
shutdownTimeout: 600

# Variables for every pod. Any option can be set as KVTRANSFER_<OPTION>.
env: {}
# The name of a Secret with more variables, such as HF_TOKEN and KVTRANSFER_API_KEY.
envSecret: ""

image:
  repository: kvtransfer
  # The tag that you gave each target of deploy/Dockerfile.
  tags: {cpu: cpu, cuda: cuda, vllm: vllm, sglang: sglang}
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

prefill: &worker
  replicas: 1
  tensorParallelSize: 1
  # These two are for vLLM only.
  pipelineParallelSize: 1
  decodeContextParallelSize: 1
  # How many nodes one worker spans. Above 1, the role is a LeaderWorkerSet.
  nodes: 1
  # GPUs for each pod. With `auto`, the embedded engine runs on the CPU, and the others get one GPU
  # for each rank.
  gpus: auto
  # Whether an upgrade starts a new worker before it stops an old one. That needs spare GPUs.
  # Without it, run two or more replicas.
  surge: true
  # Replaces `replicas`. It needs `monitoring` and prometheus-adapter.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    # For each prefill worker, the tokens that it has yet to compute.
    target: 2048
  # More options for the engine's command line.
  args: []
  env: {}
  # Requests and limits, without GPUs and RDMA. The default is 3Gi and up to 2 cores on the CPU, and
  # otherwise 32Gi and 4 to 8 cores for each GPU. The embedded engine sizes itself from the limits.
  resources: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# The same values as for `prefill`.
decode:
  <<: *worker
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    # For each decode worker, the requests in progress.
    target: 48

router:
  replicas: 1
  # ClusterIP, NodePort or LoadBalancer.
  serviceType: ClusterIP
  # The name of a Secret with tls.crt and tls.key. With one, the router serves HTTPS.
  tlsSecret: ""
  args: []
  env: {}
  # The default is 1Gi.
  resources: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

store:
  enabled: true
  # The memory tier, such as 28Gi. The default is half of the pod's memory, up to 4Gi.
  memory: ""
  # The size of the disk tier's volume, or "" for no disk tier. The tier fills nine tenths of it.
  disk: 20Gi
  storageClass: ""
  # A valkey:// or mooncake:// URL. Put one that has a password in `envSecret`, as KVTRANSFER_BACKEND.
  backend: ""
  args: []
  env: {}
  # The default is 2Gi, or `memory` and 4Gi more.
  resources: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

rdma:
  # none; verbs, for InfiniBand or RoCE; or efa, for AWS.
  type: none
  # The device plug-in's resource. The default is rdma/rdma_shared_device_a, or vpc.amazonaws.com/efa.
  resource: ""
  # How many of them each worker's pod gets. The store gets one.
  count: 1

# A volume that the router and all workers share, as /models. Hugging Face downloads go there too.
# Without one, each pod downloads the model for itself.
models:
  # The name of a claim that you made,
  existingClaim: ""
  # or the size of a new ReadWriteMany claim, such as 1Ti.
  size: ""
  storageClass: ""

token:
  # The name of a Secret whose key `token` holds the cluster token. Without one, the chart makes a
  # token at the first install. Tools that only run `helm template`, such as Argo CD, need this set.
  existingSecret: ""

# Encrypts the calls and the KV between the pods.
tls:
  # The name of a Secret with tls.crt, tls.key and ca.crt, as cert-manager writes it.
  secret: ""
  # The DNS name in that certificate.
  name: kvtransfer
  # Whether gRPC callers need a certificate too.
  mutual: true

# Lets other pods reach only the router.
networkPolicy:
  enabled: true

monitoring:
  # Annotates the pods for Prometheus, and lets its namespace reach them.
  enabled: false
  namespace: monitoring
  # Also makes a PodMonitor and a PrometheusRule, for the Prometheus Operator.
  operator: false
  # Also makes a ConfigMap with the dashboard, for Grafana's sidecar.
  dashboard: false
  # Labels for those three, by which your Prometheus and Grafana select them.
  labels: {}

# A Gateway API route to the router.
route:
  enabled: false
  # Your Gateway, such as [{name: public, namespace: gateways}].
  parentRefs: []
  hostnames: []
  # The path prefixes that pass.
  paths: [/v1]
  # The longest that a request may take, its whole stream included. 0s is no limit.
  timeout: 0s
