apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ortserve-store
spec:
  # Every replica mounts it. Its file system needs hard links, and locks that reach all nodes.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 50Gi}
