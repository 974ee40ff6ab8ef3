apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: ortserve
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: ortserve}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    # Served by prometheus-adapter; see ../monitoring. The queue shows overload on a GPU too, as CPU use does not.
    - type: Pods
      pods:
        metric: {name: ortserve_queue_rows}
        target: {type: AverageValue, averageValue: "16"}
  behavior:
    # A queue grows far faster than the overload behind it, so its length overstates the pods needed.
    scaleUp:
      policies:
        - {type: Pods, value: 2, periodSeconds: 60}
    # An empty queue does not say how many pods are spare, so they go one at a time.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
