# It needs no disk: after a restart, the replicas tell it their slots, limits and usage again.
apiVersion: apps/v1
kind: Deployment
metadata: {name: turnout-valkey}
spec:
  replicas: 1
  strategy: {type: Recreate}  # two at once would split the cluster
  selector:
    matchLabels: {app.kubernetes.io/component: valkey}
  template:
    metadata:
      labels: {app.kubernetes.io/component: valkey}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: valkey
          image: valkey/valkey:9.1.0
          command: [valkey-server, --save, "", --requirepass, $(VALKEY_PASSWORD)]
          env:
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: {name: turnout-keys, key: VALKEY_PASSWORD}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata: {name: turnout-valkey}
spec:
  selector: {app.kubernetes.io/component: valkey}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
