{{- with .Values.models.size }}
{{ include "kvtransfer.claim" (list $ "models" "ReadWriteMany" . $.Values.models.storageClass) }}
{{- end }}
