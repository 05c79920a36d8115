# The built-in schema for leader election leaves out lists and watches, which the ring depends on. Without this one they
# would queue behind the controllers' own writes.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  {{- include "shoal.global" "shoal" | nindent 2 }}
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
