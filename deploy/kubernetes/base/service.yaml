apiVersion: v1
kind: Service
metadata:
  name: ortserve
spec:
  ports:
    - {name: http, port: 8000, targetPort: http}
