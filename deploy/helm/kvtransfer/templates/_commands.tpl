{{/* Each container's arguments and variables, as YAML. These take the dict of kvtransfer.pod. */}}

{{- define "kvtransfer.args.router" }}
{{- $values := .root.Values }}
- router
- --host=0.0.0.0
- --port=8000
{{- range $role := list "prefill" "decode" }}
{{- $service := include "kvtransfer.name" (list $.root $role) }}
{{- if eq $values.engine "embedded" }}
- --{{ $role }}={{ $service }}:7100
{{- else }}
- --{{ $role }}={{ include "kvtransfer.scheme" (list $.root $role) }}://{{ $service }}:8000?kv_port=7100
{{- end }}
{{- end }}
{{- with $values.servedModelName }}
- {{ print "--served-model-name=" . | quote }}
{{- end }}
{{- if $values.router.tlsSecret }}
- --ssl-certfile=/run/https/tls.crt
- --ssl-keyfile=/run/https/tls.key
{{- end }}
{{- end }}

{{- define "kvtransfer.args.store" }}
- store
- --host=$(POD_IP)
- --port=7100
- --pool-port=7110
- --http-port=8000
{{- with .own.memory }}
- --memory={{ . }}
{{- end }}
{{- with .own.disk }}
- --disk=/store
- --disk-size={{ div (mul (include "kvtransfer.mebibytes" .) 9) 10 }}MiB
{{- end }}
{{- with .own.backend }}
- {{ print "--backend=" . | quote }}
{{- end }}
{{- end }}

{{- define "kvtransfer.args.embedded" }}
- {{ .role }}
- --host=$(POD_IP)
- --port=7100
- --data-port=7101
- --http-port=8000
{{- end }}

{{- define "kvtransfer.args.vllm" }}
- $(KVTRANSFER_MODEL)
{{- include "kvtransfer.engineArgs" . }}
- --shutdown-timeout={{ int .root.Values.shutdownTimeout }}
- --enable-prompt-tokens-details
- >-
  --kv-transfer-config={"kv_role": "{{ eq .role "prefill" | ternary "kv_producer" "kv_consumer" }}", "kv_port": 7100,
  "kv_connector": "KVTransferConnector",
  "kv_connector_module_path": "kvtransfer.integrations.vllm",
  "kv_load_failure_policy": "recompute"}
{{- if gt (int .own.pipelineParallelSize) 1 }}
- --pipeline-parallel-size={{ .own.pipelineParallelSize }}
{{- end }}
{{- if gt (int .own.decodeContextParallelSize) 1 }}
- --decode-context-parallel-size={{ .own.decodeContextParallelSize }}
{{- end }}
{{- if gt (int .own.nodes) 1 }}
- --master-addr=$(LWS_LEADER_ADDRESS)
{{- end }}
{{- if .follower }}
- --headless
{{- end }}
{{- end }}

{{- define "kvtransfer.args.sglang" }}
- --model-path=$(KVTRANSFER_MODEL)
{{- include "kvtransfer.engineArgs" . }}
- --enable-metrics
- --disaggregation-mode={{ .role }}
- --disaggregation-transfer-backend=kvtransfer
- --disaggregation-bootstrap-port=7100
{{- if and .root.Values.store.enabled (eq .role "prefill") }}
- --enable-unified-cache-external-linker
- --unified-cache-external-linker-backend=dynamic
- >-
  --unified-cache-external-linker-config={"linker": "StoreLinker",
  "linker_module_path": "kvtransfer.integrations.sglang"}
{{- end }}
{{- if gt (int .own.nodes) 1 }}
- --dist-init-addr=$(LWS_LEADER_ADDRESS):20000
{{- end }}
{{- end }}

{{/* The options that vLLM and SGLang spell alike. */}}
{{- define "kvtransfer.engineArgs" }}
- --revision=$(KVTRANSFER_REVISION)
- --host=$(POD_IP)
- --port=8000
{{- with .root.Values.servedModelName }}
- {{ print "--served-model-name=" . | quote }}
{{- end }}
{{- if gt (int .own.tensorParallelSize) 1 }}
- --tensor-parallel-size={{ .own.tensorParallelSize }}
{{- end }}
{{- if gt (int .own.nodes) 1 }}
- --nnodes={{ .own.nodes }}
- --node-rank=$(LWS_WORKER_INDEX)
{{- end }}
{{- if .root.Values.tls.secret }}
- --ssl-certfile=/run/tls/tls.crt
- --ssl-keyfile=/run/tls/tls.key
{{- end }}
{{- end }}

{{/* The chart's variables, as a map. The store gets no model, so a new revision leaves it running. */}}
{{- define "kvtransfer.env" }}
{{- $values := .root.Values }}
KVTRANSFER_TOKEN_FILE: /run/kvtransfer/token
KVTRANSFER_SHUTDOWN_TIMEOUT: {{ int $values.shutdownTimeout | quote }}

{{- if $values.tls.secret }}
KVTRANSFER_TLS_CERT: /run/tls/tls.crt
KVTRANSFER_TLS_KEY: /run/tls/tls.key
KVTRANSFER_TLS_CA: /run/tls/ca.crt
KVTRANSFER_TLS_NAME: {{ $values.tls.name | quote }}
KVTRANSFER_TLS_MUTUAL: {{ $values.tls.mutual | quote }}
{{- end }}

{{- if ne .role "store" }}
KVTRANSFER_MODEL: {{ $values.model | quote }}
KVTRANSFER_REVISION: {{ $values.revision | quote }}
{{- /* SGLang reaches a store through its radix cache, which its decode does not have by default. */}}
{{- if and $values.store.enabled (not (and (eq .program "sglang") (eq .role "decode"))) }}
KVTRANSFER_STORE: {{ include "kvtransfer.name" (list .root "store") }}:7100
{{- end }}
{{- if or $values.models.existingClaim $values.models.size }}
HF_HUB_CACHE: /models
{{- end }}
{{- end }}

{{- if ne .role "router" }}
KVTRANSFER_TRANSPORT: {{ $values.transport }}
{{- if or (ne $values.rdma.type "none") (eq $values.transport "ucx") }}
UCX_TCP_PORT_RANGE: 7200-7999
{{- end }}
{{- if eq $values.rdma.type "efa" }}
KVTRANSFER_NIXL_BACKEND: LIBFABRIC
{{- end }}
{{- end }}

{{- if has .role (list "prefill" "decode") }}
{{- /* An id replaces the revision in the fingerprint. Without the digest, two revisions would share KV. */}}
{{- with $values.weightsId }}
KVTRANSFER_WEIGHTS_ID: {{ print . "-" (include "kvtransfer.weights" $.root) | quote }}
{{- end }}
{{- if eq $values.engine "embedded" }}
KVTRANSFER_DEVICE: {{ gt .gpus 0 | ternary "cuda" "cpu" }}
{{- else if and (eq $values.engine "vllm") (gt (int .own.nodes) 1) }}
KVTRANSFER_HOST: 0.0.0.0
VLLM_HOST_IP: $(POD_IP)
{{- else }}
KVTRANSFER_HOST: $(POD_IP)
{{- end }}
{{- end }}
{{- end }}
