apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - {name: registry.invalid/ortserve, newTag: cpu}
configMapGenerator:
  - name: ortserve
    behavior: merge
    literals: [ORTSERVE_DEVICE=cpu]
patches:
  - path: deployment.yaml
