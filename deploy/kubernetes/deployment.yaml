apiVersion: apps/v1
kind: Deployment
metadata:
  name: dinserve
  labels:
    app.kubernetes.io/name: dinserve
spec:
  # No replicas here: each apply would overrule the autoscaler.
  selector:
    matchLabels:
      app.kubernetes.io/name: dinserve
  strategy:
    rollingUpdate:
      maxSurge: 25%
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: dinserve
    spec:
      enableServiceLinks: false # The Service would set DINSERVE_PORT to a URL.
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30 # More than the preStop sleep plus DINSERVE_DRAIN_SECONDS
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Otherwise each new pod touches every file, and the running ones check their bundles again.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: dinserve
      containers:
        - name: dinserve
          image: dinserve
          imagePullPolicy: IfNotPresent
          ports:
            - name: http
              containerPort: 8000
          env:
            - name: DINSERVE_BUNDLE
              value: /models
            - name: DINSERVE_DRAIN_SECONDS
              value: "15"
            - name: DINSERVE_API_KEYS
              valueFrom:
                secretKeyRef:
                  name: dinserve-keys
                  key: DINSERVE_API_KEYS
            - name: DINSERVE_ADMIN_KEY
              valueFrom:
                secretKeyRef:
                  name: dinserve-keys
                  key: DINSERVE_ADMIN_KEY
                  optional: true
            # The event store is on if the Secret has a Redis URL for it. A file can't be shared between machines.
            - name: DINSERVE_EVENTS
              valueFrom:
                secretKeyRef:
                  name: dinserve-keys
                  key: DINSERVE_EVENTS
                  optional: true
            - name: DINSERVE_EVENT_KEYS
              valueFrom:
                secretKeyRef:
                  name: dinserve-keys
                  key: DINSERVE_EVENT_KEYS
                  optional: true
            - name: DINSERVE_CREATE_EVENTS # Or a new pod would take a Redis that lost its data for a new store.
              value: "false"
          # One worker for each whole core of the limit. Each needs about 350 MB besides the tables, which they share.
          # While one version replaces another, the tables of both are in memory, which counts towards this limit.
          resources:
            requests:
              cpu: "2"
              memory: 2Gi
            limits:
              cpu: "2"
              memory: 2Gi
          startupProbe: # Five minutes to check the bundle, compile the kernels and warm up
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          livenessProbe: # Patient, since restarting a busy pod only adds to the others' load
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 3
          lifecycle:
            preStop: # Keeps answering until every node has stopped sending it new connections
              exec:
                command: [sleep, "5"]
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: models # Writable, for the pin
              mountPath: /models
            - name: tmp # How workers find what they share, and any tables that don't fit in memory
              mountPath: /tmp
            - name: home # The compiled kernels
              mountPath: /home/dinserve
      volumes:
        - name: models
          persistentVolumeClaim:
            claimName: dinserve-models
        - name: tmp
          emptyDir: {}
        - name: home
          emptyDir: {}
