{{- range $role := list "viewer" "operator" }}
---
# For callers of the admin API. Grant it with a RoleBinding in kube-system.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "shoal.global" (print "shoal-" $role) | nindent 2 }}
rules:
  - apiGroups: [shoal.dev]
    resources: [rings]
    verbs: [get]
  {{- if eq $role "operator" }}
  - apiGroups: [shoal.dev]
    resources: [rings/reconcile, rings/drain]
    verbs: [create]
  {{- end }}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch]
  # By name, so that it opens no other pod of kube-system. Any one replica answers for all.
  - apiGroups: [""]
    resources: [pods/portforward]
    resourceNames: [shoal-0, shoal-1, shoal-2, shoal-3, shoal-4]
    verbs: [get, create]
{{- end }}
