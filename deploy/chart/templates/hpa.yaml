{{- if .Values.autoscaling.enabled -}}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "shoal.namespaced" "shoal" | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: shoal}
  minReplicas: {{ .Values.replicas }}
  maxReplicas: {{ .Values.autoscaling.maxReplicas }}
  metrics:
    # Not a share of the request: every replica decodes every watch, and more replicas do not lessen that.
    - type: Resource
      resource:
        name: cpu
        target: {type: AverageValue, averageValue: 750m}
{{- end }}
