# Any number of workers, each with a GPU and RDMA, behind two routers.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../../base

images:
  - name: kvtransfer
    newTag: cuda

replicas:
  - {name: router, count: 2}
  - {name: prefill, count: 2}
  - {name: decode, count: 4}

configMapGenerator:
  - name: kvtransfer
    behavior: merge
    literals:
      - KVTRANSFER_DEVICE=cuda
      - UCX_TCP_PORT_RANGE=7200-7999

patches:
  - path: worker.yaml
    target:
      kind: Deployment
      name: prefill|decode
  - path: store.yaml
