apiVersion: apps/v1
kind: Deployment
metadata:
  name: every
spec:
  strategy:
    # There may be no spare GPU, so an old worker leaves before its successor starts.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: daemon
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits:
              cpu: "8"
              memory: 32Gi
              nvidia.com/gpu: 1
              # As the nodes' device plug-in names it. Their runtime must also lift its memlock
              # limit: IPC_LOCK does nothing for a user other than root.
              rdma/rdma_shared_device_a: 1
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
