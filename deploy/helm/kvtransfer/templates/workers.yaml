{{- range $role := list "prefill" "decode" }}
{{- $own := get $.Values $role }}
{{- $workers := list $ $role }}
{{- $pod := include "kvtransfer.pod" (dict "root" $ "role" $role) }}
{{- $order := $own.surge | ternary "{maxSurge: 1, maxUnavailable: 0}" "{maxSurge: 0, maxUnavailable: 1}" }}
{{- $spansNodes := gt (int $own.nodes) 1 }}
{{- /* A LeaderWorkerSet makes a Service of its own name, so its name differs from our Service's. */}}
{{- $workload := list $ ($spansNodes | ternary (print $role "-nodes") $role) }}
{{- $api := $spansNodes | ternary "leaderworkerset.x-k8s.io/v1" "apps/v1" }}
{{- $kind := $spansNodes | ternary "LeaderWorkerSet" "Deployment" }}
---
apiVersion: {{ $api }}
kind: {{ $kind }}
metadata: {{- include "kvtransfer.metadata" $workload | nindent 2 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ $own.replicas }}
  {{- else }}
  {{- /* An upgrade keeps the present count. Leaving the field out would reset it to 1. */}}
  {{- with lookup $api $kind $.Release.Namespace (include "kvtransfer.name" $workload) }}
  replicas: {{ .spec.replicas }}
  {{- end }}
  {{- end }}
  {{- if $spansNodes }}
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{ $order }}
  leaderWorkerTemplate:
    size: {{ $own.nodes }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate: {{- $pod | nindent 6 }}
    workerTemplate: {{- include "kvtransfer.pod" (dict "root" $ "role" $role "follower" true) | nindent 6 }}
  {{- else }}
  # Routers find a new pod through DNS, which may be cached for 30 s. Until then the old one stays.
  minReadySeconds: 35
  progressDeadlineSeconds: 3600
  strategy:
    rollingUpdate: {{ $order }}
  selector:
    matchLabels: {{- include "kvtransfer.selector" $workers | nindent 6 }}
  template: {{- $pod | nindent 4 }}
  {{- end }}
---
{{ include "kvtransfer.headlessService" $workers }}
    {{- include "kvtransfer.selector" $workers | nindent 4 }}
---
{{ include "kvtransfer.disruptionBudget" $workers }}

{{- if eq $.Values.engine "sglang" }}
---
# The pods that have the latest weights. The other role's start-up probe asks them.
{{ include "kvtransfer.headlessService" (list $ (print $role "-latest")) }}
    {{- include "kvtransfer.selector" $workers | nindent 4 }}
    kvtransfer/weights: {{ include "kvtransfer.weights" $ | quote }}
{{- end }}

{{- if $own.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "kvtransfer.metadata" $workers | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: {{ $api }}, kind: {{ $kind }}, name: {{ include "kvtransfer.name" $workload }}}
  minReplicas: {{ $own.autoscaling.minReplicas }}
  maxReplicas: {{ $own.autoscaling.maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: kvtransfer_load_{{ eq $role "prefill" | ternary "tokens" "requests" }}
          selector:
            matchLabels: {role: {{ $role }}, app_kubernetes_io_instance: {{ quote $.Release.Name }}}
        target: {type: AverageValue, averageValue: {{ int $own.autoscaling.target | quote }}}
  behavior:
    # A worker that leaves takes its prefix cache along, and its successor takes minutes to load.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
{{- end }}
{{- end }}
