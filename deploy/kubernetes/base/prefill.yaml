apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefill
  labels: &labels
    app.kubernetes.io/component: prefill
spec:
  # Routers find a new pod through DNS, which may be cached for 30 s. Until then the old one stays.
  minReadySeconds: 35
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: *labels
  template:
    metadata:
      labels: *labels
    spec:
      containers:
        - name: daemon
          args:
            - prefill
            - --host=$(POD_IP) # Which tickets then name.
            - --port=7100
            - --data-port=7101
            - --http-port=8000
          # Threads and the KV pool are sized from the limits.
          resources:
            requests: {cpu: 250m, memory: 3Gi}
            limits: {cpu: "2", memory: 3Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: prefill
spec:
  clusterIP: None
  # Routers ask each worker for its state, and so use it from the moment that it is ready.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/component: prefill
  ports:
    - {name: grpc, port: 7100}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: prefill
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/component: prefill
