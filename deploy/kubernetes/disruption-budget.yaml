apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: dinserve
  labels:
    app.kubernetes.io/name: dinserve
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # Pods that can't start mustn't block a node's drain.
  selector:
    matchLabels:
      app.kubernetes.io/name: dinserve
