{{- $router := list . "router" }}
{{- $scheme := include "kvtransfer.scheme" $router }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvtransfer.metadata" $router | nindent 2 }}
spec:
  replicas: {{ .Values.router.replicas }}
  progressDeadlineSeconds: 3600 # A router is ready only once the workers are.
  selector:
    matchLabels: {{- include "kvtransfer.selector" $router | nindent 6 }}
  template: {{- include "kvtransfer.pod" (dict "root" . "role" "router") | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "kvtransfer.metadata" $router | nindent 2 }}
spec:
  type: {{ .Values.router.serviceType }}
  selector: {{- include "kvtransfer.selector" $router | nindent 4 }}
  ports:
    - {name: {{ $scheme }}, port: 8000, targetPort: {{ $scheme }}}
---
{{ include "kvtransfer.disruptionBudget" $router }}
{{- if .Values.route.enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {{- include "kvtransfer.metadata" $router | nindent 2 }}
spec:
  parentRefs: {{- toYaml .Values.route.parentRefs | nindent 4 }}
  {{- with .Values.route.hostnames }}
  hostnames: {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    - matches:
        {{- range .Values.route.paths }}
        - path: {type: PathPrefix, value: {{ quote . }}}
        {{- end }}
      backendRefs:
        - {name: {{ include "kvtransfer.name" $router }}, port: 8000}
      # A gateway's own default, such as Envoy's 15 s, would cut a long stream off.
      timeouts:
        request: {{ .Values.route.timeout }}
        backendRequest: {{ .Values.route.timeout }}
{{- end }}
