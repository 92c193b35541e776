apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
  labels: &labels
    app.kubernetes.io/component: router
spec:
  progressDeadlineSeconds: 3600 # It is ready only once the workers are.
  selector:
    matchLabels: *labels
  template:
    metadata:
      labels: *labels
    spec:
      containers:
        - name: daemon
          args:
            - router
            - --host=0.0.0.0
            - --port=8000
            - --prefill=$(PREFILL_SERVICE):7100
            - --decode=$(DECODE_SERVICE):7100
          env:
            - {name: PREFILL_SERVICE, value: prefill}
            - {name: DECODE_SERVICE, value: decode}
          lifecycle:
            # SIGTERM closes its port, so it waits until the Service has stopped sending to it.
            preStop:
              sleep: {seconds: 5}
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: router
spec:
  selector:
    app.kubernetes.io/component: router
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: router
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/component: router
