{{/* Objects that several components have. Each takes (list $ COMPONENT). */}}

{{- define "kvtransfer.headlessService" -}}
apiVersion: v1
kind: Service
metadata: {{- include "kvtransfer.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  # Routers ask each pod for its state, and so use it from the moment that it is ready.
  publishNotReadyAddresses: true
  ports:
    - {name: grpc, port: 7100}
  selector:
{{- end }}

{{- define "kvtransfer.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "kvtransfer.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    {{- if gt (get (first .).Values (last .) | dig "nodes" 1 | int) 1 }}
    matchLabels: {{- include "kvtransfer.members" (first .) | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [{{ last . }}, {{ last . }}-follower]}
    {{- else }}
    matchLabels: {{- include "kvtransfer.selector" . | nindent 6 }}
    {{- end }}
{{- end }}

{{/* A claim that outlives `helm uninstall`. Takes (list $ COMPONENT ACCESS SIZE CLASS). */}}
{{- define "kvtransfer.claim" -}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "kvtransfer.metadata" (slice . 0 2) | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [{{ index . 2 }}]
  resources:
    requests: {storage: {{ index . 3 }}}
  {{- with index . 4 }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
