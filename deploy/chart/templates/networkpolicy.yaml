{{- if .Values.networkPolicy.enabled -}}
# Probes and port-forwards come from the pod's own node, which no policy stops. Egress is open, since the API server's
# address differs from cluster to cluster.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "shoal.namespaced" "shoal" | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "shoal.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 10270, protocol: TCP}
      from:
        - podSelector:
            matchLabels:
              {{- include "shoal.selector" . | nindent 14 }}
        {{- with .Values.networkPolicy.peers }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    {{- /* A rule with an empty `from` would admit everyone. */}}
    {{- with .Values.networkPolicy.scrapers }}
    - ports:
        - {port: 10271, protocol: TCP}
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
