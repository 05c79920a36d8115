# Every kind of workload but the sets, which are in takeover.yaml, and every kind of Service that has slices.
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 3
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
      annotations: {note: "<naïve> & 日本語"}
    spec:
      containers:
        - name: app
          image: shop.example/web:1.0
          ports: [{name: http, containerPort: 8080}]
---
apiVersion: apps/v1
kind: ReplicaSet
metadata: {name: plain}
spec:
  replicas: 1
  selector:
    matchLabels: {app: plain}
  template:
    metadata:
      labels: {app: plain}
    spec:
      containers: [{name: app, image: "shop.example/plain:1.0"}]
---
apiVersion: v1
kind: ReplicationController
metadata: {name: old}
spec:
  replicas: 1
  template:
    metadata:
      labels: {app: old}
    spec:
      containers: [{name: app, image: "shop.example/old:1.0"}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: running}
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 2
  template:
    metadata:
      annotations: {sandbox.shoal.dev/exit-after: 1h}
    spec:
      restartPolicy: Never
      containers: [{name: app, image: "shop.example/job:1.0"}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: done}
spec:
  template:
    spec:
      restartPolicy: Never
      containers: [{name: app, image: "shop.example/job:1.0"}]
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: rare}
spec:
  schedule: "@every 1000h"
  jobTemplate:
    spec:
      template:
        spec:
          restartPolicy: Never
          containers: [{name: app, image: "shop.example/job:1.0"}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: web}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: web}
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  selector: {app: web}
  ipFamilyPolicy: RequireDualStack
  ports: [{name: http, port: 80, targetPort: http}]
---
apiVersion: v1
kind: Service
metadata: {name: ledger}
spec:
  clusterIP: None
  selector: {app: ledger}
---
apiVersion: v1
kind: Service
metadata: {name: empty}
spec:
  selector: {app: nothing}
  ports: [{port: 80}]
---
apiVersion: v1
kind: Service
metadata: {name: outside}
spec:
  ports: [{name: sql, port: 5432}]
---
apiVersion: v1
kind: Endpoints
metadata: {name: outside}
subsets:
  - addresses: [{ip: 192.0.2.7}]
    ports: [{name: sql, port: 5432}]
