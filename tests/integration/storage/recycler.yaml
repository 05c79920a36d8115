apiVersion: v1
kind: Pod
metadata:
  namespace: recyclers
  annotations: {sandbox.shoal.dev/exit-after: never}
spec:
  restartPolicy: Never
  nodeName: node-0
  containers:
    - name: shred
      image: app.example/shred:1
      volumeMounts:
        - {name: spent, mountPath: /spent}
  volumes:
    - {name: spent, emptyDir: {}}
