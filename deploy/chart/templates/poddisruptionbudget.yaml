{{- $budget := .Values.podDisruptionBudget | default dict }}
{{- if dig "enabled" true $budget -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "shoal.namespaced" "shoal" | nindent 2 }}
spec:
  maxUnavailable: {{ dig "maxUnavailable" 1 $budget }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "shoal.selector" . | nindent 6 }}
{{- end }}
