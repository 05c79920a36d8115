# Written by deploy/render from the chart. Do not edit.
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: shoal
  namespace: kube-system
  labels:
    app.kubernetes.io/name: shoal
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: shoal}
  minReplicas: 3
  maxReplicas: 6
  metrics:
    # Not a share of the request: every replica decodes every watch, and more replicas do not lessen that.
    - type: Resource
      resource:
        name: cpu
        target: {type: AverageValue, averageValue: 750m}
