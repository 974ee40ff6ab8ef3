apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - {name: registry.invalid/ortserve, newTag: gpu}
configMapGenerator:
  - name: ortserve
    behavior: merge
    # A pod without a working card is then not ready, and does not serve quietly from the CPU.
    literals: [ORTSERVE_DEVICE=gpu]
patches:
  - path: deployment.yaml
