# Written by deploy/render from the chart. Do not edit.
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: shoal
  namespace: kube-system
  labels:
    app.kubernetes.io/name: shoal
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: shoal
  endpoints:
    - {port: http, path: /metrics, interval: 30s}
