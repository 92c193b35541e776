apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefill
spec:
  template:
    spec:
      containers:
        - name: daemon
          env:
            - {name: KV_ROLE, value: kv_producer}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: decode
spec:
  template:
    spec:
      containers:
        - name: daemon
          env:
            - {name: KV_ROLE, value: kv_consumer}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
spec:
  template:
    spec:
      containers:
        - name: daemon
          args:
            - router
            - --host=0.0.0.0
            - --port=8000
            - --prefill=http://$(PREFILL_SERVICE):8000?kv_port=7100
            - --decode=http://$(DECODE_SERVICE):8000?kv_port=7100
