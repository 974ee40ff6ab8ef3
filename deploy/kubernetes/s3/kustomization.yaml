# Drops the shared volume, for a store that ORTSERVE_STORE puts on an object store.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      $patch: delete
      apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: ortserve-store
  # /data is then read-only, so a pod without ORTSERVE_STORE stops, and does not keep models to itself.
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: ortserve
      spec:
        template:
          spec:
            containers:
              - name: ortserve
                volumeMounts:
                  - {name: store, mountPath: /data, readOnly: true}
            volumes:
              - {name: store, persistentVolumeClaim: null, emptyDir: {}}
