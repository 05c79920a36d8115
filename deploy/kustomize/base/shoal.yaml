# Written by deploy/render from the chart. Do not edit.
---
# Probes and port-forwards come from the pod's own node, which no policy stops. Egress is open, since the API server's
# address differs from cluster to cluster.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shoal
  namespace: kube-system
  labels:
    app.kubernetes.io/name: shoal
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: shoal
      app.kubernetes.io/component: replica
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 10270, protocol: TCP}
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: shoal
              app.kubernetes.io/component: replica
    - ports:
        - {port: 10271, protocol: TCP}
      from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: shoal
  namespace: kube-system
  labels:
    app.kubernetes.io/name: shoal
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: shoal
      app.kubernetes.io/component: replica
---
# Each controller writes as its own built-in account, so this one needs only to read, to hold Leases and to get those
# accounts' tokens. It may do nothing that system:kube-controller-manager may not.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: shoal
  namespace: kube-system
  labels:
    app.kubernetes.io/name: shoal
---
# For callers of the admin API. Grant it with a RoleBinding in kube-system.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: shoal-viewer
  labels:
    app.kubernetes.io/name: shoal
rules:
  - apiGroups: [shoal.dev]
    resources: [rings]
    verbs: [get]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch]
  # By name, so that it opens no other pod of kube-system. Any one replica answers for all.
  - apiGroups: [""]
    resources: [pods/portforward]
    resourceNames: [shoal-0, shoal-1, shoal-2, shoal-3, shoal-4]
    verbs: [get, create]
---
# For callers of the admin API. Grant it with a RoleBinding in kube-system.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: shoal-operator
  labels:
    app.kubernetes.io/name: shoal
rules:
  - apiGroups: [shoal.dev]
    resources: [rings]
    verbs: [get]
  - apiGroups: [shoal.dev]
    resources: [rings/reconcile, rings/drain]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch]
  # By name, so that it opens no other pod of kube-system. Any one replica answers for all.
  - apiGroups: [""]
    resources: [pods/portforward]
    resourceNames: [shoal-0, shoal-1, shoal-2, shoal-3, shoal-4]
    verbs: [get, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: shoal
  labels:
    app.kubernetes.io/name: shoal
rules:
  # The garbage collector and quotas watch every kind.
  - apiGroups: ["*"]
    resources: ["*"]
    verbs: [list, watch]
  # The token controller has no account of its own.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, update, delete]
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [get, update]
  # Callers of the admin API are checked with the API server.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: shoal
  labels:
    app.kubernetes.io/name: shoal
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: shoal}
subjects:
  - {kind: ServiceAccount, name: shoal, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: shoal
  namespace: kube-system
  labels:
    app.kubernetes.io/name: shoal
rules:
  # The ring's Leases are numbered as replicas join, so they cannot be named here.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [extension-apiserver-authentication]
    verbs: [get]
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [create]
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    verbs: [create]
    resourceNames:
      - attachdetach-controller
      - bootstrap-signer
      - certificate-controller
      - clusterrole-aggregation-controller
      - cronjob-controller
      - daemon-set-controller
      - deployment-controller
      - device-taint-eviction-controller
      - disruption-controller
      - endpoint-controller
      - endpointslice-controller
      - endpointslicemirroring-controller
      - ephemeral-volume-controller
      - expand-controller
      - generic-garbage-collector
      - horizontal-pod-autoscaler
      - job-controller
      - kube-apiserver-serving-clustertrustbundle-publisher
      - legacy-service-account-token-cleaner
      - namespace-controller
      - node-controller
      - persistent-volume-binder
      - pod-garbage-collector
      - podcertificaterequestcleaner
      - podgroup-protection-controller
      - pv-protection-controller
      - pvc-protection-controller
      - replicaset-controller
      - replication-controller
      - resource-claim-controller
      - resourcequota-controller
      - root-ca-cert-publisher
      - route-controller
      - selinux-warning-controller
      - service-account-controller
      - service-cidrs-controller
      - service-controller
      - statefulset-controller
      - storage-version-migrator-controller
      - token-cleaner
      - ttl-after-finished-controller
      - ttl-controller
      - validatingadmissionpolicy-status-controller
      - volumeattributesclass-protection-controller
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: shoal
  namespace: kube-system
  labels:
    app.kubernetes.io/name: shoal
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: shoal}
subjects:
  - {kind: ServiceAccount, name: shoal, namespace: kube-system}
---
apiVersion: v1
kind: Service
metadata:
  name: shoal
  namespace: kube-system
  labels:
    app.kubernetes.io/name: shoal
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: shoal
    app.kubernetes.io/component: replica
  ports:
    - {name: grpc, port: 10270, targetPort: grpc}
    - {name: http, port: 10271, targetPort: http}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: shoal
  namespace: kube-system
  labels:
    app.kubernetes.io/name: shoal
spec:
  replicas: 3
  serviceName: shoal
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: shoal
      app.kubernetes.io/component: replica
  template:
    metadata:
      labels:
        app.kubernetes.io/name: shoal
        app.kubernetes.io/component: replica
    spec:
      serviceAccountName: shoal
      priorityClassName: "system-node-critical"
      enableServiceLinks: false
      nodeSelector:
        node-role.kubernetes.io/control-plane: ""
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
        - {key: CriticalAddonsOnly, operator: Exists}
        # Only a controller manager lifts these taints, so they must not keep one from starting.
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoSchedule}
        - {key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists, effect: NoSchedule}
        - {key: node.kubernetes.io/unschedulable, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: shoal
              app.kubernetes.io/component: replica
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: shoal
              app.kubernetes.io/component: replica
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: shoal
          image: "registry.example/shoal:0.1.0"
          args:
            - run
            - --identity=$(POD_NAME)
            - --advertise-address=$(POD_IP)
            - --use-service-account-credentials=true
            - --leader-elect=true
            - "--controllers=*,bootstrapsigner,tokencleaner"
            - "--root-ca-file=/etc/shoal/keys/ca.crt"
            - "--service-account-private-key-file=/etc/shoal/keys/sa.key"
            - "--cluster-signing-cert-file=/etc/shoal/keys/ca.crt"
            - "--cluster-signing-key-file=/etc/shoal/keys/ca.key"
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # These are variables and not flags, so that the image of an earlier release ignores them. /dev/shm lasts as
            # long as the pod, like an emptyDir, and does not make `kubectl drain` ask for --delete-emptydir-data.
            - {name: SHOAL_LOCK_FILE, value: /dev/shm/shoal.lock}
            - name: HOST_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - {name: SHOAL_PREFERRED_SERVER, value: "$(HOST_IP):6443"}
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
            requests:
              cpu: 100m
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: keys, mountPath: /etc/shoal/keys, readOnly: true}
      volumes:
        - name: keys
          secret:
            secretName: "shoal-keys"
            defaultMode: 288 # 0440
            items:
              - {key: "ca.crt", path: "ca.crt"}
              - {key: "ca.key", path: "ca.key"}
              - {key: "sa.key", path: "sa.key"}
---
# The built-in schema for leader election leaves out lists and watches, which the ring depends on. Without this one they
# would queue behind the controllers' own writes.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: shoal
  labels:
    app.kubernetes.io/name: shoal
spec:
  priorityLevelConfiguration: {name: leader-election}
  matchingPrecedence: 150
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {name: shoal, namespace: kube-system}
        # Static members.
        - kind: User
          user: {name: "system:kube-controller-manager"}
      resourceRules:
        - apiGroups: [coordination.k8s.io]
          resources: [leases]
          namespaces: [kube-system]
          verbs: [get, list, watch, create, update]
