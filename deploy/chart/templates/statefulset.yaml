{{- include "shoal.validate" . -}}
{{- $keys := list "ca.crt" "sa.key" }}
{{- if .Values.keys.signCertificates }}{{ $keys = append $keys "ca.key" }}{{ end -}}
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
    spec:
      serviceAccountName: shoal
      priorityClassName: system-cluster-critical
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
        - {key: CriticalAddonsOnly, operator: Exists}
        # Only a controller manager lifts these taints, so they must not keep one from starting.
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoSchedule}
        - {key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists, effect: NoSchedule}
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
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          args:
            - run
            - --identity=$(POD_NAME)
            - --advertise-address=$(POD_IP)
            - --use-service-account-credentials=true
            - --leader-elect={{ .Values.leaderElect }}
            - {{ printf "--controllers=%s" .Values.controllers | quote }}
            - --root-ca-file=/etc/shoal/keys/ca.crt
            - --service-account-private-key-file=/etc/shoal/keys/sa.key
            {{- if .Values.keys.signCertificates }}
            - --cluster-signing-cert-file=/etc/shoal/keys/ca.crt
            - --cluster-signing-key-file=/etc/shoal/keys/ca.key
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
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
      {{- if .Values.keys.hostPath }}
          volumeMounts:
            {{- range $keys }}
            - {name: {{ replace "." "-" . }}, mountPath: /etc/shoal/keys/{{ . }}, readOnly: true}
            {{- end }}
      # File by file, since the directory also holds etcd's and the API server's keys.
      volumes:
        {{- range $keys }}
        - name: {{ replace "." "-" . }}
          hostPath: {path: {{ printf "%s/%s" $.Values.keys.hostPath . | clean | quote }}, type: File}
        {{- end }}
      {{- else }}
          volumeMounts:
            - {name: keys, mountPath: /etc/shoal/keys, readOnly: true}
      volumes:
        - name: keys
          secret:
            secretName: {{ quote .Values.keys.secret }}
            defaultMode: 288 # 0440
            items:
              {{- range $keys }}
              - {key: {{ . }}, path: {{ . }}}
              {{- end }}
      {{- end }}
