apiVersion: v1
kind: Service
metadata:
  name: dinserve
  labels:
    app.kubernetes.io/name: dinserve
spec:
  selector:
    app.kubernetes.io/name: dinserve
  ports:
    - name: http
      port: 8000
      targetPort: http
