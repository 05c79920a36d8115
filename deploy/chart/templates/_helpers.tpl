{{- define "shoal.labels" -}}
app.kubernetes.io/name: shoal
{{- end }}

{{/* Static members share the name, and must not be selected. */}}
{{- define "shoal.selector" -}}
app.kubernetes.io/name: shoal
app.kubernetes.io/component: replica
{{- end }}

{{/* The metadata of an object in kube-system, given its name. */}}
{{- define "shoal.namespaced" -}}
name: {{ . }}
namespace: kube-system
labels:
  {{- include "shoal.labels" . | nindent 2 }}
{{- end }}

{{/* The metadata of a cluster-scoped object, given its name. */}}
{{- define "shoal.global" -}}
name: {{ . }}
labels:
  {{- include "shoal.labels" . | nindent 2 }}
{{- end }}

{{/* The keys' files, as JSON. `helm upgrade --reuse-values` from an earlier release lacks the value. */}}
{{- define "shoal.keyFiles" -}}
{{- $usual := dict "rootCa" "ca.crt" "signingCert" "ca.crt" "signingKey" "ca.key" "serviceAccountKey" "sa.key" }}
{{- $files := merge (dict) (.Values.keys.files | default dict) $usual }}
{{- if not .Values.keys.signCertificates }}{{ $files = omit $files "signingCert" "signingKey" }}{{ end }}
{{- toJson $files }}
{{- end }}

{{/* Refuses values under which the cluster would lose a controller, or could not bring shoal back. */}}
{{- define "shoal.validate" -}}
{{- if not (or .Values.keys.secret .Values.keys.hostPath) }}
  {{- fail "set keys.secret or keys.hostPath: without the keys, nobody would sign certificates or token Secrets" }}
{{- end }}
{{- range .Values.extraArgs }}
  {{- if regexMatch "^--(controllers|leader-elect)(=|$)" . }}
    {{- fail (printf "take %s out of extraArgs, and set the value controllers or leaderElect" .) }}
  {{- end }}
{{- end }}
{{- if and .Values.autoscaling.enabled (or (lt (int .Values.replicas) 1) (gt (int .Values.replicas) (int .Values.autoscaling.maxReplicas))) }}
  {{- fail "with autoscaling, replicas must be between 1 and autoscaling.maxReplicas" }}
{{- end }}
{{- $controllers := splitList "," (nospace .Values.controllers) }}
{{- if not .Values.leaderElect }}
  {{- range list "*" "statefulset" "statefulset-controller" }}
    {{- if has . $controllers }}
      {{- fail (printf "with leaderElect=false, take %q out of controllers: kube-controller-manager is then no standby, so it must keep the StatefulSet controller, which brings shoal back" .) }}
    {{- end }}
  {{- end }}
{{- else }}
  {{- $given := false }}
  {{- range .Values.extraArgs }}
    {{- $given = or $given (hasPrefix "--allocate-node-cidrs" .) }}
  {{- end }}
  {{- /* Only an install or an upgrade sees the cluster. */}}
  {{- range (lookup "v1" "Pod" "kube-system" "").items }}
    {{- if and (not $given) (eq (dig "metadata" "labels" "component" "" .) "kube-controller-manager") }}
      {{- $container := first .spec.containers }}
      {{- $words := concat ($container.command | default list) ($container.args | default list) }}
      {{- if or (has "--allocate-node-cidrs=true" $words) (has "--allocate-node-cidrs" $words) }}
        {{- fail (printf "%s gives nodes their pod ranges, and shoal would not: copy its --allocate-node-cidrs, --cluster-cidr and --service-cluster-ip-range to extraArgs, as `shoal values` does" .metadata.name) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
