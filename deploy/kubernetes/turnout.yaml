apiVersion: apps/v1
kind: StatefulSet
metadata: {name: turnout}
spec:
  replicas: 2
  serviceName: turnout
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/component: proxy}
  volumeClaimTemplates:  # usage and quotas outlast a pod
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
  template:
    metadata:
      labels: {app.kubernetes.io/component: proxy}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "4000"}
    spec:
      terminationGracePeriodSeconds: 140  # preStop and timeouts.drain
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: turnout
          image: turnout
          ports:
            - {name: http, containerPort: 4000}
          envFrom:
            - secretRef: {name: turnout-keys}
          volumeMounts:
            - {name: config, mountPath: /config}  # a subPath would never be updated
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: state, mountPath: /state}
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          # Not /ready: with every engine down, clients should still get Turnout's 503.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop:  # until the Service has stopped sending new connections
              exec: {command: [sleep, "10"]}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      volumes:
        - name: config
          configMap: {name: turnout}
        - name: keys
          secret: {secretName: turnout-keys}
---
apiVersion: v1
kind: Service
metadata: {name: turnout}
spec:
  selector: {app.kubernetes.io/component: proxy}
  ports:
    - {name: http, port: 4000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: turnout}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: proxy}
