# Scales each role on its own load, as the routers see it. See docs/monitoring.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - autoscalers.yaml

patches:
  # Or each `kubectl apply` would undo the autoscalers' work.
  - target: {kind: Deployment, name: prefill|decode}
    patch: |
      {apiVersion: apps/v1, kind: Deployment, metadata: {name: every}, spec: {replicas: null}}
