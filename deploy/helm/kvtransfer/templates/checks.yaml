{{- /* Refuses values that do not fit together. values.schema.json checks each value by itself. */}}
{{- $engine := .Values.engine }}

{{- /* A StatefulSet's name may have 52 characters, and a Service's must begin with a letter. */}}
{{- if not (regexMatch "^[a-z][a-z0-9-]{0,31}$" .Release.Name) }}
{{- fail (printf "the release's name is %s; it must begin with a letter, have no dot, and have at most 32 characters" .Release.Name) }}
{{- end }}

{{- range $role := list "prefill" "decode" }}
{{- $own := get $.Values $role }}
{{- $tp := int $own.tensorParallelSize }}
{{- $ranks := mul $tp $own.pipelineParallelSize | int }}
{{- $nodes := int $own.nodes }}
{{- $gpus := include "kvtransfer.gpus" (list $ $role) | int }}

{{- $vllmOnly := list "pipelineParallelSize" "decodeContextParallelSize" }}
{{- range get (dict "vllm" list "sglang" $vllmOnly "embedded" (concat $vllmOnly (list "tensorParallelSize" "nodes"))) $engine }}
{{- if gt (get $own . | int) 1 }}
{{- fail (printf "%s.%s is %v, but with engine %s it must be 1; set engine to vllm" $role . (get $own .) $engine) }}
{{- end }}
{{- end }}

{{- if mod $ranks $nodes }}
{{- fail (printf "%s.nodes is %d, which does not divide the worker's %d ranks (tensorParallelSize times pipelineParallelSize)" $role $nodes $ranks) }}
{{- end }}
{{- if and $gpus (lt (mul $gpus $nodes) $ranks) }}
{{- fail (printf "%s.gpus is %d, but each pod has %d ranks; raise it or %s.nodes" $role $gpus (div $ranks $nodes) $role) }}
{{- end }}
{{- if mod $tp $own.decodeContextParallelSize }}
{{- fail (printf "%s.decodeContextParallelSize is %v, which does not divide %s.tensorParallelSize, %d" $role $own.decodeContextParallelSize $role $tp) }}
{{- end }}

{{- with $own.autoscaling }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}
{{- fail (printf "%s.autoscaling.minReplicas is %v, which is above its maxReplicas, %v" $role .minReplicas .maxReplicas) }}
{{- end }}
{{- if and .enabled (not $.Values.monitoring.enabled) }}
{{- fail (printf "%s.autoscaling.enabled needs the routers' metrics; set monitoring.enabled to true" $role) }}
{{- end }}
{{- end }}
{{- end }}

{{- range list "operator" "dashboard" }}
{{- if and (get $.Values.monitoring .) (not $.Values.monitoring.enabled) }}
{{- fail (printf "monitoring.%s is true, but monitoring.enabled is false; set both" .) }}
{{- end }}
{{- end }}
{{- if and .Values.tls.secret (ne .Values.rdma.type "none") (ne .Values.transport "ucx") }}
{{- fail "tls.secret is set, so KV would not use RDMA, which cannot be encrypted; set rdma.type to none, or set transport to ucx to send KV in the clear" }}
{{- end }}
{{- if and .Values.models.existingClaim .Values.models.size }}
{{- fail "models.existingClaim and models.size are both set; set only one" }}
{{- end }}
{{- if and (hasPrefix "/models/" .Values.model) (not (or .Values.models.existingClaim .Values.models.size)) }}
{{- fail (printf "model is %s, but no volume is mounted there; set models.existingClaim" .Values.model) }}
{{- end }}
{{- if and .Values.route.enabled (not .Values.route.parentRefs) }}
{{- fail "route.enabled is true, but route.parentRefs is empty; name your Gateway there" }}
{{- end }}
