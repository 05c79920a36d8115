apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "shoal.namespaced" "shoal" | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "shoal.selector" . | nindent 6 }}
