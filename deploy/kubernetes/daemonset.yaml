# One daemon on each node, on its local SSD, shared by the node's pods and outliving them.
# Together they make one cache.
# It needs the Secret "cacheproxy-token". See docs/deploy.md.
apiVersion: v1
kind: ServiceAccount
metadata:
  # Bind this to a cloud identity that can read the bucket.
  name: cacheproxy
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: cacheproxy
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: cacheproxy}
  template:
    metadata:
      labels: {app.kubernetes.io/name: cacheproxy}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8473"
    spec:
      serviceAccountName: cacheproxy
      enableServiceLinks: false
      nodeSelector: {cacheproxy: enabled}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      securityContext:
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet makes a hostPath folder for root, and fsGroup does not apply to one.
        - name: own-folder
          image: registry.example.com/cacheproxy:0.1.0
          command: [chown, "65532:65532", /cache]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
      containers:
        - name: cacheproxy
          image: registry.example.com/cacheproxy:0.1.0
          env:
            - {name: CACHEPROXY_ALLOW, value: "s3://my-bucket/"}
            - {name: CACHEPROXY_CACHE_SIZE, value: 80%}
            - {name: CACHEPROXY_LISTEN, value: "0.0.0.0:8470"}
            - {name: CACHEPROXY_S3_LISTEN, value: "0.0.0.0:8471"}
            - {name: CACHEPROXY_GCS_LISTEN, value: "off"}
            - {name: CACHEPROXY_METRICS_LISTEN, value: "0.0.0.0:8473"}
            - {name: CACHEPROXY_TOKEN_FILE, value: /etc/cacheproxy/token}
            - {name: CACHEPROXY_PEERS, value: "dns:cacheproxy-peers:8470"}
            - {name: CACHEPROXY_ALLOW_HOST, value: "cacheproxy,*.svc,*.svc.cluster.local"}
          ports:
            - {name: http, containerPort: 8470}
            - {name: s3, containerPort: 8471}
            - {name: metrics, containerPort: 8473}
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 1
            failureThreshold: 120
          # Patient, because a node has no other daemon to take over.
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: token, mountPath: /etc/cacheproxy, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: cache
          hostPath: {path: /mnt/local-ssd/cacheproxy, type: DirectoryOrCreate}
        - name: token
          secret: {secretName: cacheproxy-token, defaultMode: 288} # 0440
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: cacheproxy
spec:
  selector: {app.kubernetes.io/name: cacheproxy}
  # Each pod reaches the daemon on its own node, and no other.
  internalTrafficPolicy: Local
  ports:
    - {name: http, port: 8470, targetPort: http}
    - {name: s3, port: 8471, targetPort: s3}
---
# The daemons find each other by this name.
apiVersion: v1
kind: Service
metadata:
  name: cacheproxy-peers
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: cacheproxy}
  ports:
    - {name: http, port: 8470, targetPort: http}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: cacheproxy
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: cacheproxy}
  policyTypes: [Ingress]
  ingress:
    # The other daemons and the trainers, which are in this namespace.
    - from: [{podSelector: {}}]
      ports: [{port: http}, {port: s3}]
    - ports: [{port: metrics}]
