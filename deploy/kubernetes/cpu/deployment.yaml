apiVersion: apps/v1
kind: Deployment
metadata:
  name: ortserve
spec:
  template:
    spec:
      containers:
        - name: ortserve
          resources:
            requests: {cpu: "2", memory: 8Gi}
            # The server sizes its thread pools by the CPU limit. Admission may take over 4 GB beside the models.
            limits: {cpu: "2", memory: 8Gi}
