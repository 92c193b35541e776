{{- $monitoring := .Values.monitoring }}
{{- $metadata := include "kvtransfer.metadata" (list . "monitoring") | fromYaml }}
{{- $_ := merge $metadata.labels ($monitoring.labels | default dict) }}

{{- if $monitoring.operator }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "kvtransfer.members" . | nindent 6 }}
  podTargetLabels: [app.kubernetes.io/instance]
  podMetricsEndpoints:
    - port: http
    # Pods are scraped by address, which no certificate names. A scrape carries no secret.
    - {port: https, scheme: https, tlsConfig: {insecureSkipVerify: true}}
---
{{- /* Each alert reads only this release's series, so that another release cannot hide a fault. */}}
{{- $scope := printf "{namespace=%q, app_kubernetes_io_instance=%q, " .Release.Namespace .Release.Name }}
{{- $alerts := .Files.Get "monitoring/alerts.yml" | fromYaml }}
{{- range $alerts.groups }}
{{- range .rules }}
{{- $braced := regexReplaceAll `\b(kvtransfer_\w+)([ )\[]|$)` .expr "${1}{}${2}" }}
{{- $_ := set . "expr" (replace "{" $scope $braced | replace ", }" "}") }}
{{- $_ = merge .labels (dict "namespace" $.Release.Namespace "release" $.Release.Name) }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- toYaml $metadata | nindent 2 }}
spec: {{- toYaml $alerts | nindent 2 }}
{{- end }}

{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- merge $metadata (dict "labels" (dict "grafana_dashboard" "1")) | toYaml | nindent 2 }}
data:
  kvtransfer.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
