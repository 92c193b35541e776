# The embedded engine, with a GPU and RDMA for each worker. Not run on GPUs.
rdma: {type: verbs}
router: {replicas: 2}
prefill: {replicas: 2, gpus: 1, surge: false}
decode: {replicas: 4, gpus: 1, surge: false}
store: {memory: 28Gi}
