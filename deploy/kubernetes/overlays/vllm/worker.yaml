apiVersion: apps/v1
kind: Deployment
metadata:
  name: every
spec:
  template:
    spec:
      securityContext:
        runAsGroup: 0
      containers:
        - name: daemon
          image: kvtransfer:vllm
          # For more GPUs, add --tensor-parallel-size here and raise the resources.
          args:
            - $(KVTRANSFER_MODEL)
            - --revision=$(KVTRANSFER_REVISION)
            - --host=$(POD_IP)
            - --port=8000
            - --shutdown-timeout=600
            - --enable-prompt-tokens-details
            - >-
              --kv-transfer-config={"kv_role": "$(KV_ROLE)", "kv_port": 7100,
              "kv_connector": "KVTransferConnector",
              "kv_connector_module_path": "kvtransfer.integrations.vllm",
              "kv_load_failure_policy": "recompute"}
          env:
            - name: KVTRANSFER_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          # vLLM answers only once it has loaded the model, and has no /ready.
          startupProbe:
            failureThreshold: 1800
          readinessProbe:
            httpGet: {path: /health}
