{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "kvtransfer.metadata" (list . "members") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "kvtransfer.members" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "kvtransfer.members" . | nindent 14 }}
      {{- /* Ranks on several nodes talk to each other on any port. */}}
      {{- if eq (max .Values.prefill.nodes .Values.decode.nodes) 1 }}
      ports:
        # gRPC on 7100, a worker's data from 7101, the store's pools from 7110, UCX's TCP from 7200.
        - {port: 7100, endPort: 7999}
        {{- if ne .Values.engine "embedded" }}
        - {port: 8000}
        {{- end }}
      {{- end }}
{{- if .Values.monitoring.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "kvtransfer.metadata" (list . "scrapers") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "kvtransfer.members" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote .Values.monitoring.namespace }}}
      ports:
        - {port: 8000}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "kvtransfer.metadata" (list . "clients") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "kvtransfer.selector" (list . "router") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 8000}
{{- end }}
