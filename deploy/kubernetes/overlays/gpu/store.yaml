apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: store
spec:
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: daemon
          env:
            - {name: KVTRANSFER_MEMORY, value: 28GiB}
          resources:
            requests: {cpu: "2", memory: 32Gi}
            limits: {cpu: "8", memory: 32Gi, rdma/rdma_shared_device_a: 1}
