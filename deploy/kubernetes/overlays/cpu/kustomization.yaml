# One prefill and one decode worker, on the CPU.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../../base

images:
  - name: kvtransfer
    newTag: cpu

configMapGenerator:
  - name: kvtransfer
    behavior: merge
    literals:
      - KVTRANSFER_DEVICE=cpu
