{{/*
The pod template of every daemon. It takes a dict with `root`, `role`, and `follower: true` for the
pods of a multi-node worker that run only ranks. It adds these for the templates that it calls:
  own       the role's values
  program   router, store, or the engine
  gpus      how many the pod has
*/}}
{{- define "kvtransfer.pod" }}
{{- $values := .root.Values }}
{{- $isWorker := has .role (list "prefill" "decode") }}
{{- $_ := set . "own" (get $values .role) }}
{{- $_ = set . "program" ($isWorker | ternary $values.engine .role) }}
{{- $_ = set . "gpus" (and $isWorker (include "kvtransfer.gpus" (list .root .role)) | int) }}
{{- $scheme := include "kvtransfer.scheme" (list .root .role) }}
{{- $volumes := include "kvtransfer.volumes" . | fromYamlArray }}
{{- $annotations := .own.podAnnotations | default dict | deepCopy }}
{{- if and $values.monitoring.enabled (not .follower) }}
{{- $_ = merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" "8000" "prometheus.io/scheme" $scheme) }}
{{- end }}
{{- $tolerations := .own.tolerations | default list }}
{{- if or .gpus (and (eq .role "store") (ne $values.rdma.type "none")) }}
{{- $tolerations = append $tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule") }}
{{- end -}}
metadata:
  labels:
    {{- include "kvtransfer.selector" (list .root (print .role (and .follower "-follower" | default ""))) | nindent 4 }}
    {{- if eq .program "sglang" }}
    kvtransfer/weights: {{ include "kvtransfer.weights" .root | quote }}
    {{- end }}
  {{- with $annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- /* A Service named kvtransfer would set KVTRANSFER_PORT, which is the variable of --port. */}}
  enableServiceLinks: false
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: {{ add $values.shutdownTimeout 15 }}
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: {{ eq .program "vllm" | ternary 0 10001 }}
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  {{- range $field, $value := dict "nodeSelector" .own.nodeSelector "affinity" .own.affinity "tolerations" $tolerations }}
  {{- with $value }}
  {{ $field }}: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- end }}
  {{- with $values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  containers:
    - name: daemon
      image: {{ print $values.image.repository ":" (get $values.image.tags (include "kvtransfer.target" .)) | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      args:
        {{- concat (include (print "kvtransfer.args." .program) . | fromYamlArray) (.own.args | default list) | toYaml | nindent 8 }}
      env:
        - name: POD_IP
          valueFrom:
            fieldRef: {fieldPath: status.podIP}
        {{- range $name, $value := mergeOverwrite (include "kvtransfer.env" . | fromYaml) ($values.env | default dict) (.own.env | default dict) }}
        {{- if not (kindIs "invalid" $value) }}
        - name: {{ quote $name }}
          value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
        {{- end }}
        {{- end }}
      {{- with $values.envSecret }}
      envFrom:
        - secretRef: {name: {{ quote . }}}
      {{- end }}
      {{- if not .follower }}
      ports:
        - {name: {{ $scheme }}, containerPort: 8000}
      {{- include "kvtransfer.probes" . | nindent 6 }}
      {{- end }}
      {{- if eq .role "router" }}
      {{- /* SIGTERM closes the router's port, so it waits until the Service has stopped sending to it. */}}
      lifecycle:
        preStop:
          sleep: {seconds: 5}
      {{- end }}
      resources: {{- include "kvtransfer.resources" . | nindent 8 }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        {{- range $volumes }}
        - {name: {{ .name }}, mountPath: {{ .path }}{{ if .secret }}, readOnly: true{{ end }}}
        {{- end }}
  volumes:
    {{- range $volumes }}
    - {{ omit . "path" | toYaml | nindent 6 | trim }}
    {{- end }}
{{- end }}

{{/* A pod's volumes, each with the `path` where it is mounted. */}}
{{- define "kvtransfer.volumes" }}
{{- $values := .root.Values }}
- name: token
  path: /run/kvtransfer
  secret: {secretName: {{ include "kvtransfer.tokenSecret" .root | quote }}, defaultMode: 0440}
- {name: cache, path: /cache, emptyDir: {}}
- {name: tmp, path: /tmp, emptyDir: {}}
{{- if or .gpus (has .program (list "vllm" "sglang")) }}
- {name: shm, path: /dev/shm, emptyDir: {medium: Memory, sizeLimit: {{ mul (max .gpus 1) 8 }}Gi}}
{{- end }}
{{- with $values.tls.secret }}
- {name: tls, path: /run/tls, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
{{- end }}
{{- with .own.tlsSecret }}
- {name: https, path: /run/https, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
{{- end }}
{{- if .own.disk }}
- {name: store, path: /store, persistentVolumeClaim: {claimName: {{ include "kvtransfer.name" (list .root "store") }}}}
{{- end }}
{{- if and (ne .role "store") (or $values.models.existingClaim $values.models.size) }}
- name: models
  path: /models
  persistentVolumeClaim:
    claimName: {{ $values.models.existingClaim | default (include "kvtransfer.name" (list .root "models")) | quote }}
{{- end }}
{{- end }}

{{/*
Our daemons answer /health while the model loads, but vLLM and SGLang only afterwards, so those get
an hour to start. vLLM has no /ready. SGLang's /health generates a token, and so waits behind a prefill.

SGLang's decode cannot compute a prompt. So an SGLang pod counts as started only once a pod of the
other role is ready with the same weights, and an upgrade keeps the old pair until a new pair can serve.
*/}}
{{- define "kvtransfer.probes" }}
{{- $scheme := include "kvtransfer.scheme" (list .root .role) }}
{{- $get := printf "httpGet: {path: %%s, port: %s, scheme: %s}" $scheme (upper $scheme) }}
{{- $health := printf $get (eq .program "sglang" | ternary "/ready" "/health") -}}
startupProbe:
  {{- if eq .program "sglang" }}
  {{- $peers := include "kvtransfer.name" (list .root (eq .role "prefill" | ternary "decode-latest" "prefill-latest")) }}
  exec:
    command:
      - sh
      - -ec
      - >-
        for host in $HOSTNAME {{ $peers }}; do
        curl --silent --show-error --fail --insecure --max-time 2 --noproxy '*'
        {{ $scheme }}://$host:8000/ready; done
  timeoutSeconds: 5
  {{- else }}
  {{ $health }}
  timeoutSeconds: 2
  {{- end }}
  periodSeconds: 2
  failureThreshold: {{ has .program (list "vllm" "sglang") | ternary 1800 150 }}
readinessProbe:
  {{ printf $get (eq .program "vllm" | ternary "/health" "/ready") }}
  periodSeconds: 2
  timeoutSeconds: 2
livenessProbe:
  {{ $health }}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 6
{{- end }}
