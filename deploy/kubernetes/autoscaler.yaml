apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: dinserve
  labels:
    app.kubernetes.io/name: dinserve
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: dinserve
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target:
          type: Utilization
          averageUtilization: 60 # Queues grow well before the cores are full.
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 60 # Loading a new version is a short burst on every pod, and not traffic.
