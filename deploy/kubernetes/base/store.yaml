# One replica, with no disruption budget: while it is away, a lookup is only a miss.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: store
  labels: &labels
    app.kubernetes.io/component: store
spec:
  serviceName: store
  selector:
    matchLabels: *labels
  template:
    metadata:
      labels: *labels
    spec:
      containers:
        - name: daemon
          args:
            - store
            - --host=$(POD_IP)
            - --port=7100
            - --pool-port=7110
            - --http-port=8000
            - --disk=/store
            - --disk-size=18GiB # Within the volume below.
          # Half of the memory becomes the memory tier.
          resources:
            requests: {cpu: 250m, memory: 2Gi}
            limits: {cpu: "2", memory: 2Gi}
          volumeMounts:
            - {name: store, mountPath: /store}
  volumeClaimTemplates:
    - metadata:
        name: store
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: store
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/component: store
  ports:
    - {name: grpc, port: 7100}
