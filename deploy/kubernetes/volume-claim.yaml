# The folder of model versions. The pin is kept in it, so all replicas need the same one, and must be able to write.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: dinserve-models
  labels:
    app.kubernetes.io/name: dinserve
spec:
  # Add a storageClassName if the default class doesn't offer this mode.
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 10Gi
