# Each controller writes as its own built-in account, so this one needs only to read, to hold Leases and to get those
# accounts' tokens. It may do nothing that system:kube-controller-manager may not.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "shoal.namespaced" "shoal" | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "shoal.global" "shoal" | nindent 2 }}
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
  {{- include "shoal.global" "shoal" | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: shoal}
subjects:
  - {kind: ServiceAccount, name: shoal, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "shoal.namespaced" "shoal" | nindent 2 }}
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
  {{- include "shoal.namespaced" "shoal" | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: shoal}
subjects:
  - {kind: ServiceAccount, name: shoal, namespace: kube-system}
