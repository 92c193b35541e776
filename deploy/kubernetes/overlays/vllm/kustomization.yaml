# The GPU overlay, with vLLM as the workers.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../gpu

patches:
  - path: worker.yaml
    target:
      kind: Deployment
      name: prefill|decode
  - path: roles.yaml
  - target:
      kind: NetworkPolicy
      name: kvtransfer-members
    patch: |
      - op: add
        path: /spec/ingress/0/ports/-
        value: {port: 8000}
