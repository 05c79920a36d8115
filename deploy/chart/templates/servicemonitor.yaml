{{- if .Values.serviceMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: shoal
  namespace: kube-system
  labels:
    {{- include "shoal.labels" . | fromYaml | merge (dict) (.Values.serviceMonitor.labels | default dict) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "shoal.labels" . | nindent 6 }}
  endpoints:
    - {port: http, path: /metrics, interval: 30s}
{{- end }}
