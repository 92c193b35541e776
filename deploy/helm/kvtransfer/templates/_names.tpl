{{/* Names and labels. A template that needs a component takes (list $ COMPONENT). */}}

{{- define "kvtransfer.name" -}}
{{ (first .).Release.Name }}-{{ last . }}
{{- end }}

{{/* The labels that select all pods of this release. */}}
{{- define "kvtransfer.members" -}}
app.kubernetes.io/name: kvtransfer
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kvtransfer.selector" -}}
{{ include "kvtransfer.members" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* An object's metadata. It ends within `labels`, so that more labels can follow. */}}
{{- define "kvtransfer.metadata" -}}
name: {{ include "kvtransfer.name" . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "kvtransfer.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "kvtransfer.tokenSecret" -}}
{{ .Values.token.existingSecret | default (include "kvtransfer.name" (list . "token")) }}
{{- end }}

{{/* A digest of the values that say which weights the workers load. */}}
{{- define "kvtransfer.weights" -}}
{{ list .Values.model .Values.revision .Values.weightsId | toJson | sha256sum | trunc 16 }}
{{- end }}

{{/* Whether a component's port 8000 speaks http or https. */}}
{{- define "kvtransfer.scheme" -}}
{{- $values := (first .).Values }}
{{- $isEngine := and (has (last .) (list "prefill" "decode")) (ne $values.engine "embedded") }}
{{- if or (and $isEngine $values.tls.secret) (and (eq (last .) "router") $values.router.tlsSecret) -}}
https
{{- else -}}
http
{{- end }}
{{- end }}
