apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, store.yaml, disruption-budget.yaml, autoscaler.yaml]
labels:
  - pairs: {app.kubernetes.io/name: ortserve}
    includeSelectors: true
# Its name holds a hash, so a changed setting rolls the pods.
configMapGenerator:
  - name: ortserve
    literals:
      - ORTSERVE_GRPC_PORT=8001
      # Time for the Service to stop sending requests to a pod that is ending.
      - ORTSERVE_DRAIN_DELAY_S=5
      - ORTSERVE_DRAIN_TIMEOUT_S=120
