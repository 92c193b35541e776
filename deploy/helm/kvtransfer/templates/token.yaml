{{- $name := include "kvtransfer.name" (list . "token") }}
{{- if not .Values.token.existingSecret }}
# The cluster token. An upgrade keeps the one that is in the cluster, also in the middle of a rotation.
apiVersion: v1
kind: Secret
metadata:
  {{- include "kvtransfer.metadata" (list . "token") | nindent 2 }}
  # Helm must not delete it when token.existingSecret comes to name it.
  annotations: {helm.sh/resource-policy: keep}
data:
  token: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" "token" (randAlphaNum 64 | b64enc) }}
{{- end }}
