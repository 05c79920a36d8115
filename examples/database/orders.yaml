# A database for the cluster of `shoal dev`, whose simulated driver this class names.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: simulated
provisioner: csi.sandbox.shoal.dev
---
apiVersion: example.com/v1
kind: Database
metadata:
  name: orders
spec:
  replicas: 2
  cpu: "0.5"
  storage:
    size: 1Gi
    class: simulated
  settings:
    max_connections: "100"
