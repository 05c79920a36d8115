# Pods that fail in the ways that a kubelet reports. The name of each is its label.
apiVersion: v1
kind: Secret
metadata: {name: login}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: crash}
spec:
  selector: {matchLabels: {app: crash}}
  template:
    metadata: {labels: {app: crash}}
    spec:
      nodeName: cp
      terminationGracePeriodSeconds: 1
      containers: [{name: app, image: "localhost/busybox:1", command: [sh, -c, "sleep 1; exit 3"]}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: exit-zero}
spec:
  selector: {matchLabels: {app: exit-zero}}
  template:
    metadata: {labels: {app: exit-zero}}
    spec:
      nodeName: cp
      terminationGracePeriodSeconds: 1
      containers: [{name: app, image: "localhost/busybox:1", command: [sh, -c, "exit 0"]}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: oom}
spec:
  selector: {matchLabels: {app: oom}}
  template:
    metadata: {labels: {app: oom}}
    spec:
      nodeName: cp
      terminationGracePeriodSeconds: 1
      containers: [{name: app, image: "localhost/busybox:1", command: [sh, -c, "exec tail /dev/zero"], resources: {limits: {memory: 32Mi}}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: init}
spec:
  selector: {matchLabels: {app: init}}
  template:
    metadata: {labels: {app: init}}
    spec:
      nodeName: cp
      terminationGracePeriodSeconds: 1
      initContainers: [{name: migrate, image: "localhost/busybox:1", command: [sh, -c, "exit 7"]}]
      containers: [{name: app, image: "localhost/busybox:1", command: [sleep, 1d]}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: image}
spec:
  selector: {matchLabels: {app: image}}
  template:
    metadata: {labels: {app: image}}
    spec:
      nodeName: cp
      terminationGracePeriodSeconds: 1
      containers: [{name: app, image: "127.0.0.1:1/missing:1", command: [sleep, 1d]}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: secret}
spec:
  selector: {matchLabels: {app: secret}}
  template:
    metadata: {labels: {app: secret}}
    spec:
      nodeName: cp
      terminationGracePeriodSeconds: 1
      containers: [{name: app, image: "localhost/busybox:1", command: [sleep, 1d], envFrom: [{secretRef: {name: lgoin}}]}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: rejected}
spec:
  selector: {matchLabels: {app: rejected}}
  template:
    metadata: {labels: {app: rejected}}
    spec:
      nodeName: cp
      terminationGracePeriodSeconds: 1
      containers: [{name: app, image: "localhost/busybox:1", command: [sleep, 1d], resources: {requests: {cpu: "500"}}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: unready}
spec:
  selector: {matchLabels: {app: unready}}
  template:
    metadata: {labels: {app: unready}}
    spec:
      nodeName: cp
      terminationGracePeriodSeconds: 1
      containers: [{name: app, image: "localhost/busybox:1", command: [sleep, 1d], readinessProbe: {exec: {command: ["false"]}}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: volume}
spec:
  selector: {matchLabels: {app: volume}}
  template:
    metadata: {labels: {app: volume}}
    spec:
      nodeName: cp
      terminationGracePeriodSeconds: 1
      volumes: [{name: keys, secret: {secretName: logn}}]
      containers: [{name: app, image: "localhost/busybox:1", volumeMounts: [{name: keys, mountPath: /keys}]}]
