apiVersion: apps/v1
kind: Deployment
metadata:
  name: ortserve
spec:
  # No replicas here: every apply would undo the autoscaler's choice.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    spec:
      automountServiceAccountToken: false
      # The links to a Service named ortserve would be variables that look like settings.
      enableServiceLinks: false
      # Above drain_delay_s plus drain_timeout_s.
      terminationGracePeriodSeconds: 135
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: ortserve}
      containers:
        - name: ortserve
          # No such registry exists, so a forgotten name cannot pull a stranger's image.
          image: registry.invalid/ortserve
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
          envFrom:
            - configMapRef: {name: ortserve}
            # Yours to create, with ORTSERVE_ADMIN_KEY in it. No pod starts without it.
            - secretRef: {name: ortserve-keys}
          # The server listens before it loads its models, so only readiness waits for them.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /data}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: store
          persistentVolumeClaim: {claimName: ortserve-store}
        # It outlasts a container, so the server finds its notes of crashes after a restart.
        - name: scratch
          emptyDir: {}
