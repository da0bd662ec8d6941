# First: kubectl create secret generic playhead-keys --from-file=keys.yaml
# docs/deployment.md says what to change, and how far this has been checked.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: playhead
spec:
  replicas: 1
  selector:
    matchLabels: {app: playhead}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  progressDeadlineSeconds: 2100
  template:
    metadata:
      labels: {app: playhead}
    spec:
      # The pause before SIGTERM, the drain, and 20 s for a step that is stuck.
      terminationGracePeriodSeconds: 100
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: playhead
          image: registry.example.com/playhead:0.1.0  # Yours, from deploy/Dockerfile.
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --api-key-file=/etc/playhead/keys.yaml
            - --lora-root=/adapters
            - --lora-autoload
            - --log-format=json
            - --drain-timeout=60
          ports:
            - {name: http, containerPort: 8000}
          # The port opens when the model is ready, which may take 30 minutes with its download.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # It fails during a drain too, so it is more patient than a drain is long.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 15
            timeoutSeconds: 5
            failureThreshold: 6
          # A drain refuses new requests, so it starts once the Service has stopped sending them.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "10"]
          # The threads and the KV cache are sized from the limits. For a GPU, add nvidia.com/gpu: 1.
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: keys, mountPath: /etc/playhead, readOnly: true}
            - {name: adapters, mountPath: /adapters, readOnly: true}
            - {name: home, mountPath: /var/lib/playhead}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: keys
          secret: {secretName: playhead-keys, defaultMode: 0440}
        - name: adapters
          emptyDir: {}  # Replace it with a volume that has a folder for each adapter.
        - name: home
          emptyDir: {}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: playhead
spec:
  selector: {app: playhead}
  ports:
    - {name: http, port: 8000, targetPort: http}
