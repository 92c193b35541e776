# A router, the two roles of worker, and a store. Apply one of the overlays.
# A test keeps each overlay equal to the Helm chart with the example of the same name.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - router.yaml
  - prefill.yaml
  - decode.yaml
  - store.yaml
  - network-policy.yaml

labels:
  - pairs:
      app.kubernetes.io/name: kvtransfer
    includeSelectors: true

# Every daemon's environment. Any option can be set here as KVTRANSFER_<OPTION>.
configMapGenerator:
  - name: kvtransfer
    literals:
      - KVTRANSFER_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
      - KVTRANSFER_REVISION=main # Pin a commit, so that a pod that starts later still pairs.
      - KVTRANSFER_SHUTDOWN_TIMEOUT=600 # A stopping pod exits as soon as its requests have ended.
      - KVTRANSFER_TOKEN_FILE=/run/kvtransfer/token

configurations:
  - service-names.yaml

patches:
  - path: daemon.yaml
    target:
      kind: Deployment|StatefulSet
