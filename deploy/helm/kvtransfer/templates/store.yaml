{{- if .Values.store.enabled }}
{{- $store := list . "store" }}
# One replica, with no disruption budget: while the store is away, a lookup is only a miss.
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "kvtransfer.metadata" $store | nindent 2 }}
spec:
  serviceName: {{ include "kvtransfer.name" $store }}
  selector:
    matchLabels: {{- include "kvtransfer.selector" $store | nindent 6 }}
  template: {{- include "kvtransfer.pod" (dict "root" . "role" "store") | nindent 4 }}
---
{{ include "kvtransfer.headlessService" $store }}
    {{- include "kvtransfer.selector" $store | nindent 4 }}
{{- with .Values.store.disk }}
---
{{ include "kvtransfer.claim" (list $ "store" "ReadWriteOnce" . $.Values.store.storageClass) }}
{{- end }}
{{- end }}
