apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: prefill
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: prefill}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: External
      external:
        metric:
          name: kvtransfer_load_tokens
          selector: {matchLabels: {role: prefill}}
        target: {type: AverageValue, averageValue: "2048"} # One step's --max-num-batched-tokens.
  behavior:
    # A worker that leaves takes its prefix cache along, and its successor takes minutes to load.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: decode
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: decode}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: External
      external:
        metric:
          name: kvtransfer_load_requests
          selector: {matchLabels: {role: decode}}
        target: {type: AverageValue, averageValue: "48"} # Three quarters of --max-num-seqs.
  behavior:
    # A worker that leaves takes its prefix cache along, and its successor takes minutes to load.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
