{{/* What a pod takes of its node. */}}

{{/* A size in Mi, Gi or Ti, as a number of MiB. */}}
{{- define "kvtransfer.mebibytes" -}}
{{ mul (regexFind "^[0-9]+" .) (get (dict "Mi" 1 "Gi" 1024 "Ti" 1048576) (trunc -2 .)) }}
{{- end }}

{{/* The GPUs of each pod of a role. Takes (list $ ROLE). */}}
{{- define "kvtransfer.gpus" -}}
{{- $values := (first .).Values }}
{{- $own := get $values (last .) }}
{{- if ne (toString $own.gpus) "auto" -}}
{{ int $own.gpus }}
{{- else if eq $values.engine "embedded" -}}
0
{{- else -}}
{{ div (mul $own.tensorParallelSize $own.pipelineParallelSize) $own.nodes }}
{{- end }}
{{- end }}

{{/* The Dockerfile's target for a pod. Takes the dict of kvtransfer.pod, as the rest do. */}}
{{- define "kvtransfer.target" -}}
{{- $values := .root.Values }}
{{- $gpus := add (include "kvtransfer.gpus" (list .root "prefill")) (include "kvtransfer.gpus" (list .root "decode")) }}
{{- $needsUcx := or (ne $values.rdma.type "none") (eq $values.transport "ucx") }}
{{- if has .program (list "vllm" "sglang") -}}
{{ .program }}
{{- else if or $gpus $needsUcx (and (eq .role "store") (hasPrefix "mooncake" (toString .own.backend))) -}}
cuda
{{- else -}}
cpu
{{- end }}
{{- end }}

{{- define "kvtransfer.defaultResources" }}
{{- if eq .role "router" }}
requests: {cpu: 250m, memory: 1Gi}
limits: {memory: 1Gi}
{{- else if .own.memory }}
{{- $memory := add (include "kvtransfer.mebibytes" .own.memory) 4096 }}
requests: {cpu: "2", memory: {{ $memory }}Mi}
limits: {cpu: "8", memory: {{ $memory }}Mi}
{{- else if eq .role "store" }}
requests: {cpu: 250m, memory: 2Gi}
limits: {cpu: "2", memory: 2Gi}
{{- else if .gpus }}
requests: {cpu: "{{ mul .gpus 4 }}", memory: {{ mul .gpus 32 }}Gi}
limits: {cpu: "{{ mul .gpus 8 }}", memory: {{ mul .gpus 32 }}Gi}
{{- else }}
requests: {cpu: 250m, memory: 3Gi}
limits: {cpu: "2", memory: 3Gi}
{{- end }}
{{- end }}

{{/* The user's resources or else the default ones, with the pod's devices added. */}}
{{- define "kvtransfer.resources" }}
{{- $rdma := .root.Values.rdma }}
{{- $devices := dict }}
{{- if .gpus }}
{{- $_ := set $devices "nvidia.com/gpu" .gpus }}
{{- end }}
{{- if and (ne $rdma.type "none") (ne .role "router") }}
{{- $usual := eq $rdma.type "efa" | ternary "vpc.amazonaws.com/efa" "rdma/rdma_shared_device_a" }}
{{- $_ := set $devices ($rdma.resource | default $usual) (eq .role "store" | ternary 1 $rdma.count) }}
{{- end }}
{{- $resources := .own.resources | default (include "kvtransfer.defaultResources" . | fromYaml) }}
{{- merge (deepCopy $resources) (dict "limits" $devices) | toYaml }}
{{- end }}
