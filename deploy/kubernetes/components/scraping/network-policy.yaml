apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvtransfer-scrapers
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: kvtransfer
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - {port: 8000}
