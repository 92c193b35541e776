apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvtransfer-members
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: kvtransfer
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: kvtransfer
      ports:
        # gRPC on 7100, a worker's data on 7101, the store's pools from 7110, UCX's TCP from 7200.
        - {port: 7100, endPort: 7999}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvtransfer-clients
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/component: router
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 8000}
