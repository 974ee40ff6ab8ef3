apiVersion: apps/v1
kind: Deployment
metadata:
  name: ortserve
spec:
  # A surge would wait for a spare card, which a cluster seldom has.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: ortserve
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
