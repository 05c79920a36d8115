{{- include "shoal.validate" . -}}
{{- $files := include "shoal.keyFiles" . | fromJson }}
{{- $keys := values $files | uniq | sortAlpha }}
{{- $image := printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "shoal.namespaced" "shoal" | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  serviceName: shoal
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "shoal.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "shoal.selector" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: shoal
      priorityClassName: {{ dig "priorityClassName" "system-node-critical" .Values.AsMap | quote }}
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      {{- end }}
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
        - {key: CriticalAddonsOnly, operator: Exists}
        # Only a controller manager lifts these taints, so they must not keep one from starting.
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoSchedule}
        - {key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists, effect: NoSchedule}
        {{- if dig "runOnCordonedNodes" true .Values.AsMap }}
        - {key: node.kubernetes.io/unschedulable, operator: Exists, effect: NoSchedule}
        {{- end }}
        {{- with .Values.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "shoal.selector" . | nindent 14 }}
        {{- end }}
      securityContext:
        {{- if .Values.keys.hostPath }}
        runAsUser: 0
        runAsGroup: 0
        {{- else }}
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: shoal
          image: {{ list $image .Values.image.digest | compact | join "@" | quote }}
          args:
            - run
            - --identity=$(POD_NAME)
            - --advertise-address=$(POD_IP)
            - --use-service-account-credentials=true
            - --leader-elect={{ .Values.leaderElect }}
            - {{ printf "--controllers=%s" .Values.controllers | quote }}
            - {{ print "--root-ca-file=/etc/shoal/keys/" $files.rootCa | quote }}
            - {{ print "--service-account-private-key-file=/etc/shoal/keys/" $files.serviceAccountKey | quote }}
            {{- if .Values.keys.signCertificates }}
            - {{ print "--cluster-signing-cert-file=/etc/shoal/keys/" $files.signingCert | quote }}
            - {{ print "--cluster-signing-key-file=/etc/shoal/keys/" $files.signingKey | quote }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # These are variables and not flags, so that the image of an earlier release ignores them. /dev/shm lasts as
            # long as the pod, like an emptyDir, and does not make `kubectl drain` ask for --delete-emptydir-data.
            - {name: SHOAL_LOCK_FILE, value: /dev/shm/shoal.lock}
            {{- with and (not (regexMatch "(^| )--(server|master|kubeconfig)=" (join " " .Values.extraArgs))) (dig "localApiServerPort" 6443 .Values.AsMap) }}
            - name: HOST_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - {name: SHOAL_PREFERRED_SERVER, value: "$(HOST_IP):{{ . }}"}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 10270}
            - {name: http, containerPort: 10271}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 15
            failureThreshold: 8
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            {{- toYaml (.Values.resources | default dict) | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            {{- if .Values.keys.hostPath }}
            {{- range $index, $key := $keys }}
            - {name: key-{{ $index }}, mountPath: {{ print "/etc/shoal/keys/" $key | quote }}, readOnly: true}
            {{- end }}
            {{- else }}
            - {name: keys, mountPath: /etc/shoal/keys, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- if .Values.keys.hostPath }}
        # File by file, since the directory also holds etcd's and the API server's keys.
        {{- range $index, $key := $keys }}
        - name: key-{{ $index }}
          hostPath: {path: {{ printf "%s/%s" $.Values.keys.hostPath $key | clean | quote }}, type: File}
        {{- end }}
        {{- else }}
        - name: keys
          secret:
            secretName: {{ quote .Values.keys.secret }}
            defaultMode: 288 # 0440
            items:
              {{- range $keys }}
              - {key: {{ quote . }}, path: {{ quote . }}}
              {{- end }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
