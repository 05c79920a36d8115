# Templates whose JSON has more than one spelling.
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ledger
  annotations: {kubernetes.io/change-cause: "first <draft> & más"}
spec:
  serviceName: ledger
  replicas: 2
  selector:
    matchLabels: {app: ledger}
  template:
    metadata:
      labels: {app: ledger}
      annotations:
        Zebra: "naïve 日本語 🐟"
        apple: "line\u2028paragraph\u2029 tab\t bell\a back\b feed\f del\x7f \\u003c \"quoted\" a/b"
    spec:
      containers:
        - name: app
          image: shop.example/ledger:1.0
          command: [sh, -c, "sort <in >out && exec ledger"]
          resources:
            limits: {cpu: "0.5", memory: 1024Mi}
          readinessProbe:
            grpc: {port: 9000}
      tolerations:
        - {key: slow, operator: Exists, effect: NoExecute, tolerationSeconds: 9223372036854770001}
      volumes:
        - {name: scratch, emptyDir: {}}
        - name: cache
          ephemeral:
            volumeClaimTemplate:
              spec:
                accessModes: [ReadWriteOnce]
                resources: {requests: {storage: 1Gi}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 1Gi}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: agent
  annotations: {kubernetes.io/change-cause: "first <draft> & más"}
spec:
  selector:
    matchLabels: {app: agent}
  template:
    metadata:
      labels: {app: agent}
      annotations:
        Zebra: "naïve 日本語 🐟"
        apple: "line\u2028paragraph\u2029 tab\t bell\a back\b feed\f del\x7f \\u003c \"quoted\" a/b"
    spec:
      containers:
        - name: app
          image: shop.example/agent:1.0
          command: [sh, -c, "tail -f <log >&2 && exit"]
          securityContext: {}
      tolerations:
        - {key: slow, operator: Exists, effect: NoExecute, tolerationSeconds: 9223372036854770001}
      volumes:
        - {name: logs, hostPath: {path: /var/log}}
