# What a shared cluster adds: keys, a Gateway, monitoring, autoscaling and a backend for the store.
# Give it after another example. You make the Secret, the Gateway and the Valkey server.
envSecret: llm-env
router: {replicas: 2}
prefill:
  autoscaling: {enabled: true}
decode:
  autoscaling: {enabled: true, minReplicas: 2}
store: {backend: "valkey://valkey:6379"}
monitoring: {enabled: true, operator: true, dashboard: true}
route:
  enabled: true
  parentRefs: [{name: public}]
  hostnames: [llm.example.com]
