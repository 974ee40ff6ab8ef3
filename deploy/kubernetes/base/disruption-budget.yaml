apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ortserve
spec:
  maxUnavailable: 1
  # A pod that is not ready, as after losing its card, must not hold up the repair of its node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: ortserve}
